//! Finds the ops that a product, a norm or attention can do in its own launch.

use plimsoll_backend_api::graph::{Activation, Graph, Op, ValueId, WeightId};
use plimsoll_gpu_kernels::records::DEPTH;

/// An RMS norm that its reader applies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Norm {
    pub(crate) gains: Option<WeightId>,
    pub(crate) epsilon: f32,
}

/// A stored value, and what is done to it on the way in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Input {
    pub(crate) x: ValueId,
    pub(crate) norm: Option<Norm>,
    /// The rope that follows the norm.
    pub(crate) rope: Option<ValueId>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Factor {
    pub(crate) weight: WeightId,
    pub(crate) bias: Option<WeightId>,
}

/// What a result is added to, and its factor in that sum.
pub(crate) type Residual = Option<(ValueId, f32)>;

/// A matrix product, then a gate or the sum over experts, and then a residual.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Product {
    pub(crate) input: Input,
    pub(crate) choices: Option<ValueId>,
    pub(crate) factor: Factor,
    pub(crate) scale: f32,
    pub(crate) gate: Option<(Factor, Activation)>,
    pub(crate) mixed: bool,
    pub(crate) residual: Residual,
    pub(crate) result: ValueId,
}

#[derive(Clone, Debug)]
pub(crate) enum Instruction {
    /// An op by itself.
    Single(ValueId),
    Norm {
        x: ValueId,
        group: u32,
        norm: Norm,
        residual: Residual,
        result: ValueId,
    },
    /// Products of one input.
    Multiply(Vec<Product>),
    /// Attention with its queries, keys and values. Those that are turned are turned alike.
    Attend {
        inputs: [Option<Input>; 3],
        result: ValueId,
    },
}

impl Instruction {
    pub(crate) fn reads(&self, graph: &Graph) -> Vec<ValueId> {
        let added = |residual: &Residual| residual.map(|(value, _)| value);
        match self {
            Self::Single(value) => graph.op(*value).values(),
            Self::Norm { x, residual, .. } => [Some(*x), added(residual)].into_iter().flatten().collect(),
            Self::Multiply(products) => products
                .iter()
                .flat_map(|p| [Some(p.input.x), p.choices, added(&p.residual)])
                .flatten()
                .collect(),
            Self::Attend { inputs, result } => {
                let beside = |value: ValueId| match *graph.op(value) {
                    Op::Rope { positions: other, .. } | Op::Attention { ahead: other, .. } => other,
                    _ => None,
                };
                let heads =
                    inputs.iter().flatten().flat_map(|input| [Some(input.x), input.rope.and_then(beside)]);
                heads.chain([beside(*result)]).flatten().collect()
            }
        }
    }

    pub(crate) fn writes(&self) -> Vec<ValueId> {
        match self {
            Self::Single(result) | Self::Norm { result, .. } | Self::Attend { result, .. } => vec![*result],
            Self::Multiply(products) => products.iter().map(|product| product.result).collect(),
        }
    }
}

/// The graph's work in order, without the values that are never stored.
pub(crate) fn fuse(graph: &Graph) -> Vec<Instruction> {
    let mut readers = vec![Vec::new(); graph.ops().len()];
    for (value, op) in graph.nodes() {
        op.values().into_iter().for_each(|operand| readers[operand.index()].push(Some(value)));
    }
    graph.outputs().iter().for_each(|output| readers[output.index()].push(None));
    let fuser = Fuser { graph, readers };

    // From the end, a value is made only if something still reads it. Caches are written in any case.
    let mut wanted = vec![false; graph.ops().len()];
    graph.outputs().iter().for_each(|output| wanted[output.index()] = true);
    let mut backwards = Vec::new();
    for (value, op) in graph.nodes().collect::<Vec<_>>().into_iter().rev() {
        if !op.is_input() && (wanted[value.index()] || !op.caches().is_empty()) {
            let instruction = fuser.instruction(value);
            instruction.reads(graph).into_iter().for_each(|read| wanted[read.index()] = true);
            backwards.push(instruction);
        }
    }

    let mut instructions: Vec<Instruction> = Vec::new();
    for instruction in backwards.into_iter().rev() {
        let Instruction::Multiply(products) = &instruction else {
            instructions.push(instruction);
            continue;
        };
        let earlier = instructions.iter_mut().find_map(|earlier| match earlier {
            Instruction::Multiply(others) if fuser.can_join(&products[0], &others[0]) => Some(others),
            _ => None,
        });
        match earlier {
            Some(others) => others.push(products[0]),
            None => instructions.push(instruction),
        }
    }
    instructions
}

struct Fuser<'a> {
    graph: &'a Graph,
    /// For each value, the ops that read it, and `None` if it is an output.
    readers: Vec<Vec<Option<ValueId>>>,
}

impl Fuser<'_> {
    /// The op that makes a value, if only one operand wants it.
    fn private(&self, value: ValueId) -> Option<&Op> {
        (self.readers[value.index()].len() == 1).then(|| self.graph.op(value))
    }

    fn instruction(&self, result: ValueId) -> Instruction {
        let norm = |op: &Op, residual: Residual| match *op {
            Op::RmsNorm { x, group, gains, epsilon } => {
                Some(Instruction::Norm { x, group, norm: Norm { gains, epsilon }, residual, result })
            }
            _ => None,
        };
        let fused = match *self.graph.op(result) {
            Op::Attention { q, k, v, keys, value_size, .. } => {
                let (mut rope, key_size) = (None, self.graph[keys].width);
                let inputs = [(Some(q), key_size), (Some(k), key_size), (v, value_size)];
                let inputs = inputs.map(|(x, size)| x.map(|x| self.heads(x, size, &mut rope)));
                Some(Instruction::Attend { inputs, result })
            }
            Op::Add { a, b, scale } => self.private(b).and_then(|op| norm(op, Some((a, scale)))),
            ref op => norm(op, None),
        };
        let product = || self.product(result).map(|product| Instruction::Multiply(vec![product]));
        fused.or_else(product).unwrap_or(Instruction::Single(result))
    }

    /// Heads of `size` values, from before their rope and their norm. `shared` is the rope of the other heads.
    fn heads(&self, mut x: ValueId, size: u32, shared: &mut Option<ValueId>) -> Input {
        let mut rope = None;
        if let Some(op @ &Op::Rope { x: before, head_size, .. }) = self.private(x)
            && head_size == size
            && shared.is_none_or(|other| turn_alike(op, self.graph.op(other)))
        {
            (rope, *shared, x) = (Some(x), Some(x), before);
        }
        match self.private(x) {
            Some(&Op::RmsNorm { x, group, gains, epsilon }) if group == size => {
                Input { x, norm: Some(Norm { gains, epsilon }), rope }
            }
            _ => Input { x, norm: None, rope },
        }
    }

    /// A norm of whole rows is left to the products, if they alone read it.
    fn multiplied(&self, value: ValueId) -> Input {
        let width = self.graph[value].width;
        let multiplies = |reader: &Option<ValueId>| match reader.map(|reader| self.graph.op(reader)) {
            Some(&(Op::MatMul { weight, .. } | Op::ExpertMatMul { weight, .. })) => {
                self.graph[weight].columns == width
            }
            _ => false,
        };
        match *self.graph.op(value) {
            Op::RmsNorm { x, group, gains, epsilon }
                if group == width && self.readers[value.index()].iter().all(multiplies) =>
            {
                Input { x, norm: Some(Norm { gains, epsilon }), rope: None }
            }
            _ => Input { x: value, norm: None, rope: None },
        }
    }

    /// The longest product that ends in `result`.
    fn product(&self, result: ValueId) -> Option<Product> {
        let start = |x: ValueId, choices: Option<ValueId>, factor: Factor, scale: f32| {
            let (input, gate, residual) = (self.multiplied(x), None, None);
            Some(Product { input, choices, factor, scale, gate, mixed: false, residual, result })
        };
        let absorbed = |value: ValueId| self.private(value).and_then(|_| self.product(value));
        let bare =
            |value: ValueId| absorbed(value).filter(|p| p.gate.is_none() && !p.mixed && p.residual.is_none());
        match *self.graph.op(result) {
            Op::MatMul { x, weight, scale, bias } => start(x, None, Factor { weight, bias }, scale),
            Op::ExpertMatMul { x, choices, weight, bias } => {
                start(x, Some(choices), Factor { weight, bias }, 1.0)
            }
            Op::Gate { gate, up: Some(up), activation } => {
                let (gate, up) = (bare(gate)?, bare(up)?);
                let form = |p: &Product| (p.input, p.choices, self.graph[p.factor.weight]);
                let fits = form(&gate) == form(&up) && gate.scale == 1.0;
                fits.then_some(Product { gate: Some((gate.factor, activation)), result, ..up })
            }
            Op::Mix { x, choices } => {
                // The experts' inputs are read as one, so each must be its own and have no padding.
                let joined = |p: &Product| {
                    let columns = self.graph[p.factor.weight].columns;
                    columns.is_multiple_of(DEPTH)
                        && self.graph[p.input.x].width / columns == self.graph[choices].width
                };
                bare(x).filter(|p| p.choices == Some(choices) && joined(p)).map(|p| Product {
                    mixed: true,
                    result,
                    ..p
                })
            }
            Op::Add { a, b, scale } => {
                let product = absorbed(b).filter(|p| p.residual.is_none())?;
                Some(Product { residual: Some((a, scale)), result, ..product })
            }
            _ => None,
        }
    }

    /// Whether a product can run with an earlier one: it needs nothing newer, and reads the input in the same way.
    fn can_join(&self, product: &Product, earlier: &Product) -> bool {
        let form = |p: &Product| {
            let weight = self.graph[p.factor.weight];
            (p.input, p.choices, weight.columns, weight.experts, weight.encoding == crate::Encoding::F32)
        };
        product.residual.is_none() && !product.mixed && !earlier.mixed && form(product) == form(earlier)
    }
}

fn turn_alike(a: &Op, b: &Op) -> bool {
    let mut a = a.clone();
    if let (Op::Rope { x, .. }, Op::Rope { x: other, .. }) = (&mut a, b) {
        *x = *other;
    }
    a == *b
}
