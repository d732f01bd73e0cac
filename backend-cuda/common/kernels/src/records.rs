//! The constants, records and kernel arguments that both sides know. The device's declarations are made from
//! these, so the two cannot differ.

/// A value with the layout that C gives it.
pub trait Record {
    /// Its alignment.
    const ALIGN: usize;

    /// Appends its bytes, after any padding that aligns them.
    fn put(&self, bytes: &mut Vec<u8>);
}

fn align(bytes: &mut Vec<u8>, to: usize) {
    bytes.resize(bytes.len().next_multiple_of(to), 0);
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Record for $type {
            const ALIGN: usize = size_of::<Self>();

            fn put(&self, bytes: &mut Vec<u8>) {
                align(bytes, Self::ALIGN);
                bytes.extend_from_slice(&self.to_le_bytes());
            }
        }
    )*};
}
numbers!(u32, u64, f32);

/// A fixed number of values.
#[derive(Clone, Copy, Debug)]
pub struct Array<T, const N: usize>(pub [T; N]);

impl<T: Copy + Default, const N: usize> Default for Array<T, N> {
    fn default() -> Self {
        Self([T::default(); N])
    }
}

impl<T: Record, const N: usize> Record for Array<T, N> {
    const ALIGN: usize = T::ALIGN;

    fn put(&self, bytes: &mut Vec<u8>) {
        self.0.iter().for_each(|value| value.put(bytes));
    }
}

macro_rules! pointers {
    ($($name:ident)*) => {$(
        /// An address on the device; 0 for none.
        pub type $name = u64;
    )*};
}
pointers!(Bytes Halves Words Floats Choices Tokens Spans Batches);

macro_rules! constants {
    ($($(#[$doc:meta])* $name:ident = $value:expr;)*) => {
        $($(#[$doc])* pub const $name: u32 = $value;)*

        pub(crate) fn declare_constants() -> String {
            [$(format!("constexpr u32 {} = {};\n", stringify!($name), $name)),*].concat()
        }
    };
}

constants! {
    /// The threads in every block.
    THREADS = 256;
    /// The positions in a page of a cache.
    PAGE = 32;
    /// The rows of a matrix that are interleaved.
    TILE_ROWS = 16;
    /// The tokens that a matrix-vector kernel takes when there are several.
    FEW_TOKENS = 4;
    /// The bytes of shared memory for 32 quantized values of an input.
    STAGED_LEVELS = 48;
    /// The same for 32 floats.
    STAGED_FLOATS = 128;
    /// The rows that a block of a prompt's product takes.
    BLOCK_ROWS = 128;
    /// The tokens that it takes.
    BATCH_TOKENS = 128;
    /// The columns that it takes at a time.
    DEPTH = 64;
    /// The products of one input in a launch.
    MOST_TARGETS = 4;
    /// The tiles of 16 by 16 in the result of a block of attention.
    RESULT_TILES = 32;
    /// The pairs that a rope turns.
    MOST_PAIRS = 256;
    /// The groups of experts.
    MOST_GROUPS = 64;
    /// The largest head of the delta rule.
    MOST_DELTA = 256;
    /// The threads that share a column of its matrix.
    DELTA_LANES = 8;
    /// `x · sigmoid(x)`.
    SILU = 0;
    /// GELU by `tanh`.
    GELU = 1;
    /// The sigmoid alone.
    SIGMOID = 2;
    /// No activation.
    IDENTITY = 3;
    /// gpt-oss's activation.
    CLAMPED_SILU = 4;
    /// `a` as it is.
    OP_COPY = 0;
    /// `activation(a) · b`.
    OP_GATE = 1;
    /// `a + scale · b`.
    OP_ADD = 2;
    /// `a · b + bias`, perhaps by expert.
    OP_SCALE = 3;
    /// `scale · tanh(a / scale)`.
    OP_SOFT_CAP = 4;
    /// `a` times a factor that grows by `scale` every `group` positions.
    OP_TEMPERATURE = 5;
    /// `len` values from `start` of each `group`.
    OP_SLICE = 6;
    /// Groups of `a` and of `b` in turn.
    OP_JOIN = 7;
    /// The rows that are `picked`.
    OP_PICK = 8;
    /// Each token's row of `a`.
    OP_EMBED = 9;
    /// `b + scale ·` the sum of `len` vectors by their choices' weights.
    OP_MIX = 10;
    /// Every expert in order.
    OP_HEADS = 11;
}

macro_rules! field_type {
    ($type:ident) => { $type };
    ($type:ident $len:expr) => { Array<$type, { $len as usize }> };
}

macro_rules! records {
    ($($(#[$doc:meta])* $name:ident { $($(#[$note:meta])* $field:ident: $type:ident $([$len:expr])?,)* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Default)]
            #[allow(missing_docs, reason = "a field without a note is the op's attribute or operand of that name")]
            pub struct $name {
                $($(#[$note])* pub $field: field_type!($type $($len)?),)*
            }

            impl Record for $name {
                const ALIGN: usize = if $(<$type>::ALIGN == 8)||* { 8 } else { 4 };

                fn put(&self, bytes: &mut Vec<u8>) {
                    align(bytes, Self::ALIGN);
                    $(self.$field.put(bytes);)*
                    align(bytes, Self::ALIGN);
                }
            }
        )*

        pub(crate) fn declare_records() -> String {
            let mut text = String::new();
            $(
                text += concat!("struct ", stringify!($name), " {\n");
                $(text += concat!("    ", stringify!($type), " ", stringify!($field), $("[", stringify!($len), "]",)? ";\n");)*
                text += "};\n";
            )*
            text
        }
    };
}

records! {
    /// An expert that a token chose.
    Choice {
        expert: u32,
        weight: f32,
    }
    /// One token of a step.
    Token {
        id: u32,
        position: u32,
        /// Where its sequence's page table starts in a pool.
        table: u32,
        /// The entries from one pool's tables to the next.
        pool_stride: u32,
    }
    /// Consecutive tokens of one sequence.
    Span {
        /// The index of the first in the step.
        row: u32,
        len: u32,
        position: u32,
        sequence: u32,
        table: u32,
        pool_stride: u32,
    }
    /// Consecutive entries of the sorted choices, which all name one expert.
    Batch {
        expert: u32,
        first: u32,
        count: u32,
    }
    /// Choosing experts.
    Route {
        logits: Floats,
        bias: Floats,
        gains: Floats,
        choices: Choices,
        experts: u32,
        count: u32,
        groups: u32,
        groups_used: u32,
        normalize: u32,
        sigmoid: u32,
    }
    /// Sorting a step's choices by expert.
    Sort {
        choices: Choices,
        /// Receives the choices' indices.
        order: Words,
        batches: Batches,
        /// Set to 1 if an expert cannot be found.
        fault: Words,
        /// The choices of all tokens.
        pairs: u32,
        experts: u32,
        batch_count: u32,
    }
    /// A weight to multiply by.
    Factor {
        matrices: Bytes,
        bias: Floats,
        slots: Words,
        matrix_bytes: u64,
        slot_count: u32,
    }
    /// `residual + after · activation(gate · x + gate's bias) · (scale · weight · x + bias)`.
    Target {
        /// The weight, and then the gate.
        factors: Factor[2],
        residual: Floats,
        out: Floats,
        factor_count: u32,
        rows: u32,
        /// The tiles, or blocks of rows, of the targets before it. `u32::MAX` if it is absent.
        first_tile: u32,
        activation: u32,
        scale: f32,
        after: f32,
    }
    /// Products of one input with weights of one encoding.
    Product {
        targets: Target[MOST_TARGETS],
        /// For one token, the routing that follows; absent if it has no choices.
        route: Route,
        x: Floats,
        gains: Floats,
        /// The input as `Narrow` left it, for a prompt.
        halves: Halves,
        scales: Floats,
        choices: Choices,
        /// The choices as `Sort` left them, for a prompt.
        order: Words,
        batches: Batches,
        fault: Words,
        counter: Words,
        columns: u32,
        /// The units in a row.
        units: u32,
        /// The units that are staged at once.
        panel: u32,
        /// The tiles of all targets.
        tiles: u32,
        /// The results for each target: one for each token, or for each choice unless they are mixed.
        vectors: u32,
        /// The choices of a token.
        count: u32,
        /// How many consecutive choices have the same input.
        sharers: u32,
        experts: u32,
        mixed: u32,
        normed: u32,
        /// The copies of its operands that a prompt's product keeps in shared memory: 1 or 2.
        stages: u32,
        epsilon: f32,
    }
    /// Turning a prompt's inputs into halves.
    Narrow {
        x: Floats,
        gains: Floats,
        out: Halves,
        scales: Floats,
        columns: u32,
        padded: u32,
        normed: u32,
        epsilon: f32,
    }
    /// Looking tokens up in a tiled table.
    Embed {
        table: Bytes,
        tokens: Tokens,
        out: Floats,
        columns: u32,
        units: u32,
        scale: f32,
    }
    /// Keys or values in pages.
    Cache {
        pages: Bytes,
        heads: u32,
        /// The values in a head, with padding.
        width: u32,
        /// The size of one head of a page.
        head_bytes: u32,
        /// The bits in a float or a level.
        bits: u32,
        /// Whether 16 bits are BF16, and whether levels have a minimum.
        variant: u32,
    }
    /// Heads to norm and to turn.
    Part {
        x: Floats,
        gains: Floats,
        /// Where they go; absent if that is the cache.
        out: Floats,
        cache: Cache,
        heads: u32,
        width: u32,
        normed: u32,
        turned: u32,
        epsilon: f32,
    }
    /// Making the queries, the keys and the values ready for attention.
    Prepare {
        parts: Part[3],
        tokens: Tokens,
        pages: Words,
        factors: Floats,
        positions: Floats,
        pool: u32,
        pairs: u32,
        halves: u32,
        magnitude: f32,
        frequencies: f32[MOST_PAIRS],
    }
    /// Attention.
    Attend {
        keys: Cache,
        /// Without pages if the keys serve as values.
        values: Cache,
        q: Floats,
        sinks: Floats,
        ahead: Floats,
        out: Floats,
        /// The results of the parts.
        partial: Floats,
        counters: Words,
        spans: Spans,
        pages: Words,
        span_count: u32,
        pool: u32,
        /// The query heads that share a KV head.
        group: u32,
        /// The rows of a block: 16, 32 or 64.
        rows: u32,
        /// The most blocks among which a row's pages are divided. More than one needs `rows` to be 16.
        parts: u32,
        key_size: u32,
        value_size: u32,
        /// 0 for none.
        window: u32,
        scale: f32,
    }
    /// A causal convolution.
    Convolve {
        x: Floats,
        taps: Floats,
        state: Floats,
        out: Floats,
        spans: Spans,
        width: u32,
        tap_count: u32,
        /// The tokens that a thread takes.
        run: u32,
    }
    /// The gated delta rule.
    Delta {
        qkv: Floats,
        decay: Floats,
        strength: Floats,
        rates: Floats,
        state: Floats,
        out: Floats,
        spans: Spans,
        heads: u32,
        key_heads: u32,
        size: u32,
        epsilon: f32,
    }
    /// An op on single values. The `OP_` constants say what the fields mean to each.
    Rows {
        a: Floats,
        b: Floats,
        bias: Floats,
        out: Floats,
        choices: Choices,
        tokens: Tokens,
        picked: Words,
        op: u32,
        width: u32,
        a_width: u32,
        group: u32,
        start: u32,
        len: u32,
        activation: u32,
        scale: f32,
    }
    /// `residual + after · norm(x)`.
    Norm {
        x: Floats,
        gains: Floats,
        bias: Floats,
        residual: Floats,
        out: Floats,
        group: u32,
        /// Whether the mean is taken off first.
        centred: u32,
        epsilon: f32,
        after: f32,
    }
    /// Finding the largest value.
    Argmax {
        x: Floats,
        /// Twelve bytes for each block.
        partial: Words,
        counter: Words,
        /// Receives its index, and whether all are finite.
        out: Words,
        len: u32,
    }
}
