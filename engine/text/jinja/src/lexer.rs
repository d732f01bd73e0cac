//! Source to tokens, with Jinja's control of white space under `trim_blocks` and `lstrip_blocks`.

use crate::strings::is_space;
use crate::syntax::Name;
use crate::{Error, Result};

/// Longer ones first.
const SYMBOLS: [&str; 25] = [
    "**", "//", "==", "!=", "<=", ">=", "+", "-", "*", "/", "%", "~", "<", ">", "=", "(", ")", "[", "]", "{",
    "}", ".", ",", ":", "|",
];
/// Setting or matching a name counts as one step, so it has to be short.
pub const LONGEST_NAME: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub enum Token {
    Text(String),
    /// An operator, a bracket, or one of `{{`, `}}`, `{%` and `%}`.
    Symbol(&'static str),
    Name(Name),
    Str(String),
    Int(i128),
    Float(f64),
    End,
}

/// The tokens with their lines. The last is [`Token::End`].
pub fn tokens(source: &str) -> Result<Vec<(Token, u32)>> {
    // Every kind of line ending reads as "\n", inside string literals too, and a final one is dropped.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let rest = source.strip_suffix('\n').unwrap_or(&source);
    let mut lexer = Lexer { rest, line: 1, at_line_start: true, tokens: Vec::new() };
    while let Some(at) = lexer.next_tag() {
        lexer.text_before_tag(at);
        lexer.tag()?;
    }
    lexer.emit(Token::Text(lexer.rest.into()));
    lexer.emit(Token::End);
    Ok(lexer.tokens)
}

struct Lexer<'a> {
    rest: &'a str,
    line: u32,
    at_line_start: bool,
    tokens: Vec<(Token, u32)>,
}

impl<'a> Lexer<'a> {
    fn emit(&mut self, token: Token) {
        if !matches!(&token, Token::Text(text) if text.is_empty()) {
            self.tokens.push((token, self.line));
        }
    }

    fn take(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(bytes);
        self.line += taken.matches('\n').count() as u32;
        if !taken.is_empty() {
            self.at_line_start = taken.ends_with('\n');
        }
        self.rest = rest;
        taken
    }

    fn take_while(&mut self, class: impl Fn(char) -> bool) -> &'a str {
        self.take(self.rest.len() - self.rest.trim_start_matches(class).len())
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.starts_with(text) && !self.take(text.len()).is_empty()
    }

    fn fail<T>(&self, problem: impl Into<String>) -> Result<T> {
        Err(Error::Syntax { line: self.line, problem: problem.into() })
    }

    fn next_tag(&self) -> Option<usize> {
        self.rest.as_bytes().windows(2).position(|pair| matches!(pair, [b'{', b'{' | b'%' | b'#']))
    }

    fn text_before_tag(&mut self, at: usize) {
        let (text, tag) = self.rest.split_at(at);
        let line = text.rfind('\n').map(|at| at + 1).or(self.at_line_start.then_some(0));
        let kept = match tag.as_bytes() {
            [_, _, b'-', ..] => text.trim_end_matches(is_space),
            [_, _, b'+', ..] | [_, b'{', ..] => text,
            _ => line.filter(|&line| text[line..].chars().all(is_space)).map_or(text, |line| &text[..line]),
        };
        self.emit(Token::Text(kept.into()));
        self.take(at);
    }

    fn tag(&mut self) -> Result<()> {
        if let Some(end) = bare_tag(self.rest, "raw") {
            self.take(end);
            return self.raw();
        }
        let opening = self.take(2);
        let _ = self.eat("-") || self.eat("+");
        match opening {
            "{{" => self.code("{{", "}}"),
            "{%" => self.code("{%", "%}"),
            _ => {
                let Some(end) = self.rest.find("#}") else { return self.fail("a comment is not closed") };
                self.take(end - usize::from(self.rest[..end].ends_with(['-', '+'])));
                self.close("#}");
                Ok(())
            }
        }
    }

    fn raw(&mut self) -> Result<()> {
        if !self.eat("%}") {
            self.close("%}");
        }
        let mut tags = self.rest.match_indices("{%");
        let Some((at, end)) = tags.find_map(|(at, _)| Some((at, bare_tag(&self.rest[at..], "endraw")?)))
        else {
            return self.fail("a raw block is not closed");
        };
        self.text_before_tag(at);
        self.take(end);
        self.close("%}");
        Ok(())
    }

    /// Takes the end of a tag, if it is next, and the white space that goes with it.
    fn close(&mut self, closing: &str) -> bool {
        let is_block = closing != "}}";
        let sign = self.rest.chars().next().filter(|&c| c == '-' || (c == '+' && is_block));
        let length = usize::from(sign.is_some());
        if !self.rest[length..].starts_with(closing) {
            return false;
        }
        self.take(length + closing.len());
        if sign == Some('-') {
            self.take_while(is_space);
        } else if sign.is_none() && is_block {
            self.eat("\n");
        }
        true
    }

    fn code(&mut self, opening: &'static str, closing: &'static str) -> Result<()> {
        self.emit(Token::Symbol(opening));
        let mut brackets = 0;
        loop {
            self.take_while(is_space);
            let line = self.line;
            if brackets <= 0 && self.close(closing) {
                self.tokens.push((Token::Symbol(closing), line));
                return Ok(());
            }
            let token = match self.rest.chars().next() {
                None => return self.fail(format!("expected {closing}")),
                Some(quote @ ('"' | '\'')) => self.string(quote)?,
                Some('0'..='9') => self.number()?,
                Some(c) if c.is_alphabetic() || c == '_' => {
                    match self.take_while(|c| c.is_alphanumeric() || c == '_') {
                        name if name.len() > LONGEST_NAME => return self.fail("a name is too long"),
                        name => Token::Name(name.into()),
                    }
                }
                Some(c) => match SYMBOLS.into_iter().find(|symbol| self.eat(symbol)) {
                    Some(symbol) => Token::Symbol(symbol),
                    None => return self.fail(format!("unexpected {c:?}")),
                },
            };
            match token {
                Token::Symbol("(" | "[" | "{") => brackets += 1,
                Token::Symbol(")" | "]" | "}") => brackets -= 1,
                _ => {}
            }
            self.emit(token);
        }
    }

    fn number(&mut self) -> Result<Token> {
        for (prefix, radix) in [("0x", 16), ("0o", 8), ("0b", 2)] {
            if self.eat(prefix) {
                let digits = self.take_while(|c| c.is_digit(radix));
                return i128::from_str_radix(digits, radix)
                    .map(Token::Int)
                    .or_else(|_| self.fail("bad number"));
            }
        }
        let is_digit = |c: char| c.is_ascii_digit() || c == '_';
        let mut digits = self.take_while(is_digit).to_owned();
        // In `list.0.1`, the numbers are indices.
        if !matches!(self.tokens.last(), Some((Token::Symbol("."), _))) {
            for part in [".", "e", "e-", "e+", "E", "E-", "E+"] {
                if self
                    .rest
                    .strip_prefix(part)
                    .is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
                {
                    digits += self.take(part.len());
                    digits += self.take_while(is_digit);
                }
            }
        }
        let digits = digits.replace('_', "");
        let number = digits.parse().map(Token::Int).or_else(|_| digits.parse().map(Token::Float));
        number.or_else(|_| self.fail("bad number"))
    }

    fn string(&mut self, quote: char) -> Result<Token> {
        self.take(1);
        let mut text = String::new();
        loop {
            text += self.take_while(|c| c != quote && c != '\\');
            if self.rest.starts_with(quote) {
                self.take(1);
                return Ok(Token::Str(text));
            }
            let Some(escaped) = self.rest.chars().nth(1) else { return self.fail("a string is not closed") };
            self.take(1);
            if escaped.is_digit(8) {
                let length = self.rest.chars().take(3).take_while(|c| c.is_digit(8)).count();
                text.push(self.code_point(length, 8)?);
                continue;
            }
            self.take(escaped.len_utf8());
            match escaped {
                '\n' => {}
                '\\' | '\'' | '"' => text.push(escaped),
                'x' => text.push(self.code_point(2, 16)?),
                'u' => text.push(self.code_point(4, 16)?),
                'U' => text.push(self.code_point(8, 16)?),
                _ => match "abtnvfr".find(escaped) {
                    Some(at) => text.push(char::from(7 + at as u8)),
                    None => text.extend(['\\', escaped]),
                },
            }
        }
    }

    fn code_point(&mut self, length: usize, radix: u32) -> Result<char> {
        let code = self.rest.get(..length).and_then(|digits| u32::from_str_radix(digits, radix).ok());
        let Some(c) = code.and_then(char::from_u32) else { return self.fail("bad escape in a string") };
        self.take(length);
        Ok(c)
    }
}

/// If `text` starts with a tag that holds only `name`, where that tag's closing starts.
fn bare_tag(text: &str, name: &str) -> Option<usize> {
    let inside = text.strip_prefix("{%")?;
    let after =
        inside.strip_prefix(['-', '+']).unwrap_or(inside).trim_start().strip_prefix(name)?.trim_start();
    after.strip_prefix(['-', '+']).unwrap_or(after).starts_with("%}").then_some(text.len() - after.len())
}
