//! Finds the ops that need no kernel of their own: those that end a product, and those that their reader works out.

use plimsoll_backend_api::graph::{Activation, Graph, Op, ValueId, WeightId};

/// The most operands that an expression may have once others are worked into it.
const MOST_EXPRESSION_OPERANDS: usize = 6;

/// `scale · (weight · x) + bias`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Term {
    pub(crate) weight: WeightId,
    pub(crate) scale: f32,
    pub(crate) bias: Option<WeightId>,
}

/// `residual + scale · activation(gate) · term`, with the parts that are absent left out.
#[derive(Clone, Debug)]
pub(crate) struct Product {
    pub(crate) x: ValueId,
    pub(crate) choices: Option<ValueId>,
    pub(crate) term: Term,
    pub(crate) gate: Option<(Term, Activation)>,
    pub(crate) residual: Option<(ValueId, f32)>,
}

/// How a value comes to be.
#[derive(Clone, Debug)]
pub(crate) enum Making {
    /// It is an input, or part of a later product.
    Elsewhere,
    /// Its only reader works out each element as it needs it.
    Inlined,
    Product(Product),
    /// Its op's own kernel stores it.
    Alone,
}

/// Whether each element is a short expression of other values' elements.
pub(crate) fn is_expression(op: &Op) -> bool {
    use Op::*;
    matches!(op, Gate { .. } | Add { .. } | Sum { .. } | Scale { .. } | SoftCap { .. } | Temperature { .. })
        || matches!(op, Rope { .. } | Mix { .. } | Pick { .. } | Slice { .. } | Join { .. })
}

/// One for each value. `can_pair` says whether one kernel can read two weights like this one.
pub(crate) fn fuse(graph: &Graph, can_pair: impl Fn(WeightId) -> bool) -> Vec<Making> {
    let mut uses = vec![0; graph.ops().len()];
    for value in graph.ops().iter().flat_map(Op::values).chain(graph.outputs().iter().copied()) {
        uses[value.index()] += 1;
    }
    let mut makings: Vec<Making> = Vec::new();
    // For each value, the operands that working it out takes.
    let mut operands: Vec<usize> = Vec::new();
    for op in graph.ops() {
        let private = |value: ValueId| match &makings[value.index()] {
            Making::Product(product) if uses[value.index()] == 1 && product.residual.is_none() => {
                Some(product.clone())
            }
            _ => None,
        };
        let bare = |x, choices, term| Product { x, choices, term, gate: None, residual: None };
        let product = match *op {
            Op::MatMul { x, weight, scale, bias } => {
                Some((bare(x, None, Term { weight, scale, bias }), vec![]))
            }
            Op::ExpertMatMul { x, choices, weight, bias } => {
                Some((bare(x, Some(choices), Term { weight, scale: 1.0, bias }), vec![]))
            }
            Op::Gate { gate, up: Some(up), activation } => {
                let form = |product: &Product| (product.x, product.choices, graph[product.term.weight]);
                let pair = private(gate).zip(private(up)).filter(|(gate, up)| {
                    gate.gate.is_none()
                        && up.gate.is_none()
                        && form(gate) == form(up)
                        && can_pair(up.term.weight)
                });
                pair.map(|(first, second)| {
                    (Product { gate: Some((first.term, activation)), ..second }, vec![gate, up])
                })
            }
            Op::Add { a, b, scale } => {
                private(b).map(|product| (Product { residual: Some((a, scale)), ..product }, vec![b]))
            }
            _ => None,
        };

        let own = op.weights().len() + usize::from(matches!(op, Op::Rope { .. }));
        let mut count = own + op.values().len();
        let gathers = is_expression(op)
            || matches!(
                op,
                Op::RmsNorm { .. }
                    | Op::LayerNorm { .. }
                    | Op::Attention { .. }
                    | Op::ShortConv { .. }
                    | Op::Route { .. }
            );
        for value in op.values().into_iter().filter(|_| gathers && product.is_none()) {
            let index = value.index();
            // Attention has a kernel for each of its operands.
            let so_far = if matches!(op, Op::Attention { .. }) { 1 } else { count };
            let simple = matches!(makings[index], Making::Alone) && is_expression(graph.op(value));
            let stored = matches!(*op, Op::Attention { ahead, .. } if ahead == Some(value));
            if simple
                && !stored
                && uses[index] == 1
                && so_far + operands[index] - 1 <= MOST_EXPRESSION_OPERANDS
            {
                makings[index] = Making::Inlined;
                count += operands[index] - 1;
            }
        }
        operands.push(count);
        let making = match product {
            Some((product, absorbed)) => {
                absorbed.iter().for_each(|value| makings[value.index()] = Making::Elsewhere);
                Making::Product(product)
            }
            None if op.is_input() => Making::Elsewhere,
            None => Making::Alone,
        };
        makings.push(making);
    }
    makings
}
