//! The table of codecs, and the checks that they share.

use crate::{Encoding, float, small_block, super_block};

/// Converts between `f32` values and whole blocks of one encoding.
#[derive(Clone, Copy, Debug)]
pub struct Codec {
    encoding: Encoding,
    decode: fn(&[u8], &mut [f32]),
    encode: fn(&[f32], &mut [u8]),
}

impl Encoding {
    /// The codec of this encoding, if it has one.
    pub fn codec(self) -> Option<Codec> {
        macro_rules! blockwise {
            ($decode:path, $encode:path) => {
                Codec {
                    encoding: self,
                    decode: |bytes, values| each_block(bytes, values, $decode),
                    encode: |values, bytes| each_block(values, bytes, $encode),
                }
            };
        }
        Some(match self {
            Self::F32 => blockwise!(float::decode_f32, float::encode_f32),
            Self::F16 => Codec { encoding: self, decode: float::decode_f16, encode: float::encode_f16 },
            Self::BF16 => blockwise!(float::decode_bf16, float::encode_bf16),
            Self::Q8_0 => blockwise!(small_block::decode_q8_0, small_block::encode_q8_0),
            Self::Q4_0 => blockwise!(small_block::decode_q4_0, small_block::encode_q4_0),
            Self::Q5_0 => blockwise!(small_block::decode_q5_0, small_block::encode_q5_0),
            Self::Q4_1 => blockwise!(small_block::decode_q4_1, small_block::encode_q4_1),
            Self::Q5_1 => blockwise!(small_block::decode_q5_1, small_block::encode_q5_1),
            Self::Q4_K => blockwise!(super_block::decode_q4_k, super_block::encode_q4_k),
            Self::Q5_K => blockwise!(super_block::decode_q5_k, super_block::encode_q5_k),
            Self::Q6_K => blockwise!(super_block::decode_q6_k, super_block::encode_q6_k),
            _ => return None,
        })
    }
}

impl Codec {
    /// The encoding that this codec reads and writes.
    pub fn encoding(&self) -> Encoding {
        self.encoding
    }

    /// Fills `values` from the blocks in `bytes`.
    ///
    /// # Panics
    /// Unless both slices are the same whole number of blocks.
    #[track_caller]
    pub fn decode(&self, bytes: &[u8], values: &mut [f32]) {
        self.check(values.len(), bytes.len());
        (self.decode)(bytes, values);
    }

    /// Fills `bytes` with the blocks that stand for `values`.
    ///
    /// Any value is accepted, but a quantized block that holds one that is not finite, or too
    /// large for the block's 16-bit scale, decodes to unspecified values.
    ///
    /// # Panics
    /// Unless both slices are the same whole number of blocks.
    #[track_caller]
    pub fn encode(&self, values: &[f32], bytes: &mut [u8]) {
        self.check(values.len(), bytes.len());
        (self.encode)(values, bytes);
    }

    #[track_caller]
    fn check(&self, values: usize, bytes: usize) {
        assert!(
            self.encoding.bytes_for(values as u64) == Some(bytes as u64),
            "{values} values and {bytes} bytes are not the same whole number of {} blocks",
            self.encoding
        );
    }
}

#[inline]
fn each_block<A, B, const FROM: usize, const TO: usize>(
    from: &[A],
    to: &mut [B],
    convert: impl Fn(&[A; FROM], &mut [B; TO]),
) {
    for (from, to) in from.as_chunks().0.iter().zip(to.as_chunks_mut().0) {
        convert(from, to);
    }
}
