//! Values written out as Python writes them, in JSON or in its own syntax.
//!
//! [`MARK`] is never escaped, so that it can still be found and taken out after rendering.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};
use unicode_general_category::{GeneralCategory, get_general_category};

use super::content::MARK;
use crate::limits;

/// `json.dumps`, which transformers puts in place of Jinja's filter: nothing is escaped for HTML, and keys
/// keep their order.
pub fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    const WIDEST_INDENT: usize = 256;
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_i64() {
        Some(width) => " ".repeat(width.clamp(0, WIDEST_INDENT as i64) as usize),
        None => indent.to_string(),
    });
    let (comma, colon) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false);
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    Printer { indent, comma, colon, ensure_ascii, sort_keys, ..Printer::default() }.print(value)
}

/// `str`, which puts the strings inside a list or a dictionary in single quotes.
pub fn string(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
            Printer { python: true, comma: ", ".into(), colon: ": ".into(), ..Printer::default() }
                .print(value)
        }
        _ => Ok(value.to_string()),
    }
}

#[derive(Default)]
struct Printer {
    out: String,
    /// Python's own syntax, rather than JSON.
    python: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl Printer {
    const DEEPEST: usize = 128;

    fn print(mut self, value: &Value) -> Result<String, Error> {
        self.value(value, 0)?;
        Ok(self.out)
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > Self::DEEPEST || self.out.len() > limits::RENDER_BYTES {
            return Err(invalid("the value is too large to print".into()));
        }
        match value.kind() {
            ValueKind::String if self.python => self.python_string(value.as_str().unwrap_or_default()),
            ValueKind::String => self.json_string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => {
                self.container(['[', ']'], value.try_iter()?, depth, |this, item| {
                    this.value(&item, depth + 1)
                })?;
            }
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                self.container(['{', '}'], keys.into_iter(), depth, |this, key| {
                    if this.python || key.kind() == ValueKind::String {
                        this.value(&key, depth + 1)?;
                    } else {
                        this.json_string(&json_scalar(&key)?);
                    }
                    this.out += &this.colon;
                    this.value(&value.get_item(&key)?, depth + 1)
                })?;
            }
            _ if self.python => self.out += &value.to_string(),
            _ => self.out += &json_scalar(value)?,
        }
        Ok(())
    }

    fn container(
        &mut self,
        [open, close]: [char; 2],
        items: impl Iterator<Item = Value>,
        depth: usize,
        write: impl Fn(&mut Self, Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.out.push(open);
        let mut empty = true;
        for item in items {
            if !std::mem::take(&mut empty) {
                self.out += &self.comma;
            }
            self.new_line(depth + 1);
            write(self, item)?;
        }
        if !empty {
            self.new_line(depth);
        }
        self.out.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.out.push('\n');
            self.out += &indent.repeat(depth);
        }
    }

    fn json_string(&mut self, text: &str) {
        self.out.push('"');
        for c in text.chars() {
            match c {
                '"' | '\\' | '\n' | '\r' | '\t' => self.out.extend(c.escape_default()),
                '\x08' => self.out += "\\b",
                '\x0C' => self.out += "\\f",
                _ if c < ' ' || (self.ensure_ascii && c > '~' && c != MARK) => {
                    for unit in c.encode_utf16(&mut [0; 2]) {
                        self.out += &format!("\\u{unit:04x}");
                    }
                }
                _ => self.out.push(c),
            }
        }
        self.out.push('"');
    }

    fn python_string(&mut self, text: &str) {
        use GeneralCategory::*;
        let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
        self.out.push(quote);
        for c in text.chars() {
            let hidden = c.is_whitespace()
                || matches!(get_general_category(c), Control | Format | PrivateUse | Unassigned);
            match u32::from(c) {
                _ if c == quote || matches!(c, '\\' | '\n' | '\r' | '\t') => {
                    self.out.extend(c.escape_default())
                }
                _ if !hidden || c == ' ' || c == MARK => self.out.push(c),
                code @ ..=0xFF => self.out += &format!("\\x{code:02x}"),
                code @ ..=0xFFFF => self.out += &format!("\\u{code:04x}"),
                code => self.out += &format!("\\U{code:08x}"),
            }
        }
        self.out.push(quote);
    }
}

fn json_scalar(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::None => Ok("null".into()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number if value.is_integer() => Ok(value.to_string()),
        ValueKind::Number => Ok(float(f64::try_from(value.clone())?)),
        kind => Err(invalid(format!("tojson cannot write a value that is {kind}"))),
    }
}

/// Rust and Python switch to an exponent at the same sizes, but Python gives it a sign and two digits.
fn float(x: f64) -> String {
    let text = format!("{x:?}").replace("inf", "Infinity");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}
