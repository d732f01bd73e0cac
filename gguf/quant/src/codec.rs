//! The tables of decoders and encoders, and the checks that they share.

use crate::{Encoding, float, grid, lookup, small_block, super_block, ternary};

/// Turns whole blocks of one encoding into `f32` values.
#[derive(Clone, Copy, Debug)]
pub struct Decoder {
    encoding: Encoding,
    decode: fn(&[u8], &mut [f32]),
}

/// Converts both ways between `f32` values and whole blocks of one encoding.
#[derive(Clone, Copy, Debug)]
pub struct Codec {
    decoder: Decoder,
    encode: fn(&[f32], &mut [u8]),
}

macro_rules! blockwise {
    ($convert:path) => {
        |from, to| each_block(from, to, $convert)
    };
}

impl Encoding {
    /// The decoder of this encoding, if it can be read.
    pub fn decoder(self) -> Option<Decoder> {
        let decode: fn(&[u8], &mut [f32]) = match self {
            Self::F32 => blockwise!(float::decode_f32),
            Self::F16 => float::decode_f16,
            Self::BF16 => blockwise!(float::decode_bf16),
            Self::F8_E4M3 => blockwise!(float::decode_e4m3),
            Self::Q8_0 => blockwise!(small_block::decode_q8_0),
            Self::Q4_0 => blockwise!(small_block::decode_q4_0),
            Self::Q5_0 => blockwise!(small_block::decode_q5_0),
            Self::Q4_1 => blockwise!(small_block::decode_q4_1),
            Self::Q5_1 => blockwise!(small_block::decode_q5_1),
            Self::Q2_K => blockwise!(super_block::decode_q2_k),
            Self::Q3_K => blockwise!(super_block::decode_q3_k),
            Self::Q4_K => blockwise!(super_block::decode_q4_k),
            Self::Q5_K => blockwise!(super_block::decode_q5_k),
            Self::Q6_K => blockwise!(super_block::decode_q6_k),
            Self::IQ4_NL => blockwise!(lookup::decode_iq4_nl),
            Self::IQ4_XS => blockwise!(lookup::decode_iq4_xs),
            Self::MXFP4 => blockwise!(lookup::decode_mxfp4),
            Self::NVFP4 => blockwise!(lookup::decode_nvfp4),
            Self::IQ3_S => blockwise!(grid::decode_iq3_s),
            Self::IQ3_XXS => blockwise!(grid::decode_iq3_xxs),
            Self::IQ2_S => blockwise!(grid::decode_iq2_s),
            Self::IQ2_XS => blockwise!(grid::decode_iq2_xs),
            Self::IQ2_XXS => blockwise!(grid::decode_iq2_xxs),
            Self::IQ1_S => blockwise!(grid::decode_iq1_s),
            Self::IQ1_M => blockwise!(grid::decode_iq1_m),
            Self::TQ1_0 => blockwise!(ternary::decode_tq1_0),
            Self::TQ2_0 => blockwise!(ternary::decode_tq2_0),
            Self::Q1_0 => blockwise!(ternary::decode_q1_0),
            Self::Q2_0 => blockwise!(ternary::decode_q2_0),
            _ => return None,
        };
        Some(Decoder { encoding: self, decode })
    }

    /// The codec of this encoding, if it can be written as well as read.
    pub fn codec(self) -> Option<Codec> {
        let encode: fn(&[f32], &mut [u8]) = match self {
            Self::F32 => blockwise!(float::encode_f32),
            Self::F16 => float::encode_f16,
            Self::BF16 => blockwise!(float::encode_bf16),
            Self::F8_E4M3 => blockwise!(float::encode_e4m3),
            Self::Q8_0 => blockwise!(small_block::encode_q8_0),
            Self::Q4_0 => blockwise!(small_block::encode_q4_0),
            Self::Q5_0 => blockwise!(small_block::encode_q5_0),
            Self::Q4_1 => blockwise!(small_block::encode_q4_1),
            Self::Q5_1 => blockwise!(small_block::encode_q5_1),
            Self::Q4_K => blockwise!(super_block::encode_q4_k),
            Self::Q5_K => blockwise!(super_block::encode_q5_k),
            Self::Q6_K => blockwise!(super_block::encode_q6_k),
            _ => return None,
        };
        Some(Codec { decoder: self.decoder()?, encode })
    }
}

impl Decoder {
    /// Fills `values` from the blocks in `bytes`.
    ///
    /// # Panics
    /// Unless both slices are the same whole number of blocks.
    #[track_caller]
    pub fn decode(&self, bytes: &[u8], values: &mut [f32]) {
        check(self.encoding, values.len(), bytes.len());
        (self.decode)(bytes, values);
    }
}

impl Codec {
    /// The encoding that this codec reads and writes.
    pub fn encoding(&self) -> Encoding {
        self.decoder.encoding
    }

    /// The same as [`Decoder::decode`].
    #[track_caller]
    pub fn decode(&self, bytes: &[u8], values: &mut [f32]) {
        self.decoder.decode(bytes, values);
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
        check(self.encoding(), values.len(), bytes.len());
        (self.encode)(values, bytes);
    }
}

#[track_caller]
fn check(encoding: Encoding, values: usize, bytes: usize) {
    assert!(
        encoding.bytes_for(values as u64) == Some(bytes as u64),
        "{values} values and {bytes} bytes are not the same whole number of {encoding} blocks"
    );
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
