//! Special tokens: which they are, which of them end a generation, and where they stand in a text.
//!
//! Converters often leave them unmarked, so llama.cpp recognizes many by their text. The lists here are
//! the same, because they decide how a prompt is tokenized and where an answer stops. But a spelling is only a
//! guess: `</s>` is also an HTML tag, and an ordinary token in many vocabularies.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use plimsoll_gguf::{Array, Header};

use crate::Error;
use crate::vocabulary::{Class, TYPES, Vocabulary, element};

/// The usual texts of tokens that end a generation, separated by spaces.
const ENDS: &str = "<|endoftext|> <|end_of_text|> </s> <eos> [EOS] <｜end▁of▁sentence｜> \
    <|eot_id|> <|eom_id|> <|im_end|> <|end|> <end_of_turn> <turn|> <end_of_utterance> <EOT> _<EOT> [EOT] \
    <|return|> <|call|> <|calls|> <|flush|> <|tool_response> <|observation|> <|eot|> [e~[ \
    <|content_model_end_sampling|>";

/// The parts of a message in the Harmony format, which a reader of the output has to tell apart.
const DELIMITERS: &str = "<|start|> <|channel|> <|constrain|> <|message|>";

/// Tokens for filling in code: the names of their keys, their usual texts, and whether they end a generation.
const INFILL: [(&str, &str, bool); 6] = [
    (
        "fim_pre prefix",
        "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>",
        false,
    ),
    (
        "fim_suf suffix",
        "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>",
        false,
    ),
    (
        "fim_mid middle",
        "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|>",
        false,
    ),
    ("fim_pad", "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]", true),
    ("fim_rep", "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>", true),
    ("fim_sep", "<|file_sep|>", true),
];

/// The texts above that someone may well write, as markup or as a placeholder.
const WORDS: &str =
    "</s> <eos> [EOS] <EOT> _<EOT> [EOT] <PRE> ▁<PRE> <SUF> ▁<SUF> <MID> ▁<MID> <PAD> [PAD] <REPO>";

const FURTHER_ENDS: &str = "tokenizer.ggml.eos_token_ids";

/// What a file says of its tokens, beside their classes.
struct Evidence<'a> {
    has_classes: bool,
    template: Option<Cow<'a, str>>,
}

impl Evidence<'_> {
    /// Makes the token with this text a control token, unless the file shows it to be an ordinary one.
    fn guess(&self, vocabulary: &mut Vocabulary, text: &str) -> Option<u32> {
        let class = vocabulary.class(vocabulary.find(text)?)?;
        let is_word = WORDS.split(' ').any(|word| word == text);
        let is_control = match class {
            _ if !self.has_classes => true,
            _ if self.template.as_ref().is_some_and(|template| template.contains(text)) => true,
            Class::Normal => !is_word && self.template.is_none(),
            Class::UserDefined => !is_word,
            _ => true,
        };
        is_control.then(|| reclass(vocabulary, text, Class::Control))?
    }
}

/// The tokens with which a model is asked to fill in the middle (FIM).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InfillTokens {
    /// Goes before the text that precedes the gap.
    pub prefix: u32,
    /// Goes before the text that follows it.
    pub suffix: u32,
    /// Asks for what belongs in it.
    pub middle: u32,
    /// Goes before a repository's name.
    pub repository: Option<u32>,
    /// Goes before a file's name.
    pub file: Option<u32>,
}

/// Corrects the classes of well-known tokens. Returns those that end a generation, in order, and those for FIM.
pub(crate) fn recognize(
    header: &Header,
    vocabulary: &mut Vocabulary,
    eos: Option<u32>,
) -> Result<(Vec<u32>, Option<InfillTokens>), Error> {
    let named = [eos, vocabulary.named(header, "eot")?, vocabulary.named(header, "eom")?];
    let mut ends: Vec<u32> = named.into_iter().flatten().collect();
    for id in header.get::<Array>(FURTHER_ENDS)?.iter().flat_map(Array::iter) {
        ends.extend(u32::try_from(element::<i64>(FURTHER_ENDS, id)?));
    }
    ends.retain(|&id| vocabulary.class(id).is_some());
    // The file names these, so there is nothing to guess.
    for text in ENDS.split(' ') {
        if vocabulary.find(text).is_some_and(|id| ends.contains(&id)) {
            reclass(vocabulary, text, Class::Control);
        }
    }
    let template = header.get("tokenizer.chat_template").ok().flatten().map(String::from_utf8_lossy);
    let evidence = Evidence { has_classes: header.has(TYPES), template };
    let mut infill = [None; INFILL.len()];
    for (found, (keys, texts, is_end)) in infill.iter_mut().zip(INFILL) {
        let mut id = None;
        for key in keys.split(' ') {
            id = vocabulary.named(header, key)?.or(id);
        }
        *found = id.or_else(|| texts.split(' ').find_map(|text| evidence.guess(vocabulary, text)));
        ends.extend(found.filter(|_| is_end));
    }
    ends.extend(ENDS.split(' ').filter_map(|text| evidence.guess(vocabulary, text)));
    for text in DELIMITERS.split(' ') {
        reclass(vocabulary, text, Class::Delimiter);
    }

    // In Harmony, `<|end|>` closes one message of several. In Gemma 4, `</s>` is an HTML tag.
    let has = |text: &str| vocabulary.find(text).is_some();
    let harmony = (has("<|call|>") || has("<|calls|>")) && (has("<|return|>") || has("<|flush|>"));
    let exceptions =
        [(harmony, "<|end|>", Class::Delimiter), (has("<|tool_response>"), "</s>", Class::Normal)];
    for (applies, text, class) in exceptions {
        if applies && let Some(id) = reclass(vocabulary, text, class) {
            ends.retain(|&end| end != id);
        }
    }
    ends.sort_unstable();
    let [prefix, suffix, middle, _, repository, file] = infill;
    let infill =
        || Some(InfillTokens { prefix: prefix?, suffix: suffix?, middle: middle?, repository, file });
    Ok((ends, infill()))
}

fn reclass(vocabulary: &mut Vocabulary, text: &str, class: Class) -> Option<u32> {
    vocabulary.find(text).inspect(|&id| vocabulary.classes[id as usize] = class)
}

/// A part of a text.
pub(crate) enum Fragment {
    Token(u32),
    /// Bytes that hold no special token. The range is not empty.
    Text(Range<usize>),
}

/// The special tokens that have one length, with a filter that spares most positions a look-up.
struct Group {
    bytes: usize,
    first: [bool; 256],
    last: [bool; 256],
}

impl Group {
    fn token_at(&self, vocabulary: &Vocabulary, text: &str, at: usize) -> Option<(u32, Class)> {
        let window = text.as_bytes().get(at..at + self.bytes)?;
        if !self.first[usize::from(window[0])] || !self.last[usize::from(window[self.bytes - 1])] {
            return None;
        }
        let id = vocabulary.find(text.get(at..at + self.bytes)?)?;
        vocabulary.class(id).filter(|class| class.is_special()).map(|class| (id, class))
    }
}

/// Finds special tokens in text, in one pass for each length that they have.
pub(crate) struct Finder {
    /// Longest first.
    groups: Vec<Group>,
    /// The token that swallows the white space before it.
    strips_before: Option<u32>,
    /// The tokens that swallow the white space after them, in order.
    strip_after: Vec<u32>,
}

impl Finder {
    pub fn new(header: &Header, vocabulary: &Vocabulary) -> Result<Self, Error> {
        // GGUF has no key for stripping, so it follows from the model's name.
        let lowercase = |key| {
            header.get(key).map(|name| String::from_utf8_lossy(name.unwrap_or_default()).to_ascii_lowercase())
        };
        let name = lowercase("general.name")?;
        let pre = lowercase("tokenizer.ggml.pre")?;
        let phi3 = name.contains("phi-3") || name.contains("phi3");
        let mask = (pre.starts_with("jina-v2-") || pre == "roberta-bpe").then_some("<mask>");
        let mask = mask.or((name.contains("modern-bert") || pre == "modern-bert").then_some("[MASK]"));

        let mut groups = BTreeMap::new();
        let mut strip_after = Vec::new();
        for (id, text, _) in vocabulary.iter().filter(|(.., class)| class.is_special()) {
            let bytes = text.len();
            let empty = || Group { bytes, first: [false; 256], last: [false; 256] };
            let group = groups.entry(Reverse(bytes)).or_insert_with(empty);
            group.first[usize::from(text[0])] = true;
            group.last[usize::from(text[bytes - 1])] = true;
            if phi3 && !matches!(text, b"<unk>" | b"<s>" | b"<|endoftext|>") {
                strip_after.push(id);
            }
        }
        let strips_before = mask.and_then(|text| vocabulary.find(text));
        Ok(Self { groups: groups.into_values().collect(), strips_before, strip_after })
    }

    /// Cuts out the special tokens that `accept` allows, given their number, class and place.
    /// Where two overlap, the longer wins, and then the earlier.
    pub fn partition(
        &self,
        vocabulary: &Vocabulary,
        text: &str,
        accept: impl Fn(u32, Class, Range<usize>) -> bool,
    ) -> impl Iterator<Item = Fragment> {
        // What is still to come, the next at the end, each with the first group that has not searched it.
        let mut pending = vec![(0, Fragment::Text(0..text.len()))];
        std::iter::from_fn(move || {
            loop {
                let (level, fragment) = pending.pop()?;
                let (Range { start, end }, group) = match (fragment, self.groups.get(level)) {
                    (Fragment::Text(range), _) if range.is_empty() => continue,
                    (Fragment::Text(range), Some(group)) => (range, group),
                    (fragment, _) => return Some(fragment),
                };
                let text = &text[..end];
                let find = |at| {
                    group
                        .token_at(vocabulary, text, at)
                        .filter(|&(id, class)| accept(id, class, at..at + group.bytes))
                };
                let Some((mut at, id)) = (start..end).find_map(|at| Some((at, find(at)?.0))) else {
                    pending.push((level + 1, Fragment::Text(start..end)));
                    continue;
                };
                let mut after = at + group.bytes;
                if self.strip_after.binary_search(&id).is_ok() {
                    after = end - text[after..].trim_start_matches(is_ascii_space).len();
                }
                if self.strips_before == Some(id) {
                    at = start + text[start..at].trim_end().len();
                }
                pending.push((level, Fragment::Text(after..end)));
                pending.push((level, Fragment::Token(id)));
                pending.push((level + 1, Fragment::Text(start..at)));
            }
        })
    }
}

/// Unlike `char::is_ascii_whitespace`, this includes the vertical tab.
fn is_ascii_space(c: char) -> bool {
    c.is_ascii() && c.is_whitespace()
}
