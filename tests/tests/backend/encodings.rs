//! Every quantized encoding, from arbitrary blocks, against the scalar reference.

use plimsoll_backend_api::graph::{Cache, Op, Weight, WeightId};
use plimsoll_backend_api::{Encoding, ErrorKind};

use crate::{Case, cpu};

/// One token, which has a path of its own, and several.
const STEPS: &[[u32; 3]] = &[[1, 0, 0], [3, 1, 1]];
/// What rounding in `f32` explains.
const EXACT: f64 = 2e-5;

fn quantized() -> impl Iterator<Item = Encoding> {
    Encoding::ALL
        .iter()
        .copied()
        .filter(|encoding| encoding.block_values() > 1 && encoding.decoder().is_some())
}

/// Draws each block's bytes until its values are of an ordinary size, so that no block hides the others.
fn arbitrary(case: &mut Case, weight: Weight) -> WeightId {
    let (encoding, decoder) = (weight.encoding, weight.encoding.decoder().unwrap());
    let mut bytes = vec![0; weight.row_bytes() * weight.rows as usize];
    let mut values = vec![0.0; encoding.block_values()];
    for block in bytes.chunks_mut(encoding.block_bytes()) {
        loop {
            case.rng.fill(block);
            decoder.decode(block, &mut values);
            if values.iter().all(|x| x.abs() < 16.0) && values.iter().any(|x| x.abs() > 1.0) {
                break;
            }
        }
    }
    case.weights.push(bytes);
    case.graph.weight(weight).unwrap()
}

fn product(encoding: Encoding, columns: u32, rows: u32) -> Case {
    let mut case = Case::new();
    let (x, weight) = (case.input(columns), arbitrary(&mut case, Weight::matrix(encoding, columns, rows)));
    case.output(Op::MatMul { x, weight, scale: 1.0, bias: None });
    case
}

/// Inputs that eight bits hold exactly.
fn whole(rng: &mut fastrand::Rng, count: usize) -> Vec<f32> {
    (0..count)
        .map(|index| [127.0, -3.0].get(index % 32).copied().unwrap_or(rng.i8(-63..=63).into()))
        .collect()
}

#[test]
fn products_are_exact_on_whole_numbers() {
    assert_eq!(quantized().count(), 23);
    for encoding in quantized() {
        for (columns, rows) in [(encoding.block_values() as u32, 13), (768, 77)] {
            product(encoding, columns, rows).check_with(STEPS, EXACT, whole);
        }
    }
}

#[test]
fn the_largest_activations_do_not_saturate() {
    for encoding in quantized() {
        let mut case = product(encoding, 256, 40);
        case.check_with(STEPS, EXACT, |_, count| [64.0, 63.0].repeat(count / 2));
        case.check_with(STEPS, EXACT, |_, count| [0.0, -127.0].repeat(count / 2));
    }
}

#[test]
fn embeddings_whether_tied_or_not() {
    for encoding in quantized() {
        for weight in [Weight::table, Weight::matrix] {
            let mut case = Case::new();
            let table = arbitrary(&mut case, weight(encoding, 512, 13));
            case.output(Op::Embed { table, scale: 12.0 });
            case.check(&[[1, 0, 0], [30, 1, 1]], 0.0);
        }
    }
}

#[test]
fn a_cache_needs_an_encoder() {
    let mut case = Case::new();
    let (q, k) = (case.input(32), case.input(32));
    let keys = case.graph.cache(Cache::paged(0, Encoding::IQ4_NL, 1, 32)).unwrap();
    case.output(Op::Attention {
        q,
        k: Some(k),
        v: None,
        keys,
        values: None,
        value_size: 32,
        scale: 1.0,
        window: None,
        sinks: None,
        ahead: None,
    });
    let error = cpu().supports("portable", &case.graph).unwrap_err();
    assert!(
        error.kind() == ErrorKind::UNSUPPORTED && error.to_string().contains("kept in IQ4_NL"),
        "{error}"
    );
}
