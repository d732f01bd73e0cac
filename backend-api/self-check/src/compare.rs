//! How far a device's values may be from the reference's.

use plimsoll_backend_api::Step;
use plimsoll_backend_api::graph::{Element, Graph, Op, ValueId};

use crate::Fault;
use crate::trial::is_matmul;

/// The errors that rounding explains with room to spare, as shares of a row's largest value: of operands in F16, of a
/// matmul's input in 8 bits, and of a quantized cache, where a tie can move a value by a whole step.
const F16_ERROR: f32 = 0.02;
const MATMUL_ERROR: f32 = 0.06;
const CACHE_ERROR: f32 = 0.15;

/// The tokens of a trial for which a near tie may change a router's choice. More than these come alone.
const MAX_TIES: usize = 2;

impl Fault {
    pub(crate) fn wrong(op: &'static str, how: impl Into<String>, step: &Step<'_>) -> Self {
        Self::Wrong { op, how: how.into(), tokens: step.tokens.len(), position: step.spans[0].position }
    }
}

/// One row of one output.
struct Row {
    output: usize,
    /// Its largest error, and its largest value.
    error: f32,
    peak: f32,
    tokens: usize,
    position: u32,
}

/// Judges at the end, since a narrow row can be near zero by chance, and is then measured against the others.
pub(crate) struct Comparison<'a> {
    graph: &'a Graph,
    rows: Vec<Row>,
}

impl<'a> Comparison<'a> {
    pub(crate) fn new(graph: &'a Graph) -> Self {
        Self { graph, rows: Vec::new() }
    }

    /// Fails on what the reference cannot go on with: a value that is not finite, or an expert that does not exist.
    pub(crate) fn screen(&self, step: &Step<'_>, found: &[Vec<f32>]) -> Result<(), Fault> {
        for (&id, values) in self.graph.outputs().iter().zip(found) {
            let op = self.graph.op(id);
            // Any index is safe to go on with.
            if self.graph[id].element != Element::Index && !values.iter().all(|value| value.is_finite()) {
                return Err(Fault::wrong(op.name(), "gives no finite result", step));
            }
            let experts = match (op.router_logits(), op) {
                (Some(logits), _) => self.graph[logits].width,
                (_, &Op::Heads { count }) => count,
                _ => continue,
            };
            if values.iter().step_by(2).any(|expert| expert.to_bits() >= experts) {
                return Err(Fault::wrong(op.name(), "chooses an expert that does not exist", step));
            }
        }
        Ok(())
    }

    /// The `expected` rows repeat, if they are fewer.
    pub(crate) fn add(&mut self, step: &Step<'_>, found: &[Vec<f32>], expected: &[Vec<f32>]) {
        for (output, &id) in self.graph.outputs().iter().enumerate() {
            let width = self.graph[id].row_bytes() as usize / 4;
            for (found, expected) in found[output].chunks(width).zip(expected[output].chunks(width).cycle()) {
                let pairs = found.iter().zip(expected);
                let differ = |(a, b): (&f32, &f32)| a.to_bits() != b.to_bits();
                let chose_others = match self.graph[id].element {
                    Element::Choice => pairs.clone().step_by(2).any(differ),
                    Element::Index => pairs.clone().any(differ),
                    _ => false,
                };
                let error = if chose_others { f32::INFINITY } else { largest(pairs.map(|(a, b)| a - b)) };
                let peak = largest(expected.iter().copied());
                self.rows.push(Row {
                    output,
                    error,
                    peak,
                    tokens: step.tokens.len(),
                    position: step.spans[0].position,
                });
            }
        }
    }

    /// The largest error as a share of what is allowed, or the first that is past it.
    pub(crate) fn verdict(&self) -> Result<f32, Fault> {
        let mut worst = 0f32;
        for (output, &id) in self.graph.outputs().iter().enumerate() {
            let rows = Vec::from_iter(self.rows.iter().filter(|row| row.output == output));
            let usual = rows.iter().map(|row| row.peak).sum::<f32>() / rows.len() as f32;
            let allowed = self.allowed(id);
            let mut ties = 0;
            for &Row { error, peak, tokens, position, .. } in rows {
                let share = error / peak.max(usual).max(f32::MIN_POSITIVE);
                let how = if self.graph[id].element == Element::Index {
                    // The reference has allowed for near ties.
                    (error == f32::INFINITY).then(|| "chooses other entries".into())
                } else if error == f32::INFINITY {
                    ties += 1;
                    (ties > MAX_TIES).then(|| "chooses other experts".into())
                } else {
                    worst = worst.max(share / allowed);
                    (share > allowed).then(|| format!("is off by {:.0}%", 100.0 * share))
                };
                if let Some(how) = how {
                    return Err(Fault::Wrong { op: self.graph.op(id).name(), how, tokens, position });
                }
            }
        }
        Ok(worst)
    }

    /// What the coarsest op allows, among those that led to `value` since the last outputs.
    fn allowed(&self, value: ValueId) -> f32 {
        let op = self.graph.op(value);
        let own = if op.caches().iter().any(|&cache| self.graph[cache].encoding.block_values() > 1) {
            CACHE_ERROR
        } else if is_matmul(op) {
            MATMUL_ERROR
        } else {
            F16_ERROR
        };
        let unchecked = op.values().into_iter().filter(|operand| !self.graph.outputs().contains(operand));
        unchecked.map(|operand| self.allowed(operand)).fold(own, f32::max)
    }
}

fn largest(values: impl Iterator<Item = f32>) -> f32 {
    values.fold(0.0, |largest, value| largest.max(value.abs()))
}
