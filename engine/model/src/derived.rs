//! What a graph cannot work out, and the engine feeds it from each step's tokens and positions.

use std::sync::Arc;

use plimsoll_gguf::Tensor;
use plimsoll_placement::{Bytes, RowCache};

/// How the rows of a fed side follow from the tokens.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Derived {
    /// Every value is the position that lies `stride - 1` before the token's.
    BlockPositions {
        /// The positions in a block.
        stride: u32,
    },
    /// `1 + growth · ln(max(1, (position + 1) / floor))`.
    QueryScale {
        /// How fast it grows.
        growth: f32,
        /// The length of text up to which it is 1.
        floor: u32,
    },
    /// A large value for each expert that the token's row of a table of I32 names, and 0 for the others.
    HashedExperts(Tensor),
    /// Rows of a table, side by side.
    NGrams(NGrams),
}

impl Derived {
    /// The tensor that it reads rows of. That stays in the file.
    pub fn table(&self) -> Option<&Tensor> {
        match self {
            Self::HashedExperts(table) | Self::NGrams(NGrams { table, .. }) => Some(table),
            _ => None,
        }
    }
}

/// Hashed n-gram embeddings. Each head hashes the n-gram of one length that ends at a token into its own rows of a table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NGrams {
    /// One row for each bucket of each head.
    pub table: Tensor,
    /// The token that an image's tokens are hashed as.
    pub image_token: u32,
    /// One for each token of the longest n-gram, the newest first.
    pub(crate) multipliers: Vec<u64>,
    /// Each head's first row and its number of rows. The heads of the bigrams come first.
    pub(crate) heads: Vec<[u64; 2]>,
    /// What each token is hashed as, if not as itself.
    pub(crate) classes: Option<Arc<[u32]>>,
    /// Stands for the tokens before a text's start.
    pub(crate) padding: u32,
    /// Whether that token also starts a new text.
    pub(crate) padding_restarts: bool,
}

impl NGrams {
    /// The cache of the table's rows.
    pub fn cache(&self) -> RowCache {
        RowCache::new(self.table.values() / self.table.shape()[0], Bytes(self.table.bytes()))
    }

    /// Each head's row for the last of `tokens`, which are all of a text or at least [`RowCache::HISTORY`].
    pub fn rows<'a>(&'a self, tokens: &'a [u32]) -> impl Iterator<Item = u64> + 'a {
        let starts_text = |token: &u32| self.padding_restarts && *token == self.padding;
        let earlier = tokens.iter().rev().skip(1).take_while(move |token| !starts_text(token));
        let newest_first = tokens.last().into_iter().chain(earlier).chain(std::iter::repeat(&self.padding));
        let hashes = newest_first.zip(&self.multipliers).scan(0, |hash, (&token, multiplier)| {
            let class = self.classes.as_ref().map_or(token, |classes| classes[token as usize]);
            *hash ^= u64::from(class).wrapping_mul(*multiplier);
            Some(*hash)
        });
        let heads = self.heads.chunks(self.heads.len() / (self.multipliers.len() - 1));
        hashes
            .skip(1)
            .zip(heads)
            .flat_map(|(hash, heads)| heads.iter().map(move |[first, count]| first + hash % count))
    }
}
