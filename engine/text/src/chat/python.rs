//! The behaviour of Python that chat templates rely on, where minijinja's own differs.

use std::fmt::Write;

use chrono::{DateTime, Local};
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value};

use super::literal;

pub fn install(environment: &mut Environment<'_>) {
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_formatter(|out, _, value| Ok(out.write_str(&literal::string(value)?)?));
    environment.add_filter("string", literal::string);
    environment.add_filter("tojson", literal::tojson);
    environment.add_filter("length", length);
    environment.add_filter("count", length);
    environment
        .add_test("iterable", |value: &Value| is_sequence(value) || value.kind() == ValueKind::Iterable);
    environment.add_test("sequence", is_sequence);
    environment.add_filter("trim", trim);
}

pub fn strftime(now: DateTime<Local>, format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", now.format(format))
        .map_err(|_| Error::new(ErrorKind::InvalidOperation, format!("bad time format {format:?}")))?;
    Ok(text)
}

/// Python also counts the four ASCII separators as white space.
fn trim(text: String, characters: Option<&str>) -> String {
    let is_space = |c: char| c.is_whitespace() || matches!(c, '\x1C'..='\x1F');
    text.trim_matches(|c| characters.map_or_else(|| is_space(c), |set| set.contains(c))).into()
}

/// An undefined value is empty.
fn length(value: &Value) -> Result<usize, Error> {
    if value.is_undefined() { Ok(0) } else { minijinja::filters::length(value) }
}

/// Whatever has a length and can be indexed. `None` has neither, which templates use to test for tools.
fn is_sequence(value: &Value) -> bool {
    match value.kind() {
        // A lazy list counts if it knows its length.
        ValueKind::Iterable => value.len().is_some(),
        kind => matches!(kind, ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map),
    }
}
