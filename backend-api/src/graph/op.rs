//! The ops. The numbers are the ABI: codes and tags are never reused, and a new attribute is optional.

use super::wire::{Operand, ops};
use super::{CacheId, Element, RowCount, ValueId, WeightId};

ops! {
    /// A value that the caller provides.
    1 Input {
        /// How many rows it has.
        1 rows: RowCount,
        /// The elements in a row.
        2 width: u32,
        /// What the elements are.
        3 element: Element,
    }
    /// Each token's row of a table.
    2 Embed {
        /// One row for each token id.
        1 table: WeightId,
        /// Multiplies the result.
        2 scale: f32,
    }
    /// Divides each group of values by its root mean square, and multiplies by the gains.
    3 RmsNorm {
        /// Whole groups.
        1 x: ValueId,
        /// One row, as wide as a group.
        2 gains: WeightId,
        /// Added to the mean square.
        3 epsilon: f32,
    }
    /// `scale · (weight · x) + bias`.
    4 MatMul {
        /// As wide as the weight's rows.
        1 x: ValueId,
        /// One row for each value of the result.
        2 weight: WeightId,
        /// Multiplies the product.
        3 scale: f32,
        /// One row, as wide as the result.
        4 bias: Option<WeightId>,
    }
    /// Turns pair `i` of each head by `position · position_scale · base^(-2i / rotated) / factors[i]`.
    5 Rope {
        /// Whole heads.
        1 x: ValueId,
        /// The values in a head.
        2 head_size: u32,
        /// How many values at the start of each head are turned.
        3 rotated: u32,
        /// The base of the frequencies.
        4 base: f32,
        /// Multiplies the position.
        5 position_scale: f32,
        /// Whether pair `i` is values `i` and `i + rotated / 2`, and not `2i` and `2i + 1`.
        6 halves: bool,
        /// One divisor for each pair.
        7 factors: Option<WeightId>,
    }
    /// Stores the step's keys and values, then lets each token attend to itself and its sequence's past.
    ///
    /// Consecutive query heads share a KV head. A latent cache has neither `v` nor `values`: the start of each
    /// key serves as its value.
    6 Attention {
        /// The queries.
        1 q: ValueId,
        /// The new keys.
        2 k: ValueId,
        /// The new values.
        3 v: Option<ValueId>,
        /// The keys so far.
        4 keys: CacheId,
        /// The values so far, in the same pool.
        5 values: Option<CacheId>,
        /// The width of each head of the result.
        6 value_size: u32,
        /// Multiplies the scores before the softmax.
        7 scale: f32,
        /// How many positions a token sees, its own included; all of them if absent.
        8 window: Option<u32>,
    }
    /// `silu(gate) · up`.
    7 SwiGlu {
        /// Goes through the activation.
        1 gate: ValueId,
        /// Multiplies it.
        2 up: ValueId,
    }
    /// `a + scale · b`.
    8 Add {
        /// Taken as it is.
        1 a: ValueId,
        /// Scaled.
        2 b: ValueId,
        /// Multiplies `b`.
        3 scale: f32,
    }
    /// Chooses each token's experts by softmax: the likeliest first, and the lower number in a tie.
    9 Route {
        /// One for each expert.
        1 logits: ValueId,
        /// How many are chosen.
        2 count: u32,
        /// Whether the chosen weights are rescaled to sum to 1.
        3 normalize: bool,
    }
    /// Multiplies by each chosen expert's matrix. The results lie side by side, in the order of the choices.
    10 ExpertMatMul {
        /// One vector for all of a token's choices, or one for each.
        1 x: ValueId,
        /// What [`Op::Route`] made.
        2 choices: ValueId,
        /// The experts.
        3 weight: WeightId,
    }
    /// Sums the experts' results by their weights.
    11 Mix {
        /// One vector for each choice.
        1 x: ValueId,
        /// What [`Op::Route`] made.
        2 choices: ValueId,
    }
    /// Keeps the rows whose outputs are wanted.
    12 Pick {
        /// One row for each token.
        1 x: ValueId,
    }
    /// Adds up the partial results of a sharded weight. Parts from other devices arrive as inputs.
    13 Sum {
        /// Values of one shape, added in this order so that every device gets the same bits.
        1 parts: Vec<ValueId>,
    }
    /// A causal convolution of each channel over a sequence's last few tokens.
    14 ShortConv {
        /// One value for each channel.
        1 x: ValueId,
        /// One row of taps for each channel, oldest first.
        2 taps: WeightId,
        /// Each sequence's previous inputs: one row fewer than there are taps.
        3 state: CacheId,
    }
}

impl Op {
    /// Whether this is [`Op::Input`].
    pub fn is_input(&self) -> bool {
        matches!(self, Self::Input { .. })
    }

    /// The values that it reads.
    pub fn values(&self) -> Vec<ValueId> {
        self.collect(|operand| if let Operand::Value(id) = operand { Some(*id) } else { None })
    }

    /// The weights that it reads.
    pub fn weights(&self) -> Vec<WeightId> {
        self.collect(|operand| if let Operand::Weight(id) = operand { Some(*id) } else { None })
    }

    /// The caches that it reads and writes.
    pub fn caches(&self) -> Vec<CacheId> {
        self.collect(|operand| if let Operand::Cache(id) = operand { Some(*id) } else { None })
    }

    fn collect<T>(&self, select: fn(Operand<'_>) -> Option<T>) -> Vec<T> {
        let mut found = Vec::new();
        self.clone().visit(&mut |operand| found.extend(select(operand)));
        found
    }
}
