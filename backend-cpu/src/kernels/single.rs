//! The product of a quantized tile and one input, for which weights are used as they are unpacked.

use std::hint::black_box;
use std::mem::MaybeUninit;

use super::integer::{excess, factors, fetch, fields, offset, rescale, word};
use super::simd::unrolled;
use super::unpack::{Fields, Unpack};
use super::{Block, Simd, TILE_GROUPS, Tile, TileRow};

#[inline(always)]
pub(super) unsafe fn single<S: Simd, U: Unpack>(tile: &Tile<'_>, sums: &mut TileRow) {
    // SAFETY: the caller vouches for the instruction set, for whole groups of rows and for a whole vector.
    unsafe {
        let (s, weights) = (S::new(), tile.weights);
        let mut totals = [s.splat(0.0); TILE_GROUPS];
        for block in 0..tile.columns / U::ENCODING.block_values() {
            let x =
                std::slice::from_raw_parts(tile.inputs[0].cast::<Block>().add(block * U::PARTS), U::PARTS);
            if const { U::PARTS == 1 } {
                // The groups of a short block go together, and share their broadcasts.
                let mut cells = [(fields::<S, U>(s, tile.weights[0], block), 0); TILE_GROUPS];
                unrolled!(group < TILE_GROUPS, {
                    cells[group].0 = fields::<S, U>(s, tile.weights[group], block);
                    fetch::<U>(&weights, block, group, 0);
                });
                let dots = dots::<S, U, TILE_GROUPS>(s, cells, Input::Packed(&x[0]));
                let input = input_factors::<S, U>(s, &x[0], 0);
                unrolled!(group < TILE_GROUPS, {
                    totals[group] = add_part::<S, U>(totals[group], dots[group], cells[group], &input);
                });
                continue;
            }
            let mut room = [const { MaybeUninit::uninit() }; 8];
            unrolled!(part < U::PARTS, {
                let spread: *mut Spread<S> = room[part].as_mut_ptr();
                unrolled!(index < 8, { (*spread).words[index] = s.splat_int(x[part].word(index)) });
                (*spread).factors = input_factors::<S, U>(s, &x[part], part);
            });
            for (group, total) in totals.iter_mut().enumerate() {
                // Hidden from the compiler, which would otherwise copy it to the stack once more.
                let x = &black_box(&room)[..U::PARTS];
                let (fields, x) = (fields::<S, U>(s, weights[group], block), x.assume_init_ref());
                let ahead = (&weights, block, group);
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
        for (sums, total) in sums.0.as_chunks_mut().0.iter_mut().zip(totals) {
            *sums = s.store(total);
        }
    }
}

/// One part of a group's block.
type Cell<'a, S> = (Fields<'a, S>, usize);

/// One part of the input, broadcast once for all the groups.
struct Spread<S: Simd> {
    words: [S::I; 8],
    factors: [S::F; 3],
}

#[derive(Clone, Copy)]
enum Input<'a, S: Simd> {
    Packed(&'a Block),
    Spread(&'a [Spread<S>]),
}

/// Adds `N` parts from `first` to `total`.
#[inline(always)]
fn add_parts<S: Simd, U: Unpack, const N: usize>(
    mut total: S::F,
    fields: Fields<'_, S>,
    first: usize,
    x: &[Spread<S>],
    (weights, block, group): (&[*const u8; TILE_GROUPS], usize, usize),
) -> S::F {
    let mut cells = [(fields.afresh(), first); N];
    unrolled!(n < N, {
        cells[n].1 += n;
        fetch::<U>(weights, block, group, first + n);
    });
    let dots = dots::<S, U, N>(fields.0, cells, Input::Spread(x));
    unrolled!(n < N, {
        total = add_part::<S, U>(total, dots[n], (fields, first + n), &x[first + n].factors)
    });
    total
}

/// How many bits too high a word's weights are left, because masking them where they lie saves a shift.
#[inline(always)]
fn lift<S: Simd, U: Unpack>(part: usize, index: usize) -> usize {
    U::place(part, index).filter(|_| !S::SIGNED).map_or(0, |(_, bit)| bit)
}

/// The integer products of each cell's halves, or of the whole as the first. They are lifted as its last word is.
#[inline(always)]
#[allow(unused_assignments, reason = "the last word is unrolled like the others")]
fn dots<S: Simd, U: Unpack, const N: usize>(
    s: S,
    mut cells: [Cell<'_, S>; N],
    x: Input<'_, S>,
) -> [[S::I; 2]; N] {
    let (words, zero) = (if U::FORM.has_halves() { 4 } else { 8 }, s.splat_int(0));
    let (mut dots, mut narrow) = ([[zero; 2]; N], [zero; N]);
    unrolled!(index < 8, {
        unrolled!(n < N, {
            let (fields, part) = cells[n];
            let (lifted, next) = (lift::<S, U>(part, index), lift::<S, U>(part, (index + 1) % 8));
            let weights = match U::place(part, index) {
                Some((offset, _)) if lifted > 0 => fields.bits(offset, lifted, U::BITS, lifted),
                _ => word::<S, U>(fields, part, index),
            };
            let quants = match x {
                Input::Packed(block) => s.splat_int(block.word(index)),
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
fn input_factors<S: Simd, U: Unpack>(s: S, x: &Block, part: usize) -> [S::F; 3] {
    let (halves, minimum) = (U::FORM.has_halves(), U::FORM.has_minimum());
    let lowered = s.splat(1.0 / f32::from(1u8 << lift::<S, U>(part, 7)));
    let first = excess(s, minimum, x.sum_of(halves, 0), offset::<S, U>());
    let second = if halves { excess(s, minimum, x.sum_of(halves, 1), offset::<S, U>()) } else { first };
    [s.mul(s.settle(s.splat(x.scale)), lowered), first, second]
}

#[inline(always)]
fn add_part<S: Simd, U: Unpack>(
    mut total: S::F,
    dots: [S::I; 2],
    (fields, part): Cell<'_, S>,
    input: &[S::F; 3],
) -> S::F {
    let (scales, minimums) = factors::<S, U>(fields, part);
    for half in 0..1 + usize::from(U::FORM.has_halves()) {
        let weights = (scales[half], U::FORM.has_minimum().then_some(minimums[half]));
        total = fields.0.settle(rescale(fields.0, total, dots[half], [input[0], input[1 + half]], weights));
    }
    total
}
