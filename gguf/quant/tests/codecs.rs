//! The codecs against checksums from the `gguf` Python package (0.19), and against ggml's checksums and errors.

use plimsoll_quant::{Codec, Encoding, Encoding::*};

/// A generator that is as easy to write in Python, where the expected figures come from.
fn words() -> impl Iterator<Item = u32> {
    std::iter::successors(Some(1u32), |s| Some(s.wrapping_mul(1_664_525).wrapping_add(1_013_904_223))).skip(1)
}

/// Evenly spread over -1 to 1.
fn uniform(count: usize) -> Vec<f32> {
    words().take(count).map(|word| (word >> 8) as f32 / (1 << 23) as f32 - 1.0).collect()
}

/// Bell-shaped, as weights are.
fn weights(scale: f32) -> Vec<f32> {
    uniform(4 << 16).chunks(4).map(|four| four.iter().sum::<f32>() * scale).collect()
}

/// 64-bit FNV-1a.
fn checksum(bytes: impl IntoIterator<Item = u8>) -> u64 {
    bytes
        .into_iter()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

fn codecs() -> impl Iterator<Item = Codec> {
    Encoding::ALL.iter().filter_map(|encoding| encoding.codec())
}

fn encode(encoding: Encoding, values: &[f32]) -> Vec<u8> {
    // Starting from set bits shows up an encoder that only adds to what is there.
    let mut bytes = vec![0xff; encoding.bytes_for(values.len() as u64).unwrap() as usize];
    encoding.codec().unwrap().encode(values, &mut bytes);
    bytes
}

fn decode(encoding: Encoding, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![f32::NAN; bytes.len() / encoding.block_bytes() * encoding.block_values()];
    encoding.decoder().unwrap().decode(bytes, &mut values);
    values
}

/// The checksum of `count` values decoded from arbitrary bytes.
fn decoded_checksum(encoding: Encoding, count: u64) -> u64 {
    let size = encoding.bytes_for(count).unwrap() as usize;
    let bytes: Vec<u8> = words().take(size).map(|word| (word >> 24) as u8).collect();
    // A NaN's bits differ between processors.
    let values = decode(encoding, &bytes).into_iter().map(|x| if x.is_nan() { 0.0 } else { x });
    checksum(values.flat_map(f32::to_le_bytes))
}

fn relative_error(encoding: Encoding, values: &[f32]) -> f64 {
    let decoded = decode(encoding, &encode(encoding, values));
    let square = |x: f32| f64::from(x).powi(2);
    let error: f64 = values.iter().zip(decoded).map(|(value, decoded)| square(value - decoded)).sum();
    (error / values.iter().copied().map(square).sum::<f64>()).sqrt()
}

#[test]
fn decoding_matches_python_bit_for_bit() {
    for (encoding, expected) in [
        (F32, 0xe318_4f2a_0d07_7095),
        (F16, 0x8216_32be_5bcf_5171),
        (BF16, 0x1840_9290_e1c4_fc18),
        (Q8_0, 0xfee6_5613_aefc_37c4),
        (Q4_0, 0x4da3_28e2_2124_a0f5),
        (Q5_0, 0x50ee_ee66_1894_510f),
        (Q4_1, 0x0487_9034_1d5e_d4ca),
        (Q5_1, 0x6e1a_db15_194b_e6a0),
        (Q4_K, 0xf509_10a8_f903_281d),
        (Q5_K, 0xec4e_4e4c_bdc9_b4a5),
        (Q6_K, 0x6371_0ec8_a9d7_019b),
    ] {
        assert_eq!(decoded_checksum(encoding, 4096), expected, "{encoding}");
    }
}

/// With enough blocks to reach every point of the largest grid.
#[test]
fn what_is_only_read_matches_python_bit_for_bit() {
    for (encoding, expected) in [
        (Q2_K, 0x5c61_866c_5eb8_c62f),
        (Q3_K, 0x6a17_ca87_eebf_598d),
        (IQ4_NL, 0xb4ee_2abf_4e3f_c8a4),
        (IQ4_XS, 0xd1cb_923d_32bb_850c),
        (MXFP4, 0x184a_59e3_e933_05e6),
        (NVFP4, 0x1135_0b29_ba4d_5301),
        (TQ1_0, 0xc3d7_b230_1376_d069),
        (TQ2_0, 0xd344_abbf_6c44_7805),
        (IQ3_S, 0x7c61_711f_fdc0_d827),
        (IQ3_XXS, 0x80df_5d4b_be73_34c0),
        (IQ2_S, 0xb4b4_00d2_93d8_130b),
        (IQ2_XS, 0xf8d0_5e46_88e8_5ebf),
        (IQ2_XXS, 0x9db8_cff6_1cc6_55f8),
        (IQ1_S, 0x494c_967a_9ba4_7d46),
        (IQ1_M, 0x9bc8_af30_f5c7_ef29),
    ] {
        assert_eq!(decoded_checksum(encoding, 1 << 18), expected, "{encoding}");
        assert!(encoding.codec().is_none(), "{encoding}");
    }
}

/// From `dequantize_row_*` and `ggml_quantize_chunk` of ggml 1.0.
#[test]
fn what_python_lacks_matches_ggml_bit_for_bit() {
    for (encoding, expected) in
        [(Q1_0, 0x67cb_39ec_7bee_3925), (Q2_0, 0x7dbb_9f37_a394_29fe), (F8_E4M3, 0xd2e5_9ef3_e8be_2e68)]
    {
        assert_eq!(decoded_checksum(encoding, 4096), expected, "{encoding}");
    }
    assert_eq!(checksum(encode(F8_E4M3, &with_ties())), 0x752f_8b12_6d65_636d);
    let step = 1.0 / 512.0;
    for (value, expected) in [
        (-0.0, 0x80),
        (0.5 * step, 0),
        (0.505 * step, 1),
        (1.5 * step, 2),
        (448.0, 0x7e),
        (465.0, 0x7e),
        (f32::NEG_INFINITY, 0xfe),
        (f32::NAN, 0x7f),
    ] {
        assert_eq!(encode(F8_E4M3, &[value]), [expected], "{value}");
    }
}

#[test]
fn every_fp8_value_encodes_as_itself() {
    let codes = Vec::from_iter(0..=u8::MAX);
    assert_eq!(encode(F8_E4M3, &decode(F8_E4M3, &codes)), codes);
}

#[test]
fn a_transposed_byte_holds_every_sixteenth_value() {
    let mut random = fastrand::Rng::with_seed(1);
    for (encoding, bits, levels) in [(Q1_0, 1, &[-1.0, 1.0][..]), (Q2_0, 2, &[-1.0, 0.0, 1.0, 2.0])] {
        let transposition = encoding.transposition().unwrap();
        for _ in 0..20 {
            let stored = random.u128(..).to_le_bytes();
            let mut bytes = stored;
            (transposition.apply)(&mut bytes);
            let value = |i: usize| levels[usize::from(bytes[i % 16] >> (i / 16 * bits)) % levels.len()];
            // The scale is 1.
            let expected = decode(encoding, &[&[0, 0x3c], &stored[..]].concat());
            assert_eq!(Vec::from_iter((0..expected.len()).map(value)), expected, "{encoding}");
            (transposition.undo)(&mut bytes);
            assert_eq!(bytes, stored, "{encoding}");
        }
    }
}

fn with_ties() -> Vec<f32> {
    let mut values = uniform(4096);
    values[..32].fill(0.0);
    // With a peak of 127 in each block, Q8_0's scale is 1 and every other value is a tie.
    for (i, value) in values[2048..].iter_mut().enumerate() {
        *value = if i % 32 == 0 { 127.0 } else { (*value * 255.0).trunc() / 2.0 };
    }
    values
}

#[test]
fn encoding_matches_python_bit_for_bit() {
    let values = with_ties();
    for (encoding, expected) in [
        (F32, 0x13a7_4acb_301e_a568),
        (F16, 0x9eb4_249e_bfff_a50e),
        (BF16, 0xa7d9_3e94_9486_9f3c),
        (Q8_0, 0x47fc_e6c3_8783_4511),
        (Q4_0, 0x27be_fbb5_9983_3ede),
        (Q5_0, 0x6efa_620a_3283_e200),
        (Q4_1, 0x8b17_a627_b5b6_244a),
        (Q5_1, 0xec1c_98b0_083c_fef2),
    ] {
        assert_eq!(checksum(encode(encoding, &values)), expected, "{encoding}");
    }
}

#[test]
fn k_encoders_are_closer_than_ggmls() {
    // What `ggml_quantize_chunk` leaves of the same values.
    for (encoding, ggml) in [(Q4_K, 0.06872), (Q5_K, 0.03472), (Q6_K, 0.01706)] {
        let error = relative_error(encoding, &weights(0.02));
        assert!(error < ggml * 0.99, "{encoding}: {error}");
    }
}

#[test]
fn errors_hold_across_scales_and_shapes() {
    let mut spiked = weights(0.02);
    spiked.iter_mut().step_by(97).for_each(|value| *value *= 30.0);
    let cases = [
        ("small", weights(1e-4)),
        ("large", weights(1e4)),
        ("spiked", spiked),
        ("positive", weights(0.1).iter().map(|value| value + 1.0).collect()),
        ("negative", weights(0.1).iter().map(|value| value - 1.0).collect()),
        ("constant", vec![0.3; 256]),
        ("negative constant", vec![-0.3; 256]),
    ];
    // The bounds of the K encodings are what ggml leaves of the spiked values.
    for (encoding, bound) in
        [(Q8_0, 0.015), (Q4_0, 0.15), (Q5_0, 0.09), (Q4_K, 0.0965), (Q5_K, 0.0511), (Q6_K, 0.0331)]
    {
        for (name, values) in &cases {
            let error = relative_error(encoding, &values[..values.len().min(8192)]);
            assert!(error < bound, "{encoding}, {name}: {error}");
        }
    }
}

#[test]
fn zeros_stay_zero_and_tiny_values_stay_tiny() {
    for encoding in codecs().map(|codec| codec.encoding()) {
        assert_eq!(decode(encoding, &encode(encoding, &[0.0; 256])), [0.0; 256], "{encoding}");
        for scale in [1e-12, 1e-25, 1e-38, 1e-44] {
            let tiny: Vec<f32> = uniform(256).iter().map(|value| value * scale).collect();
            assert!(decode(encoding, &encode(encoding, &tiny)).iter().all(|x| x.abs() < 1e-7), "{encoding}");
        }
    }
}

#[test]
fn a_wild_value_spoils_only_its_own_block() {
    let mut random = fastrand::Rng::with_seed(1);
    let wild = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, f32::MIN, 1e20, f32::MIN_POSITIVE];
    let tame = uniform(512);
    for encoding in codecs().map(|codec| codec.encoding()) {
        let expected = encode(encoding, &tame[256..]);
        for count in [1, 2, 5, 2000].repeat(20) {
            let mut values = tame.clone();
            (0..count).for_each(|_| values[random.usize(..256)] = random.choice(wild).unwrap());
            assert!(encode(encoding, &values).ends_with(&expected), "{encoding}");
        }
    }
}

#[test]
fn any_number_of_blocks_works_at_any_alignment() {
    for codec in codecs() {
        let encoding = codec.encoding();
        let values = uniform(301 * encoding.block_values());
        let by_block: Vec<u8> =
            values.chunks(encoding.block_values()).flat_map(|v| encode(encoding, v)).collect();
        let mut shifted = vec![0; by_block.len() + 1];
        codec.encode(&values, &mut shifted[1..]);
        assert_eq!(shifted[1..], by_block, "{encoding}");
        let decoded: Vec<f32> =
            by_block.chunks(encoding.block_bytes()).flat_map(|b| decode(encoding, b)).collect();
        assert_eq!(decode(encoding, &shifted[1..]), decoded, "{encoding}");
        assert_eq!(decode(encoding, &encode(encoding, &[])), []);
    }
}

#[test]
#[should_panic(expected = "64 values and 34 bytes are not the same whole number of Q8_0 blocks")]
fn mismatched_lengths_panic() {
    Q8_0.codec().unwrap().decode(&[0; 34], &mut [0.0; 64]);
}

#[test]
fn encodings_are_found_by_number_and_name() {
    for &encoding in Encoding::ALL {
        assert_eq!(Encoding::from_id(encoding.id()), Some(encoding));
        assert_eq!(Encoding::from_name(&encoding.name().to_lowercase()), Some(encoding));
    }
    assert_eq!(Encoding::from_id(4), None);
    assert_eq!([512, 513].map(|values| Q4_K.bytes_for(values)), [Some(288), None]);
    assert_eq!(F32.bytes_for(u64::MAX), None);
    assert!(Q8_K.decoder().is_none() && Q8_K.codec().is_none());
}
