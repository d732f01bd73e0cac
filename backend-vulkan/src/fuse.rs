//! Finds the ops that need no kernel of their own: those that end a product, and those that their reader works out.

use plimsoll_backend_api::graph::{Activation, Graph, Op, ValueId, WeightId};

use crate::repack::UNIT;

/// The most choices that a product mixes. Each takes a register.
const MOST_MIXED: u32 = 16;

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
    pub(crate) mixed: Option<Mixed>,
}

/// A later value that only mixes a product's experts, and may add a residual. For a few tokens, the product's kernel
/// stores that in place of its own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mixed {
    pub(crate) value: ValueId,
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
    /// A norm that only products read, or only attention. Their kernels may fold it in, and it is stored once one cannot.
    Folded,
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
        let bare = |x, choices, term| Product { x, choices, term, gate: None, residual: None, mixed: None };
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
    fold_norms(graph, &uses, &mut makings);
    find_mixes(graph, &uses, &mut makings);
    makings
}

/// What attention reads as `value`, before any rope that it works out itself.
pub(crate) fn unrotated(graph: &Graph, makings: &[Making], value: ValueId) -> ValueId {
    match (graph.op(value), &makings[value.index()]) {
        (&Op::Rope { x, .. }, Making::Inlined) => x,
        _ => value,
    }
}

fn fold_norms(graph: &Graph, uses: &[usize], makings: &mut [Making]) {
    for (value, op) in graph.nodes() {
        let Op::RmsNorm { x: source, group, .. } = *op else { continue };
        let folds = |op: &&Op| match **op {
            Op::MatMul { x, weight, .. } | Op::ExpertMatMul { x, weight, .. } => {
                x == value && graph[weight].columns == group
            }
            Op::Attention { q, k, keys, .. } => {
                let read = [q, k].map(|operand| unrotated(graph, makings, operand));
                read.contains(&value) && graph[keys].width == group && uses[value.index()] == 1
            }
            _ => false,
        };
        let readers = graph.ops().iter().filter(folds).count();
        if readers > 0
            && readers == uses[value.index()]
            && !matches!(makings[source.index()], Making::Inlined)
        {
            makings[value.index()] = Making::Folded;
        }
    }
}

fn find_mixes(graph: &Graph, uses: &[usize], makings: &mut [Making]) {
    let inlined = |makings: &[Making], value: ValueId| matches!(makings[value.index()], Making::Inlined);
    for (value, op) in graph.nodes() {
        let (mix, residual) = match *op {
            _ if inlined(makings, value) => continue,
            Op::Add { a, b, scale } if inlined(makings, b) && !inlined(makings, a) => (b, Some((a, scale))),
            _ => (value, None),
        };
        let Op::Mix { x, choices } = *graph.op(mix) else { continue };
        let Making::Product(product) = &mut makings[x.index()] else { continue };
        let columns = graph[product.term.weight].columns;
        if (uses[x.index()], product.choices) == (1, Some(choices))
            && product.gate.is_none()
            && product.residual.is_none()
            && residual.is_none_or(|(residual, _)| residual < x)
            // The kernel takes a token's vectors as one long one.
            && graph[product.x].width / columns == graph[choices].width
            && columns.is_multiple_of(UNIT as u32)
            && graph[choices].width <= MOST_MIXED
        {
            product.mixed = Some(Mixed { value, residual });
        }
    }
}
