//! The quick test for infinities and NaNs, against decoding.

use plimsoll_quant::Encoding;

#[test]
fn it_agrees_with_the_decoder_on_random_blocks() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (encoding, decoder) in Encoding::ALL.iter().filter_map(|&own| Some((own, own.decoder()?))) {
        let mut bytes = vec![0; 3 * encoding.block_bytes()];
        let mut values = vec![0.0; 3 * encoding.block_values()];
        let mut damaged = 0;
        for _ in 0..2000 {
            rng.fill(&mut bytes);
            decoder.decode(&bytes, &mut values);
            let mut blocks = bytes.chunks(encoding.block_bytes());
            // Their decoders turn a NaN scale into a number.
            let expected = match encoding {
                Encoding::MXFP4 => blocks.all(|block| block[0] != 0xff),
                Encoding::NVFP4 => blocks.all(|block| block[..4].iter().all(|scale| scale & 0x7f != 0x7f)),
                _ => values.iter().all(|value| value.is_finite()),
            };
            assert_eq!(encoding.is_finite(&bytes), expected, "{encoding}: {bytes:?}");
            damaged += usize::from(!expected);
        }
        assert!((5..1000).contains(&damaged), "{encoding}: {damaged}");
    }
}
