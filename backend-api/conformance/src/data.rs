//! Seeded inputs and weights, chosen so that rounding explains little and a mistake stands out.

use fastrand::Rng;
use plimsoll_backend_api::Encoding;
use plimsoll_backend_api::graph::NO_INDEX;

/// Makes one row of an input, given its number of elements.
pub(crate) trait Fill: Fn(&mut Rng, usize) -> Vec<f32> + 'static {}
impl<T: Fn(&mut Rng, usize) -> Vec<f32> + 'static> Fill for T {}

/// Values spread evenly over `centre ± size`.
pub(crate) fn around(centre: f32, size: f32) -> impl Fill {
    move |rng: &mut Rng, len| (0..len).map(|_| centre + (rng.f32() * 2.0 - 1.0) * size).collect()
}

pub(crate) fn noise(size: f32) -> impl Fill {
    around(0.0, size)
}

/// Runs of 16 that differ in size and centre, so that a mixed-up scale or minimum shows.
pub(crate) fn uneven(size: f32) -> impl Fill {
    move |rng: &mut Rng, len| {
        let mut values = noise(size)(rng, len);
        for run in values.chunks_mut(16) {
            let factor = 0.3 + rng.f32();
            let centre = size * (0.4 * rng.f32() - 0.2);
            run.iter_mut().for_each(|x| *x = *x * factor + centre);
        }
        values
    }
}

/// Values that eight bits with a scale hold exactly, and so do `f16` and `bf16`. `unit` is a power of two.
pub(crate) fn whole(unit: f32) -> impl Fill {
    move |rng: &mut Rng, len| {
        let unit = if rng.bool() { unit } else { -unit / 2.0 };
        let value = |index: usize| [127.0, -3.0].get(index % 32).copied().unwrap_or(rng.i8(-63..=63).into());
        (0..len).map(value).map(|x| x * unit).collect()
    }
}

/// Whole numbers over `±most`.
pub(crate) fn up_to(most: i8) -> impl Fill {
    move |rng: &mut Rng, len| (0..len).map(|_| rng.i8(-most..=most).into()).collect()
}

/// Small whole numbers that a cache in `encoding` holds exactly: each block has the extremes that make its scale 1.
pub(crate) fn levels(encoding: Encoding) -> impl Fill {
    let extremes = match encoding {
        Encoding::Q8_0 => [127.0, -127.0],
        Encoding::Q5_0 | Encoding::Q5_1 => [-16.0, 15.0],
        _ => [-8.0, 7.0],
    };
    move |rng: &mut Rng, len| {
        let mut values = up_to(7)(rng, len);
        for block in values.chunks_exact_mut(32) {
            block[..2].copy_from_slice(&extremes);
            rng.shuffle(block);
        }
        values
    }
}

/// Rows as an indexer makes them: distinct numbers below `among` in rising order, and sometimes too few.
pub(crate) fn selection(among: u32) -> impl Fill {
    move |rng: &mut Rng, len| {
        let mut indices = Vec::from_iter(0..among);
        rng.shuffle(&mut indices);
        indices.truncate(if rng.u8(..4) == 0 { rng.usize(..len) } else { len });
        indices.sort_unstable();
        indices.resize(len, NO_INDEX);
        indices.into_iter().map(f32::from_bits).collect()
    }
}

pub(crate) fn repeated(pair: [f32; 2]) -> impl Fill {
    move |_: &mut Rng, len| pair.into_iter().cycle().take(len).collect()
}

/// Values that `encoding` must round, none of them so near halfway that the last bit of a division decides.
pub(crate) fn clear_of_ties(encoding: Encoding) -> impl Fill {
    move |rng: &mut Rng, len| {
        let values = uneven(1.0)(rng, len);
        rounded(encoding, &values).iter().zip(&values).map(|(near, x)| near + 0.6 * (x - near)).collect()
    }
}

/// Distinct values over `±size`, evenly spaced and shuffled.
pub(crate) fn spaced(size: f32) -> impl Fill {
    move |rng: &mut Rng, len| {
        let shift = rng.f32();
        let mut values: Vec<f32> =
            (0..len).map(|i| ((i as f32 + shift) / len as f32 * 2.0 - 1.0) * size).collect();
        rng.shuffle(&mut values);
        values
    }
}

/// Choices drawn from `among` without putting back, with weights.
pub(crate) fn choices(among: Vec<u32>) -> impl Fill {
    move |rng: &mut Rng, len| {
        let mut experts = among.clone();
        rng.shuffle(&mut experts);
        experts[..len].iter().flat_map(|&expert| [f32::from_bits(expert), 0.1 + rng.f32()]).collect()
    }
}

pub(crate) fn encode(encoding: Encoding, values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; values.len() / encoding.block_values() * encoding.block_bytes()];
    encoding.codec().expect("the cases encode only what has a codec").encode(values, &mut bytes);
    bytes
}

pub(crate) fn rounded(encoding: Encoding, values: &[f32]) -> Vec<f32> {
    let mut near = vec![0.0; values.len()];
    encoding.decoder().expect("a codec has a decoder").decode(&encode(encoding, values), &mut near);
    near
}

/// `count` values from arbitrary bytes, which reach every code of an encoding. Each block is drawn until its
/// values are of an ordinary size, so that none hides the others.
pub(crate) fn arbitrary(rng: &mut Rng, encoding: Encoding, count: usize) -> Vec<u8> {
    if encoding.block_values() == 1 {
        return encode(encoding, &uneven(1.0)(rng, count));
    }
    let decoder = encoding.decoder().expect("the cases use only what has a decoder");
    let mut bytes = vec![0; count / encoding.block_values() * encoding.block_bytes()];
    let mut values = vec![0.0; encoding.block_values()];
    for block in bytes.chunks_mut(encoding.block_bytes()) {
        loop {
            rng.fill(block);
            decoder.decode(block, &mut values);
            if values.iter().all(|x| x.abs() < 4.0) && values.iter().any(|x| x.abs() > 1.0) {
                break;
            }
        }
    }
    bytes
}
