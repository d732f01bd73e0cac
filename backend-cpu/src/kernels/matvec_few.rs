//! The matvec of a tile and a few inputs, which share each weight as it is unpacked.

use std::hint::black_box;
use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::integer::{factors, fetch, fields, offset, run, word, words};
use super::microkernel::{Operands, microkernel};
use super::simd::unrolled;
use super::unpack::{Fields, Unpack};
use super::{Bits, Block, TILE_GROUPS, Tile, TileRow};

/// Whether this is faster than a batch. Elsewhere the scales, or the masks for a fifth bit, crowd the registers.
pub(super) const fn suits<U: Unpack>() -> bool {
    U::SHORT && U::BITS != 5
}

const fn transposes<S: Bits, U: Unpack>() -> bool {
    S::TRANSPOSES && U::POINT_COLUMNS > 0
}

/// One part of the blocks of `V` vectors.
struct Cells<'a, S: Bits, U, const V: usize> {
    fields: [Fields<'a, S>; V],
    part: usize,
    /// Its words, if they are not unpacked one by one.
    words: [[S::I; 8]; V],
    encoding: PhantomData<U>,
}

impl<S: Bits, U: Unpack, const V: usize> Operands<S> for Cells<'_, S, U, V> {
    const SPLIT_SCALES: bool = U::FORM.has_split_scales();
    const MINIMUM: bool = U::FORM.has_minimum();
    const RUN: usize = run::<U>();

    #[inline(always)]
    fn word(&self, vector: usize, index: usize) -> S::I {
        if const { U::DIRECT } {
            word::<S, U>(self.fields[vector], self.part, index)
        } else {
            self.words[vector][index]
        }
    }

    #[inline(always)]
    fn factors(&self, vector: usize, half: usize) -> (S::F, Option<S::F>) {
        let (scales, minimums) = factors::<S, U>(self.fields[vector], self.part);
        (scales[half], Self::MINIMUM.then_some(minimums[half]))
    }
}

/// `VECTORS` cover the tile's rows. There are up to `N` inputs, and the last stands in for any that are missing.
#[inline(always)]
pub(super) unsafe fn few<S: Bits, U: Unpack, const N: usize, const VECTORS: usize>(
    tile: &Tile<'_>,
    sums: &mut [TileRow],
) {
    let inputs: [*const Block; N] = std::array::from_fn(|n| tile.inputs[n.min(sums.len() - 1)].cast());
    let mut held = [TileRow::ZERO; N];
    let weights = tile.weights;
    for block in 0..tile.columns / U::ENCODING.block_values() {
        // SAFETY: the caller vouches for the instruction set, for whole groups of rows and for whole vectors.
        unsafe {
            let mut inputs = inputs.map(|input| input.add(block * U::PARTS));
            let mut room = [[const { MaybeUninit::<Block>::uninit() }; 8]; N];
            if const { transposes::<S, U>() } {
                for (input, room) in inputs.iter().zip(&mut room) {
                    unrolled!(part < U::PARTS, {
                        room[part].write((*input.add(part)).transposed(U::POINT_COLUMNS));
                    });
                }
                // Hidden from the compiler, which would otherwise broadcast from registers.
                inputs = black_box(&room).each_ref().map(|blocks| blocks.as_ptr().cast());
            }
            // Two vectors share their broadcasts, but a grid's words fill the registers.
            if const { U::DIRECT } {
                unrolled!(pair < VECTORS / 2, {
                    add_block::<S, U, N, 2>(&weights, block, 2 * pair, inputs, &mut held)
                });
            } else {
                for vector in 0..VECTORS {
                    add_block::<S, U, N, 1>(&weights, block, vector, inputs, &mut held);
                }
            }
        }
    }
    unrolled!(n < N, { sums.get_mut(n).into_iter().for_each(|sums| *sums = held[n]) });
}

/// Adds one block of `V` vectors, from `first`. The inputs start at that block.
#[inline(always)]
unsafe fn add_block<S: Bits, U: Unpack, const N: usize, const V: usize>(
    weights: &[*const u8; TILE_GROUPS],
    block: usize,
    first: usize,
    inputs: [*const Block; N],
    sums: &mut [TileRow; N],
) {
    // SAFETY: the caller's promise.
    unsafe {
        let s = S::new();
        let mut cells = Cells::<S, U, V> {
            fields: [fields::<S, U>(s, weights, first, block); V],
            part: 0,
            words: [[s.splat_int(0); 8]; V],
            encoding: PhantomData,
        };
        unrolled!(v < V, { cells.fields[v] = fields::<S, U>(s, weights, first + v, block) });
        unrolled!(part < U::PARTS, {
            cells.part = part;
            unrolled!(v < V, {
                fetch::<S, U>(weights, block, first + v, part);
                if const { !U::DIRECT } {
                    cells.words[v] = match const { transposes::<S, U>() } {
                        true => words::<S, U, true>(cells.fields[v], part),
                        false => words::<S, U, false>(cells.fields[v], part),
                    };
                }
            });
            let mut x = [&*inputs[0]; N];
            unrolled!(n < N, { x[n] = &*inputs[n].add(part) });
            microkernel::<S, _, V, N>(s, (&cells, offset::<S, U>()), x, sums, first * S::WIDTH);
        });
    }
}
