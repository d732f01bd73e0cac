//! The classes of characters that the patterns use.

use unicode_general_category::GeneralCategory::*;
use unicode_general_category::get_general_category as category;

/// `\s`
pub fn is_space(c: char) -> bool {
    c.is_whitespace()
}

/// `[\r\n]`
pub fn is_line_break(c: char) -> bool {
    matches!(c, '\r' | '\n')
}

/// `\p{L}`
pub fn is_letter(c: char) -> bool {
    if c.is_ascii() {
        return c.is_ascii_alphabetic();
    }
    matches!(category(c), UppercaseLetter | LowercaseLetter | TitlecaseLetter | ModifierLetter | OtherLetter)
}

/// `\p{N}`
pub fn is_number(c: char) -> bool {
    if c.is_ascii() {
        return c.is_ascii_digit();
    }
    matches!(category(c), DecimalNumber | LetterNumber | OtherNumber)
}

/// `[\p{L}\p{M}]`
pub fn is_letter_or_mark(c: char) -> bool {
    is_letter(c) || (!c.is_ascii() && matches!(category(c), NonspacingMark | SpacingMark | EnclosingMark))
}

/// `\p{P}`
pub fn is_punctuation(c: char) -> bool {
    matches!(
        category(c),
        ConnectorPunctuation
            | DashPunctuation
            | OpenPunctuation
            | ClosePunctuation
            | InitialPunctuation
            | FinalPunctuation
            | OtherPunctuation
    )
}

/// `[\p{P}\p{S}]`
pub fn is_sign(c: char) -> bool {
    matches!(category(c), MathSymbol | CurrencySymbol | ModifierSymbol | OtherSymbol) || is_punctuation(c)
}

/// `[^\s\p{L}\p{N}]`
pub fn is_other(c: char) -> bool {
    !is_space(c) && !is_letter(c) && !is_number(c)
}

/// `[^\r\n\p{L}\p{N}]`: what may stand in front of a word's letters.
pub fn is_prefix(c: char) -> bool {
    !is_line_break(c) && !is_letter(c) && !is_number(c)
}

/// The blocks of CJK ideographs, up to extension F.
pub fn is_han(c: char) -> bool {
    matches!(
        u32::from(c),
        0x3400..=0x4DBF | 0x4E00..=0x9FFF | 0xF900..=0xFAFF | 0x20000..=0x2A6DF | 0x2A700..=0x2EBEF | 0x2F800..=0x2FA1F
    )
}

/// The letters that DeepSeek LLM lists one range at a time: those with a case, less a few blocks.
pub fn is_cased(c: char) -> bool {
    let left_out = matches!(
        u32::from(c),
        0x560..=0x588
            | 0x10C7..=0x10FF
            | 0x1C80..=0x1C8F
            | 0x2D00..=0x2D2D
            | 0xA790..=0xAB6F
            | 0x10570..=0x105BF
            | 0x10D40..=0x10D8F
            | 0x16E40..=0x1DFFF
    );
    !left_out && matches!(category(c), UppercaseLetter | LowercaseLetter | TitlecaseLetter)
}
