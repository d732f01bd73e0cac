//! A tokenizer, indexed for llguidance.

use std::collections::HashMap;
use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use plimsoll_text::Tokenizer;

use crate::{Error, summary};

/// The trie keeps a token's depth in few bits. No real token comes near this, and a longer one is never allowed.
const LONGEST_TOKEN: usize = 255;

pub struct Vocabulary {
    pub factory: ParserFactory,
    /// Tokens such as `<tool_call>`, by their text. They are allowed only where a grammar names them.
    pub markers: HashMap<String, u32>,
    /// The tokens that end a generation.
    pub ends: Arc<[u32]>,
    /// The number of tokens. A made-up token with this number stands for all of `ends`, of which there may be none.
    pub size: u32,
}

impl Vocabulary {
    pub fn new(tokenizer: &Tokenizer) -> Result<Self, Error> {
        const SPECIAL: u8 = TokTrie::SPECIAL_TOKEN_MARKER;
        let size = tokenizer.len() as u32;
        let word = |token| match tokenizer.piece(token) {
            _ if token == size || tokenizer.marker(token).is_some() => {
                [&[SPECIAL], format!("<{token}>").as_bytes()].concat()
            }
            piece if tokenizer.is_end(token) || piece.contains(&SPECIAL) || piece.len() > LONGEST_TOKEN => {
                Vec::new()
            }
            piece => piece.to_vec(),
        };
        let trie = TokTrie::from(&TokRxInfo::new(size + 1, size), &Vec::from_iter((0..=size).map(word)));
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory =
            ParserFactory::new_simple(&environment).map_err(|error| Error::Failed(summary(error)))?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self {
            factory,
            markers: (0..size).filter_map(|token| Some((tokenizer.marker(token)?.into(), token))).collect(),
            ends: (0..size).filter(|&token| tokenizer.is_end(token)).collect(),
            size,
        })
    }
}
