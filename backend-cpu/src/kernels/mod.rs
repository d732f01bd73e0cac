//! The inner loops. Each is written once over [`Simd`], and compiled once for every instruction set.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod delta;
mod dense;
mod elementwise;
mod integer;
mod portable;
mod simd;
mod unpack;

use std::mem::MaybeUninit;
use std::ops::Range;

use plimsoll_backend_api::Encoding;
use plimsoll_backend_api::graph::Activation;

pub(crate) use delta::{DELTA_STRIP, DeltaStep};
pub(crate) use elementwise::Rotation;
use simd::Simd;

/// The values in a [`Block`].
pub(crate) const BLOCK: usize = 32;
/// The weight rows in a tile: as many as one block of the result.
pub(crate) const TILE_ROWS: usize = BLOCK;
/// The most input vectors in a tile. Unpacking a weight is paid for once among them.
pub(crate) const TILE_VECTORS: usize = 32;

/// Activations for the integer kernels.
///
/// The scale keeps each value, and the sum of each even value and the next, within ±128. A byte of weight is at
/// most 255, so a pair of products fits in 16 bits: weights can stay unsigned, and small ones can be summed
/// several times before widening. The sums take out the offset that making them unsigned added.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Block {
    quants: [i8; BLOCK],
    scale: f32,
    /// 128 times the sum of the values, as they were rounded.
    sum: f32,
    /// The same for the first 16 and the last 16.
    half_sums: [f32; 2],
}

/// Up to [`TILE_ROWS`] rows of a matrix, and the vectors to multiply them by.
pub(crate) struct Tile<'a> {
    pub(crate) encoding: Encoding,
    pub(crate) weights: *const u8,
    pub(crate) columns: usize,
    pub(crate) rows: usize,
    /// Each is [`Block`]s if the encoding is quantized, else floats.
    pub(crate) inputs: &'a [*const u8],
}

/// A tile's results for one input vector.
#[repr(C, align(64))]
#[derive(Clone, Copy)]
pub(crate) struct TileRow(pub(crate) [f32; TILE_ROWS]);

impl TileRow {
    /// Room for a whole tile, which costs nothing until [`zeroed`](Self::zeroed) takes some of it.
    pub(crate) fn buffer() -> [MaybeUninit<Self>; TILE_VECTORS] {
        [const { MaybeUninit::uninit() }; TILE_VECTORS]
    }

    pub(crate) fn zeroed(buffer: &mut [MaybeUninit<Self>], len: usize) -> &mut [Self] {
        buffer[..len].fill(MaybeUninit::new(Self([0.0; TILE_ROWS])));
        // SAFETY: they have just been written.
        unsafe { buffer[..len].assume_init_mut() }
    }

    pub(crate) fn flatten(rows: &mut [Self]) -> &mut [f32] {
        // SAFETY: a row is its floats and no padding.
        unsafe { std::slice::from_raw_parts_mut(rows.as_mut_ptr().cast(), rows.len() * TILE_ROWS) }
    }
}

/// A matrix of `f16` or `f32`, with `stride` values from one row to the next.
#[derive(Clone, Copy)]
pub(crate) struct Panel {
    pub(crate) start: *const u8,
    pub(crate) encoding: Encoding,
    pub(crate) stride: usize,
}

impl Panel {
    /// The same without its first `rows` rows.
    pub(crate) fn skip(self, rows: usize) -> Self {
        Self { start: self.start.wrapping_add(rows * self.stride * self.encoding.block_bytes()), ..self }
    }
}

/// The sizes of a product of floats (`rows` by `depth`) and a [`Panel`] (`depth` by `width`).
pub(crate) struct Sweep {
    pub(crate) rows: usize,
    pub(crate) depth: usize,
    pub(crate) width: usize,
    pub(crate) left_stride: usize,
    pub(crate) out_stride: usize,
    /// Whether the product is added to the output, or replaces it.
    pub(crate) add: bool,
}

/// A softmax over scores that arrive in tiles.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Running {
    pub(crate) max: f32,
    /// The sum of `exp(score - max)` so far.
    pub(crate) total: f32,
}

impl Running {
    pub(crate) const EMPTY: Self = Self { max: f32::MIN, total: 0.0 };
}

/// Defines [`Kernels`] from the list of kernels, and its instance for each instruction set.
macro_rules! kernels {
    ($($(#[$doc:meta])* [$($unsafe:tt)?] $module:ident::$name:ident($($argument:ident: $type:ty),*);)*) => {
        /// The kernels for one instruction set. Only a set that this processor runs is handed out.
        pub(crate) struct Kernels {
            pub(crate) name: &'static str,
            available: fn() -> bool,
            $($name: unsafe fn($($type),*),)*
        }

        impl Kernels {$(
            $(#[$doc])*
            pub(crate) $($unsafe)? fn $name(&self, $($argument: $type),*) {
                // SAFETY: the processor runs this set, and an unsafe kernel's caller promises the rest.
                unsafe { (self.$name)($($argument),*) }
            }
        )*}

        const PORTABLE: Kernels =
            Kernels { name: "portable", available: || true, $($name: $module::$name::<portable::Portable>,)* };

        #[cfg(target_arch = "x86_64")]
        const AVX2: Kernels = Kernels {
            name: "avx2",
            available: avx2::available,
            $($name: {
                #[target_feature(enable = "avx2,fma,f16c")]
                unsafe fn compiled($($argument: $type),*) {
                    // SAFETY: the same promise as this function's.
                    unsafe { $module::$name::<avx2::Avx2>($($argument),*) }
                }
                compiled
            },)*
        };
    };
}

kernels! {
    /// Sets each of `sums` to the tile's rows times one input. Past the tile's rows they are unspecified.
    ///
    /// # Safety
    /// The weights must be in their layout, from the start of a group, and each input must be a whole vector.
    [unsafe] self::multiply(tile: &Tile<'_>, sums: &mut [TileRow]);
    /// Multiplies `left` by `right`, into `out`.
    ///
    /// # Safety
    /// The panel must have the rows and the width that the sweep names.
    [unsafe] dense::sweep(sweep: &Sweep, left: &[f32], right: Panel, out: &mut [f32]);
    [] integer::quantize(values: &[f32], blocks: &mut [Block]);
    [] elementwise::rms_norm(x: &[f32], group: usize, gains: Option<&[f32]>, epsilon: f32, out: &mut [f32]);
    [] elementwise::soft_cap(x: &[f32], cap: f32, out: &mut [f32]);
    /// Turns each head in place.
    [] elementwise::rope(heads: &mut [f32], rotation: &Rotation<'_>);
    /// Multiplies `values` by the activation of `gates`.
    [] elementwise::gate(activation: Activation, gates: &[f32], values: &mut [f32]);
    [] delta::delta_step(step: &DeltaStep<'_>, state: &mut [f32], out: &mut [f32]);
    [] elementwise::add_scaled(x: &[f32], scale: f32, out: &mut [f32]);
    /// Turns the `seen` scores into weights and the others into zero, and rescales `sums` to the new maximum.
    [] elementwise::softmax(scores: &mut [f32], seen: Range<usize>, running: &mut Running, sums: &mut [f32]);
    /// Writes `values` as `f16` to every `stride`th element of `out`.
    [] elementwise::store_halves(values: &[f32], out: &mut [u16], stride: usize);
}

impl Kernels {
    /// Every set in this build, the fastest first.
    pub(crate) const ALL: &'static [Self] = &[
        #[cfg(target_arch = "x86_64")]
        AVX2,
        PORTABLE,
    ];

    pub(crate) fn best() -> &'static Self {
        Self::ALL.iter().find(|kernels| (kernels.available)()).unwrap_or(&PORTABLE)
    }

    pub(crate) fn named(name: &str) -> Option<&'static Self> {
        Self::ALL.iter().find(|kernels| kernels.name == name && (kernels.available)())
    }
}

#[inline(always)]
unsafe fn multiply<S: Simd>(tile: &Tile<'_>, sums: &mut [TileRow]) {
    assert!(tile.rows <= TILE_ROWS && tile.inputs.len() == sums.len());
    // SAFETY: the caller's promise.
    unsafe {
        match tile.encoding {
            Encoding::F32 => dense::tile::<S, f32>(tile, sums),
            Encoding::F16 => dense::tile::<S, half::f16>(tile, sums),
            Encoding::BF16 => dense::tile::<S, half::bf16>(tile, sums),
            quantized => unpack::kernel::<S>(quantized)(tile, sums),
        }
    }
}
