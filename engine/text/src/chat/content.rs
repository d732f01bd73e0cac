//! Keeps what a message says from being read as the template's own control tokens.
//!
//! A mark goes after each character of a message at which no control token may start. It travels through
//! the template with the text, and is taken out before tokenizing, so it changes no merge.

use crate::special::Fragment;
use crate::{Message, Tokenizer};

/// A noncharacter, which Unicode sets aside for a program's own use. One that a message holds is doubled.
pub const MARK: char = '\u{FDD0}';

/// Which characters get a mark.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Marking {
    /// Those that start a whole control token.
    Tokens,
    /// All that could start one.
    FirstCharacters,
}

pub fn mark(tokenizer: &Tokenizer, message: &Message, marking: Marking) -> Message {
    // Templates compare roles with their own words, which a needless mark would defeat.
    Message::new(
        mark_text(tokenizer, &message.role, Marking::Tokens),
        mark_text(tokenizer, &message.content, marking),
    )
}

fn mark_text(tokenizer: &Tokenizer, text: &str, marking: Marking) -> String {
    let Tokenizer { finder, vocabulary, .. } = tokenizer;
    let mut marked = String::with_capacity(text.len());
    for (at, c) in text.char_indices() {
        marked.push(c);
        let suspect = finder.may_start_reserved(text.as_bytes()[at])
            && (marking == Marking::FirstCharacters || finder.reserved_at(vocabulary, text, at));
        if suspect || c == MARK {
            marked.push(MARK);
        }
    }
    marked
}

/// A rendered conversation without its marks, divided at its special tokens.
pub struct Prompt {
    text: String,
    fragments: Vec<Fragment>,
}

impl Prompt {
    pub fn new(tokenizer: &Tokenizer, marked: &str) -> Self {
        let (mut text, mut barred) = (String::with_capacity(marked.len()), Vec::new());
        let (mut chars, mut last) = (marked.chars().peekable(), 0);
        while let Some(c) = chars.next() {
            if c != MARK {
                last = text.len();
            } else if chars.next_if_eq(&MARK).is_none() {
                barred.push(last);
                continue;
            }
            text.push(c);
        }
        let fragments = tokenizer.finder.partition(&tokenizer.vocabulary, &text, |class, at| {
            !class.is_reserved() || barred.binary_search(&at).is_err()
        });
        Self { text, fragments }
    }

    /// The tokens that give the conversation its structure.
    pub fn reserved(&self, tokenizer: &Tokenizer) -> impl Iterator<Item = u32> {
        self.fragments.iter().filter_map(|fragment| match *fragment {
            Fragment::Token(id) if tokenizer.vocabulary.class(id)?.is_reserved() => Some(id),
            _ => None,
        })
    }

    pub fn encode(self, tokenizer: &Tokenizer) -> Vec<u32> {
        let mut tokens = Vec::new();
        tokenizer.encode_fragments(&self.text, self.fragments, &mut tokens);
        tokens
    }
}
