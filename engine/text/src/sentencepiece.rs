//! SentencePiece's BPE: characters are merged by the score of the token that they would form.

use plimsoll_gguf::Header;

use crate::Error;
use crate::merge::{Join, Merger};
use crate::vocabulary::{Vocabulary, per_token};

/// How a vocabulary spells a space.
const SPACE: &str = "\u{2581}";

/// The id of a character that has not been merged, and so may not be a token.
const UNMERGED: u32 = u32::MAX;

pub(crate) struct SentencePiece {
    /// Whether each stretch of text between special tokens gets a space in front.
    pub space_prefix: bool,
    ranks: Vec<u32>,
    /// The token for each byte of a character that has none of its own.
    fallback: Vec<u32>,
}

impl SentencePiece {
    pub fn read(header: &Header, vocabulary: &Vocabulary) -> Result<Self, Error> {
        let token_for = |byte: u8| {
            let token = vocabulary.find(format!("<0x{byte:02X}>")).or_else(|| vocabulary.find([byte]));
            token.ok_or(Error::MissingByte(byte))
        };
        Ok(Self {
            space_prefix: header.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true),
            ranks: per_token(header, "tokenizer.ggml.scores", vocabulary.len(), 0.0, rank)?,
            fallback: (0..=u8::MAX).map(token_for).collect::<Result<_, _>>()?,
        })
    }

    pub fn encode(&self, vocabulary: &Vocabulary, text: &str, merger: &mut Merger, out: &mut Vec<u32>) {
        let mut text = text.replace(' ', SPACE);
        if self.space_prefix {
            text.insert_str(0, SPACE);
        }
        let bytes = text.as_bytes();
        let units = text.chars().map(|c| (UNMERGED, c.len_utf8()));
        let rule = |_, _, span| {
            vocabulary.find_plain(&bytes[span]).map(|id| Join { rank: self.ranks[id as usize], id })
        };
        for (id, span) in merger.run(units, rule) {
            let symbol = &bytes[span];
            match if id == UNMERGED { vocabulary.find_plain(symbol) } else { Some(id) } {
                Some(id) => out.push(id),
                None => out.extend(symbol.iter().map(|&byte| self.fallback[usize::from(byte)])),
            }
        }
    }
}

/// An integer that falls as `score` rises.
fn rank(score: f32) -> u32 {
    // Adding zero turns -0 into 0, so that the two tie.
    let bits = (score + 0.0).to_bits();
    if bits >> 31 == 1 { bits } else { i32::MAX as u32 - bits }
}

/// Appends the bytes that a token's text spells.
pub(crate) fn unescape(mut text: &[u8], out: &mut Vec<u8>) {
    while let [first, others @ ..] = text {
        let (byte, rest) = text.strip_prefix(SPACE.as_bytes()).map_or((*first, others), |rest| (b' ', rest));
        out.push(byte);
        text = rest;
    }
}
