//! What the models with hyper-connections, indexers and n-gram embeddings share.

use plimsoll_gguf::{Encoding, TensorSpec, Value};

use super::Header;

/// An indexer's keys in a seeded model. With fewer heads, many scores would tie at 0.
pub(super) const INDEXER: &str = "attention.indexer.head_count=16 attention.indexer.key_length=64";

/// Those of its manifold-constrained hyper-connections.
pub(super) const MHC: &str =
    "hyper_connection.count=4 hyper_connection.sinkhorn_iterations=5 hyper_connection.epsilon=1e-3";

impl Header<'_> {
    /// A tensor that stays in this encoding, whatever the model's.
    pub(super) fn fixed(&mut self, name: &str, shape: &[u32], encoding: Encoding) {
        let shape = Vec::from_iter(shape.iter().map(|&n| u64::from(n)));
        self.tensors
            .push(TensorSpec::new(format!("{}{name}", self.prefix), &shape, encoding).expect("whole blocks"));
    }

    /// Weights with no biases.
    pub(super) fn weights(&mut self, all: &[(&str, &[u32])]) {
        all.iter().for_each(|(stem, shape)| self.weight(stem, shape, false));
    }

    /// The numbers of a key that is an array; none if it is absent.
    pub(super) fn list(&self, key: &str) -> Vec<u32> {
        match self.metadata.get(&format!("{}.{key}", self.spec.architecture)) {
            Some(Value::Array(all)) => all.iter().map(|value| value.to().expect("a count")).collect(),
            _ => Vec::new(),
        }
    }

    /// An indexer's heads and their size.
    pub(super) fn indexer(&self) -> [u32; 2] {
        ["head_count", "key_length"].map(|key| self.size(&format!("attention.indexer.{key}")))
    }

    /// The values in all residual streams.
    pub(super) fn streams_width(&self) -> u32 {
        self.size("hyper_connection.count") * self.spec.width
    }

    /// Routed experts, and a shared one of the same size.
    pub(super) fn moe_with_shared(&mut self, biased: bool) {
        let hidden = self.size("expert_feed_forward_length");
        self.moe(hidden, biased);
        self.ffn("_shexp", &[self.spec.width, hidden], None, false);
    }

    /// The tensors that make the weights of hyper-connections: all of them, or those to read by.
    pub(super) fn mhc(&mut self, stem: &str, writes: bool) {
        let streams = self.size("hyper_connection.count");
        let (rows, parts) = if writes { ((2 + streams) * streams, 3) } else { (streams, 1) };
        self.fixed(&format!("{stem}_fn.weight"), &[self.streams_width(), rows], Encoding::F32);
        self.weights(&[(&format!("{stem}_base"), &[rows]), (&format!("{stem}_scale"), &[parts])]);
    }

    /// The values in a token's n-gram embeddings for one layer.
    pub(super) fn ngram_width(&self) -> u32 {
        (self.size("ple.ngram_size") - 1)
            * self.size("ple.heads_per_ngram")
            * self.size("embedding_length_per_layer_input")
    }

    /// Adds the table of n-gram embeddings, and its hash constants. `ple.head_vocab_sizes` has stated the least rows of a
    /// head, and each now gets a few more than the one before.
    pub(super) fn ngram_table(&mut self) {
        let width = self.size("embedding_length_per_layer_input");
        let layers = self.list("ple.layers").len() as u64;
        let least = u64::from(self.size("ple.head_vocab_sizes"));
        let sizes = Vec::from_iter(
            (0..layers * u64::from(self.ngram_width() / width)).map(|head| least + 6 * head + 1),
        );
        let offsets = Vec::from_iter((0..sizes.len()).map(|head| sizes[..head].iter().sum::<u64>()));
        let multipliers = (1..=layers * u64::from(self.size("ple.ngram_size")))
            .map(|n| n.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 18 | 1);
        self.weight("per_layer_token_embd", &[width, sizes.iter().sum::<u64>() as u32 + 3], false);
        self.key("ple.layer_multipliers", Vec::from_iter(multipliers));
        self.key("ple.head_offsets", offsets).key("ple.head_vocab_sizes", sizes);
    }
}
