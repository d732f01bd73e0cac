//! Finds the ops that can be done to a tile of a matrix product while it is still in the cache.

use plimsoll_backend_api::graph::{Activation, Graph, Op, ValueId, WeightId};

/// A matrix product and what follows it: `residual + scale · mix(activation(gate · x) · (weight · x)) + bias`,
/// with the parts that are absent left out.
#[derive(Clone, Debug)]
pub(crate) struct Product {
    pub(crate) x: ValueId,
    /// The experts to multiply by, if the weight has any.
    pub(crate) choices: Option<ValueId>,
    pub(crate) weight: WeightId,
    pub(crate) gate: Option<(WeightId, Activation)>,
    /// Whether each token's experts are summed.
    pub(crate) mixed: bool,
    pub(crate) scale: f32,
    pub(crate) bias: Option<WeightId>,
    pub(crate) residual: Option<ValueId>,
    /// The values that are never stored because of this.
    pub(crate) absorbed: Vec<ValueId>,
}

impl Product {
    /// The longest product that ends in `value`.
    pub(crate) fn ending_in(graph: &Graph, value: ValueId) -> Option<Self> {
        // An operand is absorbed only if nothing else wants it.
        let absorb = |operand: ValueId| {
            let uses = graph.ops().iter().flat_map(Op::values).chain(graph.outputs().iter().copied());
            let private = uses.filter(|&used| used == operand).count() == 1;
            let mut product = private.then(|| Self::ending_in(graph, operand))??;
            product.absorbed.push(operand);
            (product.gate.is_none() && product.residual.is_none() && product.bias.is_none())
                .then_some(product)
        };
        let bare =
            |operand: ValueId| absorb(operand).filter(|product| !product.mixed && product.scale == 1.0);
        match *graph.op(value) {
            Op::MatMul { x, weight, scale, bias } => Some(Self { scale, bias, ..Self::new(x, None, weight) }),
            Op::ExpertMatMul { x, choices, weight, bias } => {
                Some(Self { bias, ..Self::new(x, Some(choices), weight) })
            }
            Op::Gate { gate, up: Some(up), activation } if graph[gate] == graph[up] => {
                let (gate, up) = (bare(gate)?, bare(up)?);
                // Both must read the input in the same form: as floats, or quantized.
                let form = |product: &Self| {
                    let weight = graph[product.weight];
                    (
                        product.x,
                        product.choices,
                        weight.columns,
                        weight.experts,
                        weight.encoding.block_values() > 1,
                    )
                };
                let absorbed = [gate.absorbed.as_slice(), &up.absorbed].concat();
                (form(&gate) == form(&up)).then_some(Self {
                    gate: Some((gate.weight, activation)),
                    absorbed,
                    ..up
                })
            }
            Op::Mix { x, choices } => {
                bare(x).filter(|product| product.choices == Some(choices)).map(|x| Self { mixed: true, ..x })
            }
            Op::Add { a, b, scale } => {
                absorb(b).map(|product| Self { residual: Some(a), scale: product.scale * scale, ..product })
            }
            _ => None,
        }
    }

    fn new(x: ValueId, choices: Option<ValueId>, weight: WeightId) -> Self {
        let (gate, bias, residual) = (None, None, None);
        Self { x, choices, weight, gate, mixed: false, scale: 1.0, bias, residual, absorbed: Vec::new() }
    }
}
