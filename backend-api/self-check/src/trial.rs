//! Turns a model's graphs into the fewest that use all of its kernels.

use plimsoll_backend_api::Result;
use plimsoll_backend_api::graph::{Graph, Op, RowCount, ValueId};
use plimsoll_backend_api::host::Plugin;

/// Only a vocabulary is larger than the first, and it is cut to the second, which leaves every tile a remainder.
const MAX_DIMENSION: u32 = 1 << 16;
const CUT_DIMENSION: u32 = 16_411;

/// The positions that an indexer chooses at most. A trial's past is short, and it must still have to choose.
const MAX_SELECTED: u32 = 80;

/// A graph to try on a device. Its `Debug` form differs from every other's, so a verdict can be kept under it.
#[derive(Clone, Debug, PartialEq)]
pub struct Trial {
    pub(crate) graph: Graph,
    pub(crate) work: Work,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Work {
    /// Steps of many sizes, with a past that grows.
    Sequence,
    /// One full batch of a few tokens that repeat. The graph has no op that depends on a token's position.
    Batch,
}

/// The trials for some graphs.
pub fn trials<'a>(graphs: impl IntoIterator<Item = &'a Graph>) -> Result<Vec<Trial>> {
    let mut seen: Vec<&Graph> = Vec::new();
    let mut tried: Vec<Graph> = Vec::new();
    let mut trials = Vec::new();
    for graph in graphs {
        if seen.contains(&graph) {
            continue;
        }
        seen.push(graph);
        let mut members = Vec::new();
        let mut untried = Vec::new();
        for (value, op) in graph.nodes().filter(|(_, op)| !op.is_input()) {
            let alone = graph.segment(&[value])?.graph;
            let is_new = !tried.contains(&alone);
            // The cheap ops stay, since a backend fuses them with their neighbours.
            members.extend((is_new || !is_costly(graph, op)).then_some(value));
            untried.extend(is_new.then_some(alone));
        }
        if !untried.is_empty() {
            tried.extend(untried);
            trials.push(Trial::new(&graph.segment(&members)?.graph, Work::Sequence)?);
            members.retain(|&value| !is_positional(graph.op(value)));
            if members
                .iter()
                .any(|&value| is_matmul(graph.op(value)) && graph[value].rows == RowCount::Tokens)
            {
                trials.push(Trial::new(&graph.segment(&members)?.graph, Work::Batch)?);
            }
        }
    }
    Ok(trials)
}

impl Trial {
    fn new(graph: &Graph, work: Work) -> Result<Self> {
        let cut = |size: u32| if size > MAX_DIMENSION { CUT_DIMENSION } else { size };
        // Where the large dimension is not a vocabulary, other ops depend on it.
        let graph = rebuilt(graph, cut).or_else(|_| rebuilt(graph, |size| size))?;
        Ok(Self { graph, work })
    }

    /// Whether a backend has all of its ops.
    pub fn is_supported(&self, plugin: &Plugin, profile: &str) -> bool {
        plugin.supports(profile, &self.graph).is_ok()
    }
}

pub(crate) fn is_matmul(op: &Op) -> bool {
    matches!(op, Op::MatMul { .. } | Op::ExpertMatMul { .. })
}

fn is_positional(op: &Op) -> bool {
    !op.caches().is_empty() || matches!(op, Op::Rope { .. } | Op::Temperature { .. })
}

fn is_costly(graph: &Graph, op: &Op) -> bool {
    is_matmul(op)
        || graph.attending(op).is_some()
        || matches!(op, Op::Embed { .. } | Op::Index { .. } | Op::SelectiveScan { .. })
        || matches!(op, Op::DeltaRule { .. } | Op::ChannelDeltaRule { .. })
}

/// `original` with other dimensions, a mild softmax, short selections, and its stored values as outputs.
fn rebuilt(original: &Graph, resize: impl Fn(u32) -> u32) -> Result<Graph> {
    let mut graph = Graph::new();
    for mut weight in original.weights().iter().copied() {
        weight.columns = resize(weight.columns);
        weight.rows = resize(weight.rows);
        graph.weight(weight)?;
    }
    original.caches().iter().try_for_each(|&cache| graph.cache(cache).map(drop))?;
    let mild = |width: u32| 1.5 / (width as f32).sqrt();
    for mut op in original.ops().iter().cloned() {
        match &mut op {
            Op::Input { width, .. } => *width = resize(*width),
            // A sharp one would turn rounding into large errors.
            Op::Attention { keys, scale, .. }
            | Op::BiasedAttention { keys, scale, .. }
            | Op::SparseAttention { keys, scale, .. }
            | Op::CompressedAttention { keys, scale, .. } => *scale = mild(original[*keys].width),
            Op::StreamAttention { queries, scale, .. } => *scale = mild(original[*queries].columns),
            // So would an adapter's large scale before a softmax, and each new scale would need a verdict of its own.
            Op::Add { scale, .. } if *scale != 1.0 => *scale = 0.5,
            Op::Index { keys, count, .. } => {
                *count = MAX_SELECTED.div_ceil(original[*keys].stride.unwrap_or(1)).min(*count)
            }
            _ => {}
        }
        graph.push(op)?;
    }
    for (value, op) in original.nodes() {
        if !op.is_input() && (original.outputs().contains(&value) || is_stored(original, value)) {
            graph.output(value)?;
        }
    }
    Ok(graph)
}

/// Whether backends put a value in memory in any case, so that making it an output changes no kernel.
fn is_stored(graph: &Graph, value: ValueId) -> bool {
    let mut readers = graph.readers(value).map(|reader| graph.op(reader));
    // What a choice is made by must be the same on both sides.
    let chooses = |op: &Op| op.router_logits().is_some() || matches!(op, Op::Index { .. });
    match *graph.op(value) {
        _ if graph.readers(value).any(|reader| chooses(graph.op(reader))) => true,
        ref op if !op.caches().is_empty() || chooses(op) => true,
        Op::Add { .. } | Op::Blend { .. } | Op::StreamAttention { .. } | Op::BoundedGate { .. } => true,
        Op::Gate { gate, .. } => is_matmul(graph.op(gate)) && readers.any(is_matmul),
        ref op => {
            is_matmul(op)
                && !readers.any(|op| matches!(op, Op::Gate { .. } | Op::Add { .. } | Op::Mix { .. }))
        }
    }
}

#[cfg(test)]
mod tests {
    use plimsoll_backend_api::Encoding::{self, Q4_K, Q6_K};
    use plimsoll_backend_api::graph::{Shape, Weight};

    use super::*;

    fn chain(weights: &[(Encoding, u32)]) -> Graph {
        let mut graph = Graph::new();
        let mut x = graph.input(Shape::floats(RowCount::Tokens, 256)).unwrap();
        for &(encoding, rows) in weights {
            let weight = graph.weight(Weight::matrix(encoding, graph[x].width, rows)).unwrap();
            x = graph.push(Op::MatMul { x, weight, scale: 1.0, bias: None }).unwrap();
        }
        graph.output(x).unwrap();
        graph
    }

    #[test]
    fn a_later_layer_is_tried_only_for_its_new_matmuls() {
        let layers = [[Q4_K, Q4_K], [Q4_K, Q6_K], [Q6_K, Q4_K], [Q6_K, Q6_K]]
            .map(|[up, down]| chain(&[(up, 512), (down, 256)]));
        let mut trials = trials(&layers).unwrap();
        trials.retain(|trial| trial.work == Work::Sequence);
        let weights =
            |trial: &Trial| Vec::from_iter(trial.graph.weights().iter().map(|w| (w.encoding, w.rows)));
        let expected = [vec![(Q4_K, 512), (Q4_K, 256)], vec![(Q6_K, 256)], vec![(Q6_K, 512)]];
        assert_eq!(Vec::from_iter(trials.iter().map(weights)), expected);
    }

    #[test]
    fn a_vocabulary_is_cut_and_a_wide_hidden_layer_is_not() {
        let rows = |graph: Graph| trials([&graph]).unwrap()[0].graph.weights()[0].rows;
        assert_eq!(rows(chain(&[(Q6_K, 151_936)])), CUT_DIMENSION);
        assert_eq!(rows(chain(&[(Q4_K, 73_728), (Q4_K, 256)])), 73_728);
    }
}
