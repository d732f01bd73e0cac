//! The matvec of a quantized tile and one input, as in decode. Weights are used as they are unpacked.

use std::hint::black_box;
use std::mem::MaybeUninit;

use super::integer::{excess, factors, fetch, fields, offset, rescale, word};
use super::simd::unrolled;
use super::unpack::{Fields, Unpack};
use super::{Bits, Block, TILE_GROUPS, Tile, TileRow};

/// `V` vectors cover the tile's rows.
#[inline(always)]
pub(super) unsafe fn single<S: Bits, U: Unpack, const V: usize>(tile: &Tile<'_>, sums: &mut TileRow) {
    // SAFETY: the caller vouches for the instruction set, for whole groups of rows and for a whole vector.
    unsafe {
        let s = S::new();
        let weights = tile.weights;
        let mut totals = [s.splat(0.0); V];
        for block in 0..tile.columns / U::ENCODING.block_values() {
            let x =
                std::slice::from_raw_parts(tile.inputs[0].cast::<Block>().add(block * U::PARTS), U::PARTS);
            if const { U::SHORT } {
                // The vectors of a short block go together, and share their broadcasts.
                unrolled!(part < U::PARTS, {
                    let mut cells = [(fields::<S, U>(s, &tile.weights, 0, block), part); V];
                    unrolled!(v < V, {
                        let own = fields::<S, U>(s, &tile.weights, v, block);
                        cells[v].0 = if part > 0 { own.afresh() } else { own };
                        fetch::<S, U>(&weights, block, v, part);
                    });
                    let dots = dots::<S, U, V>(s, cells, Input::Packed(x));
                    let input = input_factors::<S, U>(s, &x[part], part);
                    unrolled!(v < V, { totals[v] = add_part::<S, U>(totals[v], dots[v], cells[v], &input) });
                });
                continue;
            }
            // With sixteen lanes, a broadcast is part of the instruction that uses it.
            let spreads = S::GROUPS == 1;
            let mut room = [const { MaybeUninit::uninit() }; 8];
            if spreads {
                unrolled!(part < U::PARTS, {
                    let spread: *mut Spread<S> = room[part].as_mut_ptr();
                    unrolled!(index < 8, { (*spread).words[index] = s.splat_int(x[part].word(index)) });
                    (*spread).factors = input_factors::<S, U>(s, &x[part], part);
                });
            }
            for (v, total) in totals.iter_mut().enumerate() {
                // Hidden from the compiler, which would otherwise copy it to the stack once more.
                let x = match spreads {
                    true => Input::Spread(black_box(&room)[..U::PARTS].assume_init_ref()),
                    false => Input::Packed(&black_box(x)[..U::PARTS]),
                };
                let fields = fields::<S, U>(s, &weights, v, block);
                let ahead = (&weights, block, v);
                if const { U::SHARING == 4 } {
                    unrolled!(half < U::PARTS / 4, {
                        *total = add_parts::<S, U, 4>(*total, fields, 4 * half, x, ahead)
                    });
                } else {
                    unrolled!(part < U::PARTS, {
                        *total = add_parts::<S, U, 1>(*total, fields, part, x, ahead)
                    });
                }
            }
        }
        for (sums, total) in sums.0.chunks_exact_mut(S::WIDTH).zip(totals) {
            s.write(sums.as_mut_ptr(), total);
        }
    }
}

/// One part of a vector's block.
type Cell<'a, S> = (Fields<'a, S>, usize);

/// One part of the input, broadcast once for all the vectors.
struct Spread<S: Bits> {
    words: [S::I; 8],
    factors: [S::F; 3],
}

#[derive(Clone, Copy)]
enum Input<'a, S: Bits> {
    Packed(&'a [Block]),
    Spread(&'a [Spread<S>]),
}

/// Adds `N` parts from `first` to `total`.
#[inline(always)]
fn add_parts<S: Bits, U: Unpack, const N: usize>(
    mut total: S::F,
    fields: Fields<'_, S>,
    first: usize,
    x: Input<'_, S>,
    (weights, block, vector): (&[*const u8; TILE_GROUPS], usize, usize),
) -> S::F {
    let mut cells = [(fields.afresh(), first); N];
    unrolled!(n < N, {
        cells[n].1 += n;
        fetch::<S, U>(weights, block, vector, first + n);
    });
    let dots = dots::<S, U, N>(fields.0, cells, x);
    unrolled!(n < N, {
        let input = match x {
            Input::Packed(parts) => &input_factors::<S, U>(fields.0, &parts[first + n], first + n),
            Input::Spread(parts) => &parts[first + n].factors,
        };
        total = add_part::<S, U>(total, dots[n], (fields, first + n), input);
    });
    total
}

/// How many bits too high a word's weights are left, because masking them where they lie saves a shift.
#[inline(always)]
fn lift<S: Bits, U: Unpack>(part: usize, index: usize) -> usize {
    U::place(part, index).filter(|_| !S::SIGNED).map_or(0, |(_, bit)| bit)
}

/// The integer products of each cell's halves, or of the whole as the first. They are lifted as its last word is.
#[inline(always)]
#[allow(unused_assignments, reason = "the last word is unrolled like the others")]
fn dots<S: Bits, U: Unpack, const N: usize>(
    s: S,
    mut cells: [Cell<'_, S>; N],
    x: Input<'_, S>,
) -> [[S::I; 2]; N] {
    let words = if U::FORM.has_split_scales() { 4 } else { 8 };
    let zero = s.splat_int(0);
    let mut dots = [[zero; 2]; N];
    let mut narrow = [zero; N];
    unrolled!(index < 8, {
        unrolled!(n < N, {
            let (fields, part) = cells[n];
            let lifted = lift::<S, U>(part, index);
            let next = lift::<S, U>(part, (index + 1) % 8);
            let weights = match U::place(part, index) {
                Some((offset, _)) if lifted > 0 => fields.bits(offset, lifted, U::BITS, lifted),
                _ => word::<S, U>(fields, part, index),
            };
            let quants = match x {
                Input::Packed(parts) => s.splat_int(parts[part].word(index)),
                Input::Spread(parts) => parts[part].words[index],
            };
            narrow[n] = s.dot(narrow[n], weights, quants);
            let run = if S::NARROW { words.min(256 >> (U::BITS + lifted)) } else { words };
            if (index + 1).is_multiple_of(run) || next != lifted {
                let dots = &mut dots[n][index / words];
                *dots = s.settle_int(s.widen_dots(*dots, narrow[n], lift::<S, U>(part, 7) - lifted));
                narrow[n] = zero;
            } else {
                narrow[n] = s.settle_int(narrow[n]);
            }
            if next > lifted {
                cells[n].0 = fields.afresh();
            }
        });
    });
    dots
}

/// The input's scale, and its [`excess`] in each half.
#[inline(always)]
fn input_factors<S: Bits, U: Unpack>(s: S, x: &Block, part: usize) -> [S::F; 3] {
    let split_scales = U::FORM.has_split_scales();
    let minimum = U::FORM.has_minimum();
    let lowered = s.splat(1.0 / f32::from(1u8 << lift::<S, U>(part, 7)));
    let first = excess(s, minimum, x.sum_of(split_scales, 0), offset::<S, U>());
    let second =
        if split_scales { excess(s, minimum, x.sum_of(split_scales, 1), offset::<S, U>()) } else { first };
    [s.mul(s.settle(s.splat(x.scale)), lowered), first, second]
}

#[inline(always)]
fn add_part<S: Bits, U: Unpack>(
    mut total: S::F,
    dots: [S::I; 2],
    (fields, part): Cell<'_, S>,
    input: &[S::F; 3],
) -> S::F {
    let (scales, minimums) = factors::<S, U>(fields, part);
    for half in 0..1 + usize::from(U::FORM.has_split_scales()) {
        let weights = (scales[half], U::FORM.has_minimum().then_some(minimums[half]));
        total = fields.0.settle(rescale(
            fields.0,
            total,
            dots[half],
            ([input[0], input[1 + half]], false),
            weights,
        ));
    }
    total
}
