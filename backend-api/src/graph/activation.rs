//! The activations.

/// What [`Op::Gate`](super::Op::Gate) applies to its gate. The discriminant is its number in the ABI.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `x · sigmoid(x)`.
    Silu,
    /// GELU, in its approximation by `tanh`.
    Gelu,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// `x`.
    Identity,
    /// `x · sigmoid(1.702 · x)` with `x` held to at most 7. `up` is held to ±7, and then has 1 added.
    ClampedSilu,
    /// `max(x, 0)²`.
    SquaredRelu,
    /// The sigmoid of `√max(|x|, 10⁻⁶)` with the sign of `x`: the gate of an n-gram embedding.
    RootSigmoid,
}

impl Activation {
    /// Each of them, in the order of their numbers.
    pub const ALL: &[Self] = &[
        Self::Silu,
        Self::Gelu,
        Self::Sigmoid,
        Self::Identity,
        Self::ClampedSilu,
        Self::SquaredRelu,
        Self::RootSigmoid,
    ];
}
