//! Finds GGUF's name for the way a byte-level tokenizer splits text into words.
//!
//! A file records only that name. The wrong one would still run, and tokenize subtly wrongly, so the
//! steps in tokenizer.json must match a known list exactly.

use std::path::Path;

use serde_json::Value;

use crate::Error;

const GPT_2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA_3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN_2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// One pass over the text, which splits each piece that the pass before it left.
#[derive(PartialEq)]
enum Split<'a> {
    EachDigit,
    Pattern(&'a str),
}

struct Known {
    name: &'static str,
    splits: &'static [Split<'static>],
    /// A word that is itself a token is taken whole, without running the merges.
    whole_words: bool,
}

const KNOWN: [Known; 6] = [
    Known { name: "gpt-2", splits: &[Split::Pattern(GPT_2)], whole_words: false },
    Known { name: "smollm", splits: &[Split::EachDigit, Split::Pattern(GPT_2)], whole_words: false },
    Known { name: "llama-bpe", splits: &[Split::Pattern(LLAMA_3)], whole_words: true },
    Known { name: "dbrx", splits: &[Split::Pattern(LLAMA_3)], whole_words: false },
    Known { name: "qwen2", splits: &[Split::Pattern(QWEN_2)], whole_words: false },
    Known { name: "tekken", splits: &[Split::Pattern(TEKKEN)], whole_words: true },
];

/// The value for `tokenizer.ggml.pre`.
pub fn name(
    path: &Path,
    normalizer: &Value,
    pre_tokenizer: &Value,
    whole_words: bool,
) -> Result<&'static str, Error> {
    // GGUF has no normalizers. NFC is let through because nearly all text is in that form already.
    if let Some(step) = steps(normalizer).into_iter().find(|step| step["type"] != "NFC") {
        return Err(Error::unsupported(path, format!("the normalizer {}", step["type"]), &["NFC"]));
    }
    let splits = splits(pre_tokenizer);
    let alike = KNOWN.iter().filter(|known| Some(known.splits) == splits.as_deref());
    // `whole_words` only chooses between names, as it rarely changes what a trained vocabulary gives.
    alike.min_by_key(|known| known.whole_words != whole_words).map(|known| known.name).ok_or_else(|| {
        Error::unsupported(path, format!("the pre-tokenizer {pre_tokenizer}"), &KNOWN.map(|known| known.name))
    })
}

/// The splits that the steps make, unless one of them does something else.
fn splits(pre_tokenizer: &Value) -> Option<Vec<Split<'_>>> {
    let mut splits = Vec::new();
    for step in steps(pre_tokenizer) {
        // The known patterns match every character, so keeping only the matches isolates them too.
        let isolates = step["behavior"] == if step["invert"] == true { "Removed" } else { "Isolated" };
        match step["type"].as_str()? {
            "ByteLevel" if step["add_prefix_space"] == true => return None,
            "ByteLevel" if step["use_regex"] == false => {}
            "ByteLevel" => splits.push(Split::Pattern(GPT_2)),
            "Digits" if step["individual_digits"] == true => splits.push(Split::EachDigit),
            "Split" if isolates => splits.push(Split::Pattern(step["pattern"]["Regex"].as_str()?)),
            _ => return None,
        }
    }
    Some(splits)
}

/// The steps of a normalizer, pre-tokenizer or post-processor, with sequences flattened.
pub fn steps(stage: &Value) -> Vec<&Value> {
    match ["normalizers", "pretokenizers", "processors"].iter().find_map(|key| stage[key].as_array()) {
        Some(sequence) => sequence.iter().flat_map(steps).collect(),
        None if stage.is_null() => Vec::new(),
        None => vec![stage],
    }
}
