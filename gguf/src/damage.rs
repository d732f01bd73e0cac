//! Finds damage in tensor data: floats that are not finite, and the zeros of an unfinished download.
//!
//! A downloader that sizes its file first leaves zeros wherever it has not arrived. Sound models have zeros too, so
//! only those that no model has are refused.

use std::cmp::Reverse;
use std::ops::Range;

use crate::{Error, Tensor, TensorSpec};

/// This many zero bytes in a row, or two blocks of them, can be chance.
const CHANCE_BYTES: usize = 64;
/// How far before a tail to look for the runs of zeros that are usual in its tensor.
const WINDOW_BYTES: usize = 256 << 10;
/// The least that a download leaves out.
const PAGE_BYTES: usize = 4096;

impl Tensor {
    /// Checks `bytes`, which are whole blocks of this tensor. `file` is all of its shard.
    pub fn check_values(&self, bytes: &[u8], file: &[u8]) -> Result<(), Error> {
        if !self.encoding().is_finite(bytes) {
            return Err(Error::NotFinite { tensor: self.name().into() });
        }
        // A download in several parts also leaves gaps. Any that is as long as a layer takes in a norm's gains.
        if self.name().ends_with("norm.weight") && is_zero(bytes) {
            let Range { start, end } = self.range();
            let around = (start as usize).saturating_sub(PAGE_BYTES)..end as usize + PAGE_BYTES;
            if file.get(around).is_some_and(is_zero) {
                return Err(Error::ZeroGap { tensor: self.name().into() });
            }
        }
        Ok(())
    }
}

/// Fails if `file` ends in zeros that a sound model would not have. Of a sound file, only the end is read.
///
/// `tensors` has each one with its bytes in the file, and whether zeros there would matter.
pub fn check_tail<'a>(
    file: &[u8],
    tensors: impl IntoIterator<Item = (&'a TensorSpec, Range<u64>, bool)>,
) -> Result<(), Error> {
    let mut tensors = Vec::from_iter(tensors.into_iter().filter(|(_, range, _)| !range.is_empty()));
    tensors.sort_by_key(|(_, range, _)| Reverse(range.start));
    let mut backwards = tensors.into_iter().filter_map(|(tensor, range, matters)| {
        Some((tensor, file.get(range.start as usize..range.end as usize)?, matters))
    });
    while let Some((tensor, bytes, matters)) = backwards.next() {
        let zeros = trailing_zeros(bytes);
        if matters && !may_end_in_zeros(tensor, bytes, zeros) {
            // The tail may be most of a very large file, so its start is found by the end of each tensor alone.
            let ends_in_zeros = |bytes: &[u8]| is_zero(&bytes[bytes.len().saturating_sub(CHANCE_BYTES)..]);
            let earlier = backwards.take_while(|(_, own, _)| zeros == bytes.len() && ends_in_zeros(own));
            let first = earlier.last().map_or(tensor, |(first, ..)| first);
            return Err(Error::ZeroTail { tensor: first.name().into() });
        }
        if zeros < bytes.len() {
            break;
        }
    }
    Ok(())
}

fn may_end_in_zeros(tensor: &TensorSpec, bytes: &[u8], zeros: usize) -> bool {
    let is_additive = ["bias", "sinks", "ssm_dt"].iter().any(|word| tensor.name().contains(word));
    let chance = CHANCE_BYTES.max(2 * tensor.encoding().block_bytes());
    if is_additive || zeros == bytes.len() {
        return is_additive;
    }
    if zeros < chance {
        return true;
    }
    // A pruned matrix, or one with padded columns, has such runs all through it.
    let rows = tensor.shape().iter().skip(1).product::<u64>() as usize;
    let row = bytes.len() / rows;
    let before = &bytes[..bytes.len() - zeros];
    let window = &before[before.len().saturating_sub(WINDOW_BYTES.max(2 * row))..];
    let usual = chance + 2 * window.split(|&byte| byte != 0).map(<[u8]>::len).max().unwrap_or(0);
    // Padding starts where a row does, and a download stops anywhere.
    zeros < usual || (zeros % row < usual && is_padding(tensor, zeros / row, rows))
}

/// Whether the last `count` of a tensor's `rows` are zeros in some sound models.
fn is_padding(tensor: &TensorSpec, count: usize, rows: usize) -> bool {
    let has = |words: &[&str]| words.iter().any(|word| tensor.name().contains(word));
    let is_vocabulary = tensor.name() == "output.weight" || has(&["embd", "embed", "lm_head", "head_head"]);
    let is_ffn_width = has(&["ffn_gate", "ffn_up", "gate_proj", "up_proj"]);
    let is_whole_experts = matches!(*tensor.shape(), [_, height, _] if (count as u64).is_multiple_of(height));
    count == 1
        || (is_vocabulary && count < rows / 2)
        || ((is_ffn_width || is_whole_experts) && count < rows / 4)
}

fn is_zero(bytes: &[u8]) -> bool {
    trailing_zeros(bytes) == bytes.len()
}

fn trailing_zeros(bytes: &[u8]) -> usize {
    let pages = bytes.as_rchunks().1.iter().rev().take_while(|&page| *page == [0; PAGE_BYTES]).count();
    let rest = &bytes[..bytes.len() - pages * PAGE_BYTES];
    pages * PAGE_BYTES + rest.iter().rev().take_while(|&&byte| byte == 0).count()
}
