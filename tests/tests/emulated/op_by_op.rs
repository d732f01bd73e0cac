//! Every op of every architecture in Q8_0, against the scalar reference on the card's own operands.
//!
//! Rounding to eight bits turns a difference in the last bit into a whole step, so whole models drift apart by a few
//! percent with no fault anywhere. Here nothing can drift: the reference takes each stored value from the card once
//! it has checked it, and rounds a matmul's input as the kernels do.

use plimsoll_backend_api::graph::{Element, Graph, Op, RowCount, Segment, Shape, ValueId};
use plimsoll_backend_api::{Limits, Span, Step};
use plimsoll_gguf::{Encoding, Gguf};
use plimsoll_model::{Options, Stage, describe};
use plimsoll_reference::Interpreter;
use plimsoll_tests::{Contents, Rig, Spec, encode, noise, relative_error};

use crate::sandbox::Sandbox;
use crate::{inside, load, small};

/// One token, a few, and the shortest prefill.
const STEPS: [u32; 4] = [1, 1, 3, 17];
const LIMITS: Limits = Limits { tokens: 17, outputs: 17, sequences: 1, threads: 1 };

/// What sums in another order explain, and what operands in f16 do. Eight bits would be 5e-3.
const F32_ERROR: f64 = 2e-5;
const F16_ERROR: f64 = 2e-3;

/// The input of an op that multiplies by a quantized weight.
fn rounded_input(graph: &Graph, op: &Op) -> Option<ValueId> {
    let (Op::MatMul { x, weight, .. } | Op::ExpertMatMul { x, weight, .. }) = *op else { return None };
    (graph[weight].encoding.block_values() > 1).then_some(x)
}

fn uses_f16(graph: &Graph, op: &Op) -> bool {
    graph.attending(op).is_some() || matches!(op, Op::Index { .. })
}

/// What a matmul reads from memory: its input, or what comes before a norm that it does itself.
fn stored_for(graph: &Graph, input: ValueId) -> ValueId {
    let whole = |reader: ValueId| match *graph.op(reader) {
        Op::MatMul { weight, .. } | Op::ExpertMatMul { weight, .. } => {
            graph[weight].columns == graph[input].width
        }
        _ => false,
    };
    match *graph.op(input) {
        Op::RmsNorm { x, group, .. }
            if group == graph[input].width
                && graph.readers(input).all(whole)
                && !graph.outputs().contains(&input) =>
        {
            x
        }
        _ => input,
    }
}

/// The graph, with outputs wherever a value would be stored anyway and a difference could grow.
fn exposed(original: &Graph) -> Graph {
    let mut graph = original.clone();
    for (value, op) in original.nodes() {
        let matmul = rounded_input(original, op).map(|input| stored_for(original, input));
        let offsets = if let Op::SoftplusRoute { offsets, .. } = *op { offsets } else { None };
        let own = uses_f16(original, op).then_some(value);
        for value in [matmul, op.router_logits(), offsets, own].into_iter().flatten() {
            if !graph.op(value).is_input() && !graph.outputs().contains(&value) {
                graph.output(value).unwrap();
            }
        }
    }
    graph
}

/// `input` in eight bits. The levels come from `raw`, which differs from it only by a factor for each row.
fn in_eight_bits(input: &[f32], raw: &[f32]) -> Vec<f32> {
    let peak = |values: &[f32]| values.iter().fold(0f32, |peak, x| peak.max(x.abs()));
    let block = |(input, raw): (&[f32], &[f32])| {
        let inverse = f64::from(1.0 / (peak(raw) * (1.0 / 127.0)).max(f32::MIN_POSITIVE));
        let level = |x: &f32| (f64::from(*x) * inverse).round_ties_even() as f32;
        Vec::from_iter(raw.iter().map(|x| level(x) * peak(input) / 127.0))
    };
    input.chunks(32).zip(raw.chunks(32)).flat_map(block).collect()
}

/// One stage on the card and in the reference.
struct Pair {
    graph: Graph,
    weights: Vec<Vec<u8>>,
    rig: Rig,
    ops: Vec<(ValueId, Segment, Interpreter)>,
}

impl Pair {
    fn new(stage: &Stage, contents: &Contents) -> Self {
        let graph = exposed(&stage.graph);
        let weights = graph.weights().iter().zip(&stage.sources).map(|(weight, source)| {
            let tensor =
                contents.tensors.iter().find(|tensor| tensor.name() == source.tensor.name()).unwrap();
            let count = weight.columns * weight.rows * weight.experts.max(1);
            encode(weight.encoding, &contents.values(tensor)[..count as usize])
        });
        let weights = Vec::from_iter(weights);
        let all = Vec::from_iter(weights.iter().map(Vec::as_slice));
        let ops = graph.nodes().filter(|(_, op)| !op.is_input()).map(|(value, _)| {
            let part = graph.segment(&[value]).unwrap();
            let own = Vec::from_iter(part.weights.iter().map(|id| all[id.index()]));
            let reference = Interpreter::new(part.graph.clone(), &own).unwrap();
            (value, part, reference)
        });
        let rig = Rig::on(&load("emulated"), "Emulated0", "emulated", &graph, &all, LIMITS, 1).unwrap();
        Self { ops: ops.collect(), rig, graph, weights }
    }

    /// What the kernel rounds: the stored value, times the gains of a norm that it does itself.
    fn raw(graph: &Graph, weights: &[Vec<u8>], values: &[Vec<f32>], input: ValueId) -> Vec<f32> {
        let stored = stored_for(graph, input);
        let gains = match *graph.op(input) {
            Op::RmsNorm { gains: Some(gains), .. } if stored != input => {
                plimsoll_tests::floats(&weights[gains.index()])
            }
            _ => vec![1.0],
        };
        values[stored.index()].iter().zip(gains.iter().cycle()).map(|(x, gain)| x * gain).collect()
    }

    /// Runs a step, and returns each stored value's op, its error, and whether f16 had a part in it.
    fn run(&mut self, step: &Step<'_>, rng: &mut fastrand::Rng) -> Vec<(&'static str, f64, bool)> {
        let Self { graph, weights, rig, ops } = self;
        let mut values = vec![Vec::new(); graph.ops().len()];
        let mut used_f16 = vec![false; graph.ops().len()];
        for input in graph.inputs() {
            let Shape { rows, width, element } = graph[input];
            let count = step.rows(rows) * width as usize;
            values[input.index()] = match element {
                Element::Float => noise(rng, count, 2.0),
                Element::Index => {
                    (0..width).cycle().take(count).map(|at| f32::from_bits(2 * at + rng.u32(..2))).collect()
                }
                _ => panic!("a stage takes {element:?}"),
            };
        }
        let inputs = Vec::from_iter(graph.inputs().map(|input| values[input.index()].clone()));
        rig.set_inputs(&inputs).unwrap();
        rig.device.submit(&[rig.program], step).unwrap();
        let prefill = step.rows(RowCount::Tokens) > 16;
        let mut errors = Vec::new();
        for (value, part, reference) in ops {
            let op = graph.op(*value);
            let index = value.index();
            let rounded = rounded_input(graph, op);
            let operand = |id: &ValueId| match &values[id.index()] {
                input if rounded == Some(*id) && !prefill => {
                    in_eight_bits(input, &Self::raw(graph, weights, &values, *id))
                }
                other => other.clone(),
            };
            let operands = Vec::from_iter(part.inputs.iter().map(operand));
            let found = graph.outputs().iter().position(|output| output == value).map(|output| {
                let mut found =
                    vec![0f32; step.rows(graph[*value].rows) * graph[*value].row_bytes() as usize / 4];
                rig.device.read(rig.bindings.outputs[output], bytemuck::cast_slice_mut(&mut found)).unwrap();
                found
            });
            values[index] =
                reference.run_beside(step, &operands, found.as_deref().as_slice()).unwrap().concat();
            used_f16[index] = uses_f16(graph, op)
                || (prefill && rounded.is_some())
                || part.inputs.iter().any(|id| used_f16[id.index()]);
            if let Some(found) = found {
                let [got, wanted] = [&found, &values[index]].map(|all| bytemuck::cast_slice::<f32, u32>(all));
                let error = match graph[*value].element {
                    _ if got == wanted => 0.0,
                    Element::Index => f64::INFINITY,
                    _ => relative_error(&found, &values[index]),
                };
                errors.push((op.name(), error, used_f16[index]));
                values[index] = found;
                used_f16[index] = false;
            }
        }
        errors
    }
}

#[test]
fn each_op_of_every_quantized_architecture_is_exact_but_for_its_stated_rounding() {
    if !inside(|| Sandbox::emulated(&small(), "mfma")) {
        return;
    }
    let mut rng = fastrand::Rng::with_seed(1);
    let mut worst = [0f64; 2];
    let mut count = 0;
    for (name, spec) in Spec::gallery() {
        let contents = Spec { encoding: Encoding::Q8_0, ..spec }.contents();
        contents.write_sparse("sparse.gguf".as_ref()).unwrap();
        let model = describe(&Gguf::open("sparse.gguf").unwrap(), &Options::default()).unwrap();
        for (number, stage) in model.stages.iter().enumerate() {
            let mut pair = Pair::new(stage, &contents);
            let mut position = 0;
            // All the tokens fit one page of each pool.
            let pages = vec![0; model.pools.len()];
            for len in STEPS {
                let tokens = Vec::from_iter((0..len).map(|_| rng.u32(..model.vocabulary)));
                let spans = [Span { sequence: 0, position, len }];
                let outputs = Vec::from_iter(0..len);
                let step = Step { tokens: &tokens, spans: &spans, outputs: &outputs, pages: &pages };
                for (op, error, used_f16) in pair.run(&step, &mut rng) {
                    let allowed = if used_f16 { F16_ERROR } else { F32_ERROR };
                    assert!(
                        error < allowed,
                        "{name}, stage {number}, {len} tokens: {op} is off by {error:.1e}"
                    );
                    worst[usize::from(used_f16)] = worst[usize::from(used_f16)].max(error);
                    count += 1;
                }
                position += len;
            }
        }
    }
    println!("{count} values are off by at most {:.1e} in floats and {:.1e} in f16", worst[0], worst[1]);
}
