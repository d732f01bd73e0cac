//! Turns a graph into instructions, and their lifetimes into one block of scratch.

use std::collections::HashMap;
use std::f64::consts::TAU;

use plimsoll_backend_api::arena::{Arena, Lifetime};
use plimsoll_backend_api::graph::{Graph, Op, ValueId};
use plimsoll_backend_api::{Limits, Result};

use crate::fuse::Product;
use crate::kernels::{BLOCK, Block};
use crate::layout::Layout;
use crate::run::{AttentionShape, groups_bytes};

/// Something that instructions read or write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Item {
    /// A value as the graph defines it.
    Value(ValueId),
    /// A value quantized for integer kernels.
    Blocks(ValueId),
    /// Choices sorted by expert, among this many.
    Groups(ValueId, u32),
    /// The working memory of the op that makes this value.
    Workspace(ValueId),
}

/// An index into [`Plan::homes`].
pub(crate) type Slot = usize;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Home {
    Input(usize),
    Output(usize),
    Scratch(u64),
}

#[derive(Clone, Debug)]
pub(crate) enum Instruction {
    /// An op whose rows are independent. With `blocks`, each row is also quantized as soon as it is made.
    Rows {
        value: ValueId,
        operands: Vec<Slot>,
        result: Slot,
        blocks: Option<Slot>,
        table: Vec<f64>,
    },
    Quantize {
        value: ValueId,
        from: Slot,
        to: Slot,
    },
    Group {
        choices: ValueId,
        experts: u32,
        from: Slot,
        to: Slot,
    },
    /// Products that share an input, as one parallel loop.
    Multiply {
        input: Slot,
        routing: Option<Routing>,
        targets: Vec<Target>,
    },
    Attend {
        value: ValueId,
        operands: Vec<Slot>,
        result: Slot,
        workspace: Slot,
    },
    /// An op that goes through each sequence's tokens in order, with its state.
    Recur {
        value: ValueId,
        operands: Vec<Slot>,
        result: Slot,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Routing {
    pub(crate) choices: Slot,
    pub(crate) groups: Slot,
}

#[derive(Clone, Debug)]
pub(crate) struct Target {
    pub(crate) product: Product,
    pub(crate) residual: Option<Slot>,
    pub(crate) result: Slot,
    /// Whether the result is stored only as blocks.
    pub(crate) quantized: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) graph: Graph,
    pub(crate) layouts: Vec<Layout>,
    pub(crate) instructions: Vec<Instruction>,
    pub(crate) homes: Vec<Home>,
}

pub(crate) fn lower(graph: &Graph, limits: &Limits) -> Result<(Plan, u64)> {
    let layouts = graph.weights().iter().map(Layout::of).collect::<Result<Vec<_>>>()?;
    let mut work: Vec<(ValueId, Option<Product>)> = Vec::new();
    for value in graph.nodes().filter(|(_, op)| !op.is_input()).map(|(value, _)| value) {
        let product = Product::ending_in(graph, value);
        work.retain(|(earlier, _)| {
            product.as_ref().is_none_or(|product| !product.absorbed.contains(earlier))
        });
        work.push((value, product));
    }

    let (slots, items, instructions) = Default::default();
    let mut lowering = Lowering { graph, limits, layouts: &layouts, slots, items, instructions };
    for (value, product) in work {
        match product {
            Some(product) => lowering.multiply(value, product),
            None => lowering.plain(value),
        }
    }
    let (homes, scratch) = lowering.homes();
    Ok((Plan { graph: graph.clone(), instructions: lowering.instructions, layouts, homes }, scratch))
}

struct Lowering<'a> {
    graph: &'a Graph,
    limits: &'a Limits,
    layouts: &'a [Layout],
    slots: HashMap<Item, Slot>,
    /// For each slot, its item and the first and last instruction that use it.
    items: Vec<(Item, usize, usize)>,
    instructions: Vec<Instruction>,
}

impl Lowering<'_> {
    /// The slot of an item that instruction `index` uses.
    fn slot_at(&mut self, item: Item, index: usize) -> Slot {
        let slot = *self.slots.entry(item).or_insert(self.items.len());
        match self.items.get_mut(slot) {
            Some((_, _, last)) => *last = index.max(*last),
            None => self.items.push((item, index, index)),
        }
        slot
    }

    /// The slot of an item that the next instruction uses.
    fn slot(&mut self, item: Item) -> Slot {
        self.slot_at(item, self.instructions.len())
    }

    /// For each op that reads `value`, whether it multiplies it by an interleaved weight.
    fn wants_blocks(&self, value: ValueId) -> impl Iterator<Item = bool> {
        self.graph.readers(value).map(|reader| match *self.graph.op(reader) {
            Op::MatMul { weight, .. } | Op::ExpertMatMul { weight, .. } => {
                self.layouts[weight.index()].is_interleaved()
            }
            _ => false,
        })
    }

    fn plain(&mut self, value: ValueId) {
        let op = self.graph.op(value);
        let operands: Vec<Slot> = op.values().into_iter().map(|id| self.slot(Item::Value(id))).collect();
        let result = self.slot(Item::Value(value));
        let instruction = match *op {
            Op::Attention { .. } => {
                Instruction::Attend { value, operands, result, workspace: self.slot(Item::Workspace(value)) }
            }
            Op::ShortConv { .. } | Op::DeltaRule { .. } => Instruction::Recur { value, operands, result },
            _ => {
                let quantize = self.wants_blocks(value).any(|wants| wants);
                let blocks = quantize.then(|| self.slot(Item::Blocks(value)));
                Instruction::Rows { value, operands, result, blocks, table: rope_turns(op) }
            }
        };
        self.instructions.push(instruction);
    }

    fn multiply(&mut self, value: ValueId, product: Product) {
        let (x, layout) = (product.x, self.layouts[product.weight.index()]);
        let input = if layout.is_interleaved() { Item::Blocks(x) } else { Item::Value(x) };
        if layout.is_interleaved() && !self.slots.contains_key(&input) {
            let (from, to) = (self.slot(Item::Value(x)), self.slot(input));
            self.instructions.push(Instruction::Quantize { value: x, from, to });
        }
        let experts = layout.weight.experts;
        let routed = product.choices.map(|choices| (choices, Item::Groups(choices, experts)));
        if let Some((choices, groups)) = routed.filter(|(_, groups)| !self.slots.contains_key(groups)) {
            let (from, to) = (self.slot(Item::Value(choices)), self.slot(groups));
            self.instructions.push(Instruction::Group { choices, experts, from, to });
        }

        // A product that needs nothing newer joins an earlier loop over the same input.
        let wanted = (self.slots.get(&input).copied(), routed.map(|(_, groups)| self.slots[&groups]));
        let earlier = self.instructions.iter().position(|instruction| {
            matches!(instruction, Instruction::Multiply { input, routing, .. }
                if product.residual.is_none() && (Some(*input), routing.map(|routing| routing.groups)) == wanted)
        });
        let index = earlier.unwrap_or(self.instructions.len());
        let input = self.slot_at(input, index);
        let routing = routed.map(|(choices, groups)| Routing {
            choices: self.slot_at(Item::Value(choices), index),
            groups: self.slot_at(groups, index),
        });
        let quantized = product.gate.is_some()
            && (layout.weight.rows as usize).is_multiple_of(BLOCK)
            && !self.graph.outputs().contains(&value)
            && self.wants_blocks(value).all(|wants| wants);
        let result = self.slot_at(if quantized { Item::Blocks(value) } else { Item::Value(value) }, index);
        let residual = product.residual.map(|residual| self.slot_at(Item::Value(residual), index));
        let target = Target { product, residual, result, quantized };
        match self.instructions.get_mut(index) {
            Some(Instruction::Multiply { targets, .. }) => targets.push(target),
            _ => self.instructions.push(Instruction::Multiply { input, routing, targets: vec![target] }),
        }
    }

    fn bytes(&self, item: Item) -> u64 {
        let (Item::Value(value) | Item::Blocks(value) | Item::Groups(value, _) | Item::Workspace(value)) =
            item;
        let shape = self.graph[value];
        let elements = u64::from(self.limits.rows(shape.rows)) * u64::from(shape.width);
        match item {
            Item::Value(_) => shape.bytes(self.limits),
            Item::Blocks(_) => elements / BLOCK as u64 * size_of::<Block>() as u64,
            Item::Groups(_, experts) => groups_bytes(experts, elements),
            Item::Workspace(_) => AttentionShape::of(self.graph, value).workspace_bytes(self.limits),
        }
    }

    fn homes(&self) -> (Vec<Home>, u64) {
        let outside = |item: Item| {
            let input = self.graph.inputs().position(|id| Item::Value(id) == item).map(Home::Input);
            input.or(self.graph.outputs().iter().position(|&id| Item::Value(id) == item).map(Home::Output))
        };
        let lifetime = |&(item, first, last): &(Item, usize, usize)| Lifetime {
            bytes: if outside(item).is_some() { 0 } else { self.bytes(item) },
            used: first..=last,
        };
        let arena = Arena::pack(&self.items.iter().map(lifetime).collect::<Vec<_>>());
        let places = self.items.iter().zip(arena.offsets);
        (
            places.map(|(&(item, ..), offset)| outside(item).unwrap_or(Home::Scratch(offset))).collect(),
            arena.bytes,
        )
    }
}

/// For a rope, the turns that each pair makes from one position to the next.
fn rope_turns(op: &Op) -> Vec<f64> {
    let Op::Rope { frequencies, .. } = op else { return Vec::new() };
    frequencies.iter().map(|&frequency| f64::from(frequency) / TAU).collect()
}
