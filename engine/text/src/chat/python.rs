//! The behaviour of Python that chat templates rely on, where minijinja's own differs.

use std::fmt::Write;

use chrono::{DateTime, Local};
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

use crate::limits;

pub fn install(environment: &mut Environment<'_>) {
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson);
    environment.add_filter("trim", trim);
}

pub fn strftime(now: DateTime<Local>, format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", now.format(format)).map_err(|_| invalid(format!("bad time format {format:?}")))?;
    Ok(text)
}

/// Python also counts the four ASCII separators as white space.
fn trim(text: String, characters: Option<&str>) -> String {
    let is_space = |c: char| c.is_whitespace() || matches!(c, '\x1C'..='\x1F');
    text.trim_matches(|c| characters.map_or_else(|| is_space(c), |set| set.contains(c))).into()
}

/// `json.dumps`, which transformers puts in place of Jinja's filter: nothing is escaped for HTML, and keys
/// keep their order.
fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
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
    let mut json = Json { out: String::new(), indent, comma, colon, ensure_ascii, sort_keys };
    json.value(value, 0)?;
    Ok(json.out)
}

struct Json {
    out: String,
    indent: Option<String>,
    comma: String,
    colon: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl Json {
    const DEEPEST: usize = 128;

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > Self::DEEPEST || self.out.len() > limits::RENDER_BYTES {
            return Err(invalid("the value is too large for tojson".into()));
        }
        match value.kind() {
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => {
                self.container(['[', ']'], value.try_iter()?, depth, |json, item| {
                    json.value(&item, depth + 1)
                })?;
            }
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                self.container(['{', '}'], keys.into_iter(), depth, |json, key| {
                    json.string(&key.as_str().map_or_else(|| scalar(&key), |key| Ok(key.into()))?);
                    json.out += &json.colon;
                    json.value(&value.get_item(&key)?, depth + 1)
                })?;
            }
            _ => self.out += &scalar(value)?,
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

    fn string(&mut self, text: &str) {
        self.out.push('"');
        for c in text.chars() {
            match c {
                '"' | '\\' | '\n' | '\r' | '\t' => self.out.extend(c.escape_default()),
                '\x08' => self.out += "\\b",
                '\x0C' => self.out += "\\f",
                _ if c < ' ' || (self.ensure_ascii && c > '~') => {
                    for unit in c.encode_utf16(&mut [0; 2]) {
                        self.out += &format!("\\u{unit:04x}");
                    }
                }
                _ => self.out.push(c),
            }
        }
        self.out.push('"');
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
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
