//! What batching and speculative decoding rely on: several tokens at once give what one at a time would.

use plimsoll_backend_api::graph::{Cache, Graph, Op, RowCount, Shape, Weight};
use plimsoll_backend_api::{Encoding, Limits, Span, Step};
use plimsoll_tests::{Rig, encode, noise};

use crate::cpu;

const COLUMNS: u32 = 512;
const ROWS: u32 = 45;
/// More than a tile of inputs.
const TOKENS: u32 = 70;

/// The instruction sets that this processor runs.
fn profiles() -> Vec<String> {
    let mut profiles = cpu().profiles().unwrap();
    profiles.retain(|profile| cpu().open("CPU", profile, 1).is_ok());
    profiles
}

/// The first `rows` of the graph's output.
fn output_bits(rig: &mut Rig, rows: u32, width: u32) -> Vec<u32> {
    let mut bits = vec![0; (rows * width) as usize];
    rig.device.read(rig.bindings.outputs[0], bytemuck::cast_slice_mut(&mut bits)).unwrap();
    bits
}

#[test]
fn a_matmul_does_not_depend_on_what_shares_its_step() {
    let profiles = profiles();
    let mut rng = fastrand::Rng::with_seed(1);
    let inputs = noise(&mut rng, (TOKENS * COLUMNS) as usize, 1.0);
    let mut tried = 0;
    for &encoding in Encoding::ALL {
        let mut graph = Graph::new();
        let x = graph.input(Shape::floats(RowCount::Tokens, COLUMNS)).unwrap();
        let matrix = Weight::matrix(encoding, COLUMNS, ROWS);
        let weight = graph.weight(matrix).unwrap();
        let matmul = graph.push(Op::MatMul { x, weight, scale: 1.0, bias: None }).unwrap();
        graph.output(matmul).unwrap();
        let limits = Limits { tokens: TOKENS, outputs: 1, sequences: 1, threads: 2 };
        if cpu().lower("portable", &graph, &limits).is_err() {
            continue;
        }
        tried += 1;
        let bytes = match encoding.codec() {
            Some(_) => encode(encoding, &noise(&mut rng, (COLUMNS * ROWS) as usize, 0.2)),
            // Without that bit, every scale is finite.
            None => (0..matrix.row_bytes() * ROWS as usize).map(|_| rng.u8(..) & !0x40).collect(),
        };
        for profile in &profiles {
            let mut rig = Rig::new(profile, &graph, &[&bytes], limits, 3).unwrap();
            let mut multiply = |inputs: &[f32]| {
                let len = inputs.len() as u32 / COLUMNS;
                rig.set_inputs(&[inputs.to_vec()]).unwrap();
                rig.submit(&vec![0; len as usize], &[Span { sequence: 0, position: 0, len }], &[]).unwrap();
                output_bits(&mut rig, len, ROWS)
            };
            let alone = Vec::from_iter(inputs.chunks(COLUMNS as usize).flat_map(&mut multiply));
            assert!(alone.iter().filter(|&&bits| f32::from_bits(bits).is_normal()).count() > alone.len() / 2);
            for len in (2..=13).chain([33, 64, TOKENS]) {
                let found = multiply(&inputs[..(len * COLUMNS) as usize]);
                assert!(found == alone[..found.len()], "{encoding} among {len} on {profile}");
            }
        }
    }
    assert!(tried >= 29, "{tried}");
}

/// A head of 44 has columns for whole patches, for one vector, and for the scalar tail.
#[test]
fn attention_does_not_depend_on_its_steps_or_its_threads() {
    const GROUP: u32 = 3;
    let mut rng = fastrand::Rng::with_seed(1);
    let cases = [
        (Encoding::F16, 44, None, 700),
        (Encoding::F32, 44, Some(300), 700),
        (Encoding::Q8_0, 32, Some(129), 500),
        (Encoding::F16, 16, Some(8400), 8800),
    ];
    for (encoding, width, window, len) in cases {
        let mut graph = Graph::new();
        let widths = [GROUP * width, width, width];
        let [q, k, v] = widths.map(|width| graph.input(Shape::floats(RowCount::Tokens, width)).unwrap());
        let [keys, values] = [(); 2].map(|()| graph.cache(Cache::paged(0, encoding, 1, width)).unwrap());
        let op = Op::Attention {
            q,
            k,
            v: Some(v),
            keys,
            values: Some(values),
            value_size: width,
            scale: 0.7,
            window,
            sinks: None,
            ahead: None,
        };
        let attended = graph.push(op).unwrap();
        graph.output(attended).unwrap();
        let inputs = widths.map(|width| noise(&mut rng, (len * width) as usize, 1.0));
        for profile in profiles() {
            let attend = |threads: u32, chunks: &[u32]| {
                let limits = Limits { tokens: 256, outputs: 1, sequences: 1, threads };
                let mut rig = Rig::new(&profile, &graph, &[], limits, len.div_ceil(32)).unwrap();
                let mut bits = Vec::new();
                let mut position = 0;
                for &chunk in chunks.iter().cycle() {
                    let span = Span { sequence: 0, position, len: chunk.min(len - position) };
                    let rows = |index: usize| {
                        let [start, count] = [position, span.len].map(|rows| (rows * widths[index]) as usize);
                        inputs[index][start..][..count].to_vec()
                    };
                    rig.set_inputs(&[0, 1, 2].map(rows)).unwrap();
                    rig.submit(&vec![0; span.len as usize], &[span], &[]).unwrap();
                    bits.extend(output_bits(&mut rig, span.len, widths[0]));
                    position += span.len;
                    if position == len {
                        break;
                    }
                }
                bits
            };
            let expected = attend(1, &[256]);
            for threads in [2, 5, 16] {
                let found = attend(threads, &[1, 3, 1, 8, 37, 1, 130, 2]);
                assert!(found == expected, "{encoding}, window {window:?}, {threads} threads on {profile}");
            }
        }
    }
}

#[test]
fn a_sequence_sees_what_another_stores_on_their_shared_page_in_the_same_step() {
    const WIDTH: u32 = 32;
    let mut graph = Graph::new();
    let x = graph.input(Shape::floats(RowCount::Tokens, WIDTH)).unwrap();
    let keys = graph.cache(Cache::paged(0, Encoding::F16, 1, WIDTH)).unwrap();
    let v = None;
    let values = None;
    let window = None;
    let sinks = None;
    let ahead = None;
    let op =
        Op::Attention { q: x, k: x, v, keys, values, value_size: WIDTH, scale: 0.1, window, sinks, ahead };
    let attended = graph.push(op).unwrap();
    graph.output(attended).unwrap();
    let inputs = noise(&mut fastrand::Rng::with_seed(1), 2 * WIDTH as usize, 1.0);
    let (reading, writing) = inputs.split_at(WIDTH as usize);
    let reader = Span { sequence: 0, position: 32, len: 1 };
    let writer = Span { sequence: 1, position: 31, len: 1 };

    let rig = || {
        let limits = Limits { tokens: 2, outputs: 1, sequences: 2, threads: 1 };
        Rig::new("portable", &graph, &[], limits, 2).unwrap()
    };
    let run = |rig: &mut Rig, spans: &[Span], pages: &[u32], inputs: &[f32]| {
        let step = Step { tokens: &[0, 0][..spans.len()], spans, outputs: &[], pages };
        rig.set_inputs(&[inputs.to_vec()]).unwrap();
        rig.device.submit(&[rig.program], &step).unwrap();
        rig.first_row().unwrap()
    };
    let mut apart = rig();
    run(&mut apart, &[writer], &[0], writing);
    let expected = run(&mut apart, &[reader], &[0, 1], reading);
    assert_eq!(run(&mut rig(), &[reader, writer], &[0, 1, 0], &inputs), expected);
}
