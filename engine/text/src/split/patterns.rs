//! The models' regular expressions, as functions that never rescan a run of characters more than a few times.
//!
//! Each follows llama.cpp's form of the expression where that differs from the model's original. The helpers
//! take a text and return what is left of it after their match.

use super::chars::*;

/// What a pattern finds at the start of a text that is not empty. Either way it consumes something, and
/// holds the rest.
pub enum Step<'a> {
    Match(&'a str),
    /// No match starts before the rest.
    Skip(&'a str),
}

pub type Pattern = fn(&str) -> Step<'_>;

/// `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`
pub fn gpt2(text: &str) -> Step<'_> {
    let body = optional(text, |c| c == ' ');
    let rest = contraction(text, |a, b| a == b)
        .or_else(|| some(body, is_letter))
        .or_else(|| some(body, is_number))
        .or_else(|| some(body, is_other))
        .or_else(|| spaces(text));
    step(text, rest)
}

/// `(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,DIGITS}| ?[^\s\p{L}\p{N}]+[\r\n]*|`
/// and then [`lines_or_spaces`].
pub fn llama3<const DIGITS: usize>(text: &str) -> Step<'_> {
    let rest = word(text, is_letter)
        .or_else(|| up_to(text, DIGITS, is_number))
        .or_else(|| signs(text, is_other, is_line_break));
    step(text, rest.or_else(|| lines_or_spaces(text)))
}

/// [`llama3`] with single digits, and with combining marks counted as letters.
pub fn qwen35(text: &str) -> Step<'_> {
    let rest = word(text, is_letter_or_mark)
        .or_else(|| one(text, is_number))
        .or_else(|| signs(text, |c| is_other(c) && !is_letter_or_mark(c), is_line_break));
    step(text, rest.or_else(|| lines_or_spaces(text)))
}

/// [`llama3`] with single digits, and without line breaks after signs.
pub fn seed_coder(text: &str) -> Step<'_> {
    let rest =
        word(text, is_letter).or_else(|| one(text, is_number)).or_else(|| signs(text, is_other, |_| false));
    step(text, rest.or_else(|| lines_or_spaces(text)))
}

/// [`camel_word`], then `|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|`, then [`lines_or_spaces`].
pub fn tekken(text: &str) -> Step<'_> {
    let rest = camel_word(text)
        .or_else(|| one(text, is_number))
        .or_else(|| signs(text, is_other, |c| is_line_break(c) || c == '/'));
    step(text, rest.or_else(|| lines_or_spaces(text)))
}

/// [`tekken`] with up to three digits, and with a contraction kept on its word.
pub fn gpt4o(text: &str) -> Step<'_> {
    let rest = camel_word(text)
        .map(|rest| contraction(rest, str::eq_ignore_ascii_case).unwrap_or(rest))
        .or_else(|| up_to(text, 3, is_number))
        .or_else(|| signs(text, is_other, |c| is_line_break(c) || c == '/'));
    step(text, rest.or_else(|| lines_or_spaces(text)))
}

/// A run of Han, or `[^\r\n\p{L}\p{N}]?` with other letters and their contraction, or the rest of [`llama3`].
pub fn kimi(text: &str) -> Step<'_> {
    let letters = || some(optional(text, is_prefix), |c| is_letter(c) && !is_han(c));
    let rest = some(text, is_han)
        .or_else(|| letters().map(|rest| contraction(rest, str::eq_ignore_ascii_case).unwrap_or(rest)))
        .or_else(|| up_to(text, 3, is_number))
        .or_else(|| signs(text, is_other, is_line_break));
    step(text, rest.or_else(|| lines_or_spaces(text)))
}

/// `[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|`
/// and then [`lines_or_spaces`].
pub fn deepseek3(text: &str) -> Step<'_> {
    let is_prefix = |c| !is_line_break(c) && !is_letter_or_mark(c) && !is_sign(c);
    let rest = one(text, |c| c.is_ascii_punctuation())
        .and_then(|rest| some(rest, |c| c.is_ascii_alphabetic()))
        .or_else(|| some(optional(text, is_prefix), is_letter_or_mark))
        .or_else(|| signs(text, is_sign, is_line_break));
    step(text, rest.or_else(|| lines_or_spaces(text)))
}

/// ` ?[^(\s|.,!?…。，、।۔،)]+`
pub fn bloom(text: &str) -> Step<'_> {
    step(text, signs(text, |c| !is_space(c) && !"(|.,!?…。，、।۔،)".contains(c), |_| false))
}

/// `\p{N}{1,MOST}`
pub fn numbers<const MOST: usize>(text: &str) -> Step<'_> {
    step(text, up_to(text, MOST, is_number))
}

/// `[0-9]{3}`
pub fn three_digits(text: &str) -> Step<'_> {
    step(text, (0..3).try_fold(text, |rest, _| one(rest, |c| c.is_ascii_digit())))
}

/// `[\p{P}$+<=>^~|]+`, with or without the backtick in the class.
pub fn punctuation<const BACKTICK: bool>(text: &str) -> Step<'_> {
    step(text, some(text, |c| is_punctuation(c) || "$+<=>^~|".contains(c) || (BACKTICK && c == '`')))
}

/// `[\r\n]`
pub fn line_break(text: &str) -> Step<'_> {
    step(text, one(text, is_line_break))
}

/// `\s?\p{L}+`
pub fn spaced_letters(text: &str) -> Step<'_> {
    step(text, some(optional(text, is_space), is_letter))
}

/// `\s?\p{P}+`
pub fn spaced_punctuation(text: &str) -> Step<'_> {
    step(text, some(optional(text, is_space), is_punctuation))
}

/// `\s?` and a run of [`is_cased`].
pub fn cased_letters(text: &str) -> Step<'_> {
    step(text, some(optional(text, is_space), is_cased))
}

/// `\s?[!-/:-~！-／：-～‘-‟、。]+`
pub fn wide_punctuation(text: &str) -> Step<'_> {
    let class = |c| matches!(c, '!'..='/' | ':'..='~' | '！'..='／' | '：'..='～' | '‘'..='‟' | '、' | '。');
    step(text, some(optional(text, is_space), class))
}

/// `\s+$`
pub fn final_spaces(text: &str) -> Step<'_> {
    match some(text, is_space) {
        Some(rest) if !rest.is_empty() => Step::Skip(rest),
        rest => step(text, rest),
    }
}

/// `[\u{800}-\u{9FA5}\u{AC00}-\u{D7FF}]+`, less the white space in those ranges.
pub fn asian_scripts(text: &str) -> Step<'_> {
    step(text, some(text, |c| matches!(c, '\u{800}'..='\u{9FA5}' | '\u{AC00}'..='\u{D7FF}') && !is_space(c)))
}

/// `[\u{4E00}-\u{9FA5}\u{3040}-\u{30FF}]+`
pub fn han_and_kana(text: &str) -> Step<'_> {
    step(text, some(text, |c| matches!(c, '\u{4E00}'..='\u{9FA5}' | '\u{3040}'..='\u{30FF}')))
}

/// A contraction in any case, or else `[^\r\n\p{L}\p{N}]?` and a run of `class`.
fn word(text: &str, class: impl Fn(char) -> bool) -> Option<&str> {
    contraction(text, str::eq_ignore_ascii_case)
        .or_else(|| some(optional(text, |c| is_prefix(c) && !class(c)), &class))
}

/// `[^\r\n\p{L}\p{N}]?(U*L+|U+L*)`, where U is any letter or mark but `[a-z]`, and L any but `[A-Z]`.
fn camel_word(text: &str) -> Option<&str> {
    let body = optional(text, |c| is_prefix(c) && !is_letter_or_mark(c));
    let after_upper = body.trim_start_matches(|c: char| is_letter_or_mark(c) && !c.is_ascii_lowercase());
    some(after_upper, |c| is_letter_or_mark(c) && !c.is_ascii_uppercase()).or_else(|| {
        // `U*` gives back letters until one is also an L. If none is, the second form takes them all.
        let upper = &body[..body.len() - after_upper.len()];
        match upper.trim_end_matches(|c: char| c.is_ascii_uppercase()) {
            "" => (!upper.is_empty()).then_some(after_upper),
            kept => Some(&body[kept.len()..]),
        }
    })
}

/// `'s|'t|'re|'ve|'m|'ll|'d`
fn contraction(text: &str, equal: impl Fn(&str, &str) -> bool) -> Option<&str> {
    let text = text.strip_prefix('\'')?;
    ["s", "t", "re", "ve", "m", "ll", "d"].iter().find_map(|ending| {
        text.split_at_checked(ending.len()).filter(|(start, _)| equal(start, ending)).map(|(_, rest)| rest)
    })
}

/// ` ?class+trailing*`
fn signs(text: &str, class: impl Fn(char) -> bool, trailing: impl Fn(char) -> bool) -> Option<&str> {
    some(optional(text, |c| c == ' '), class).map(|rest| rest.trim_start_matches(trailing))
}

/// `\s*[\r\n]+|\s+(?!\S)|\s+`
fn lines_or_spaces(text: &str) -> Option<&str> {
    let run = &text[..text.len() - some(text, is_space)?.len()];
    run.rfind(is_line_break).map(|last| &text[last + 1..]).or_else(|| spaces(text))
}

/// `\s+(?!\S)|\s+`: a run of white space leaves its last character to the word that follows.
fn spaces(text: &str) -> Option<&str> {
    let rest = some(text, is_space)?;
    let last = text.floor_char_boundary(text.len() - rest.len() - 1);
    Some(if rest.is_empty() || last == 0 { rest } else { &text[last..] })
}

/// `class`
fn one(text: &str, class: impl Fn(char) -> bool) -> Option<&str> {
    text.strip_prefix(class)
}

/// `class?`, for use where nothing that follows it in the pattern could match the same character.
fn optional(text: &str, class: impl Fn(char) -> bool) -> &str {
    one(text, class).unwrap_or(text)
}

/// `class+`
fn some(text: &str, class: impl Fn(char) -> bool) -> Option<&str> {
    one(text, &class).map(|rest| rest.trim_start_matches(class))
}

/// `class{1,most}`
fn up_to(text: &str, most: usize, class: impl Fn(char) -> bool) -> Option<&str> {
    let bytes: usize = text.chars().take(most).take_while(|&c| class(c)).map(char::len_utf8).sum();
    (bytes > 0).then(|| &text[bytes..])
}

fn step<'a>(text: &'a str, rest: Option<&'a str>) -> Step<'a> {
    rest.map_or_else(|| Step::Skip(optional(text, |_| true)), Step::Match)
}
