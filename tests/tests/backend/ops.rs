//! Every op, in every kernel set, against the scalar reference.

use plimsoll_backend_api::Encoding::{self, *};
use plimsoll_backend_api::graph::{Activation, Cache, Op, Weight};

use crate::Case;

const FLOATS: [Encoding; 3] = [F32, F16, BF16];
const QUANTIZED: [Encoding; 8] = [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K];
/// One token, a few, and more than a tile, from one sequence and from several.
const STEPS: &[[u32; 3]] = &[[1, 0, 0], [1, 0, 1], [2, 1, 0], [3, 1, 1], [40, 0, 31]];
/// What rounding in `f32` explains.
const EXACT: f64 = 2e-5;
/// What rounding activations to eight bits explains, once and several times over.
const ROUNDED: f64 = 0.015;
const ROUNDED_AGAIN: f64 = 0.04;

fn product(encoding: Encoding, columns: u32, rows: u32) -> Case {
    let mut case = Case::new();
    let (x, weight) = (case.input(columns), case.weight(Weight::matrix(encoding, columns, rows)));
    let bias = Some(case.weight(Weight::table(F32, rows, 1)));
    case.output(Op::MatMul { x, weight, scale: 0.5, bias });
    case
}

#[test]
fn float_products_of_any_shape() {
    for encoding in FLOATS {
        for (columns, rows) in [(1, 3), (37, 7), (64, 32), (200, 77)] {
            product(encoding, columns, rows).check(STEPS, EXACT);
        }
    }
}

#[test]
fn quantized_products_of_any_height() {
    for encoding in QUANTIZED {
        let block = encoding.block_values() as u32;
        for (columns, rows) in [(block, 13), (3 * block, 77), (2 * block, 300)] {
            product(encoding, columns, rows).check(STEPS, ROUNDED);
        }
    }
}

/// With inputs that eight bits hold exactly, an integer kernel has no excuse.
#[test]
fn quantized_products_are_exact_on_whole_numbers() {
    let whole = |rng: &mut fastrand::Rng, count: usize| {
        (0..count)
            .map(|index| [127.0, -3.0].get(index % 32).copied().unwrap_or(rng.i8(-63..=63).into()))
            .collect()
    };
    QUANTIZED.into_iter().for_each(|encoding| product(encoding, 512, 45).check_with(STEPS, EXACT, whole));
}

#[test]
fn the_largest_weights_and_activations_do_not_saturate() {
    for encoding in QUANTIZED {
        for first in [1.0, -1.0, -1.2] {
            let mut case = Case::new();
            let values: Vec<f32> =
                (0..256 * 8).map(|index| if index % 32 == 0 { first } else { 1.0 }).collect();
            let (x, weight) = (case.input(256), case.weight_of(Weight::matrix(encoding, 256, 8), &values));
            case.output(Op::MatMul { x, weight, scale: 1.0, bias: None });
            case.check_with(STEPS, 0.01, |_, count| vec![3.0; count]);
            case.check_with(STEPS, 0.01, |_, count| vec![-3.0; count]);
        }
    }
}

#[test]
fn embeddings_whether_tied_or_not() {
    for encoding in FLOATS.into_iter().chain(QUANTIZED) {
        for weight in [Weight::table, Weight::matrix] {
            let mut case = Case::new();
            let table = case.weight(weight(encoding, 512, 13));
            case.output(Op::Embed { table, scale: 12.0 });
            case.check(STEPS, 0.0);
        }
    }
}

#[test]
fn ops_on_rows() {
    for width in [6, 72, 300] {
        let mut case = Case::new();
        let (a, b) = (case.input(width), case.input(width));
        for group in [width, width / 3] {
            let gains = case.weight(Weight::table(F32, group, 1));
            case.output(Op::RmsNorm { x: a, group, gains: Some(gains), epsilon: 0.01 });
            case.output(Op::RmsNorm { x: a, group, gains: None, epsilon: 0.0 });
        }
        let large = case.output(Op::Add { a, b, scale: 150.0 });
        let gate = case.output(Op::Slice { x: a, group: width, start: 2, len: 1 });
        for &activation in Activation::ALL {
            for (gate, up) in [(a, Some(b)), (large, Some(large)), (gate, Some(b)), (a, None)] {
                case.output(Op::Gate { gate, up, activation });
            }
        }
        let sliced = case.output(Op::Slice { x: a, group: 3, start: 1, len: 2 });
        case.output(Op::Join { a: sliced, b, groups: 2 });
        case.output(Op::SoftCap { x: large, cap: 30.0 });
        let factor = case.weight(Weight::table(F32, 1, 1));
        case.output(Op::Scale { x: a, factor, choices: None, bias: None });
        case.output(Op::Temperature { x: a, growth: 0.3, period: 5 });
        case.output(Op::Sum { parts: vec![a, b, large] });
        let x = case.output(Op::Pick { x: b });
        case.output(Op::Add { a: x, b: x, scale: -0.5 });
        case.check(STEPS, EXACT);
    }
}

#[test]
fn rope_in_pairs_or_halves_far_into_a_sequence() {
    for (head_size, rotated) in [(2, 2), (64, 64), (80, 20), (256, 200)] {
        let mut case = Case::new();
        let x = case.input(3 * head_size);
        let divisors: Vec<f32> = (0..rotated / 2).map(|pair| 1.0 + pair as f32 / 4.0).collect();
        let factors = case.weight_of(Weight::table(F32, rotated / 2, 1), &divisors);
        for (halves, factors, position_scale) in
            [(false, None, 1.0), (true, Some(factors), 0.25), (false, Some(factors), 3000.0)]
        {
            let frequencies =
                (0..rotated / 2).map(|pair| position_scale * 0.8f32.powi(pair as i32)).collect();
            case.output(Op::Rope {
                x,
                head_size,
                frequencies,
                halves,
                factors,
                magnitude: 1.2,
                positions: None,
            });
        }
        case.check(STEPS, EXACT);
    }
}

/// Long enough for several tiles, and for a lone token's past to be cut among threads.
const LONG: &[[u32; 3]] =
    &[[1, 0, 0], [30, 2, 1], [1, 1, 1], [150, 0, 33], [130, 0, 0], [1, 0, 0], [1, 0, 1], [3, 9, 0]];

fn attention(
    encoding: Encoding,
    [heads, kv_heads, key_size, value_size]: [u32; 4],
    window: Option<u32>,
    latent: bool,
) {
    let mut case = Case::new();
    let (q, k) = (case.input(heads * key_size), case.input(kv_heads * key_size));
    let v = (!latent).then(|| case.input(kv_heads * value_size));
    let pool = u32::from(window.is_some());
    let keys = case.graph.cache(Cache::paged(pool, encoding, kv_heads, key_size)).unwrap();
    let values = v.map(|_| case.graph.cache(Cache::paged(pool, encoding, kv_heads, value_size)).unwrap());
    let sinks = (key_size <= 16).then(|| {
        case.weight_of(
            Weight::table(F32, heads, 1),
            &Vec::from_iter((0..heads).map(|head| head as f32 - 1.0)),
        )
    });
    case.output(Op::Attention {
        q,
        k: Some(k),
        v,
        keys,
        values,
        value_size,
        scale: 0.9,
        window,
        sinks,
        ahead: None,
    });
    // As a later layer that shares the caches.
    case.output(Op::Attention {
        q,
        k: None,
        v: None,
        keys,
        values,
        value_size,
        scale: -0.4,
        window,
        sinks,
        ahead: None,
    });
    case.check(LONG, EXACT);
}

#[test]
fn attention_for_any_heads() {
    for shape in [[1, 1, 64, 64], [4, 2, 32, 40], [5, 1, 10, 13], [26, 1, 8, 8]] {
        attention(F16, shape, None, false);
    }
}

#[test]
fn attention_in_every_cache_type() {
    [F32, BF16, Q8_0, Q4_0].into_iter().for_each(|encoding| attention(encoding, [3, 1, 32, 64], None, false));
}

#[test]
fn attention_in_a_window() {
    [1, 7, 32, 290].into_iter().for_each(|window| attention(F16, [2, 1, 16, 16], Some(window), false));
}

#[test]
fn attention_over_a_latent_cache() {
    [F16, Q8_0].into_iter().for_each(|encoding| attention(encoding, [2, 1, 64, 48], None, true));
}

#[test]
fn recurrent_state_follows_its_sequence() {
    for (count, width) in [(2, 21), (4, 300)] {
        let mut case = Case::new();
        let (x, taps) = (case.input(width), case.weight(Weight::table(F32, count, width)));
        let state = case.graph.cache(Cache::state(count - 1, width)).unwrap();
        case.output(Op::ShortConv { x, taps, state });
        case.check(STEPS, EXACT);
    }
}

#[test]
fn the_delta_rule_follows_its_sequence() {
    for (key_heads, heads, size) in [(1, 1, 64), (2, 4, 32)] {
        let mut case = Case::new();
        let (qkv, decay, strength) =
            (case.input((2 * key_heads + heads) * size), case.input(heads), case.input(heads));
        let rates =
            case.weight_of(Weight::table(F32, heads, 1), &[-0.05, -0.3, -1.0, -4.0][..heads as usize]);
        let state = case.graph.cache(Cache::state(heads, size * size)).unwrap();
        case.output(Op::DeltaRule { qkv, decay, strength, rates, state, key_heads, epsilon: 1e-6 });
        case.check(&[[1, 0, 0], [1, 0, 1], [9, 2, 1], [1, 1, 5]], EXACT);
    }
}

#[test]
fn routing_by_any_rule_to_experts_with_biases() {
    for (normalize, sigmoid, biased, groups_used) in
        [(false, true, false, 3), (true, true, true, 2), (false, true, true, 3), (false, false, false, 2)]
    {
        let mut case = Case::new();
        let (x, logits) = (case.input(20), case.input(9));
        let bias = biased.then(|| case.weight(Weight::table(F32, 9, 1)));
        let gains = normalize.then(|| case.weight(Weight::table(F32, 9, 1)));
        let choices = case.output(Op::Route {
            logits,
            count: 4,
            normalize,
            sigmoid,
            bias,
            gains,
            groups: 3,
            groups_used,
        });
        let (weight, bias) =
            (case.weight(Weight::routed(F32, 20, 37, 9)), Some(case.weight(Weight::table(F32, 37, 9))));
        let x = case.op(Op::ExpertMatMul { x, choices, weight, bias });
        case.output(Op::Mix { x, choices });
        let (x, choices) = (case.input(180), case.op(Op::Heads { count: 9 }));
        case.output(Op::ExpertMatMul { x, choices, weight, bias: None });
        case.check(STEPS, EXACT);
    }
}

/// A feed-forward block. With `exposed`, every value is an output, so nothing can be fused.
fn feed_forward([gate, up, down]: [Encoding; 3], hidden: u32, experts: u32, exposed: bool) -> Case {
    let mut case = Case::new();
    let (x, logits) = (case.input(256), case.input(experts.max(1)));
    let choices = (experts > 0).then(|| {
        case.output(Op::Route {
            logits,
            count: 3,
            normalize: exposed,
            sigmoid: false,
            bias: None,
            gains: None,
            groups: 1,
            groups_used: 1,
        })
    });
    let add = |case: &mut Case, op: Op| if exposed { case.output(op) } else { case.op(op) };
    let project = |case: &mut Case, x, encoding, columns, rows| {
        let op = match choices {
            Some(choices) => Op::ExpertMatMul {
                x,
                choices,
                weight: case.weight(Weight::routed(encoding, columns, rows, experts)),
                bias: None,
            },
            None => Op::MatMul {
                x,
                weight: case.weight(Weight::matrix(encoding, columns, rows)),
                scale: 1.0,
                bias: None,
            },
        };
        add(case, op)
    };
    let (gate, up) = (project(&mut case, x, gate, 256, hidden), project(&mut case, x, up, 256, hidden));
    let gated = add(&mut case, Op::Gate { gate, up: Some(up), activation: Activation::Gelu });
    let down = project(&mut case, gated, down, hidden, 77);
    let b = choices.map_or(down, |choices| add(&mut case, Op::Mix { x: down, choices }));
    let a = case.input(77);
    case.output(Op::Add { a, b, scale: 3.0 });
    case
}

#[test]
fn feed_forward_blocks_fused_or_not() {
    for (experts, exposed) in [(0, false), (0, true), (5, false), (5, true)] {
        feed_forward([F32, F16, BF16], 45, experts, exposed).check(STEPS, EXACT);
        feed_forward([Q4_K, Q6_K, Q8_0], 96, experts, exposed).check(STEPS, ROUNDED_AGAIN);
        feed_forward([Q4_0, F16, Q5_0], 64, experts, exposed).check(STEPS, ROUNDED_AGAIN);
        feed_forward([Q8_0, Q8_0, F32], 40, experts, exposed).check(STEPS, ROUNDED_AGAIN);
    }
}

#[test]
fn many_products_of_one_input() {
    let mut case = Case::new();
    let x = case.input(64);
    for (rows, encoding) in (30..).zip([Q8_0, F16, Q4_0, Q8_0, F32, Q5_0, Q8_0, Q4_0]) {
        let weight = case.weight(Weight::matrix(encoding, 64, rows));
        case.output(Op::MatMul { x, weight, scale: 1.0, bias: None });
    }
    case.check(STEPS, ROUNDED);
}
