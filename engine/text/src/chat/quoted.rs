//! Harmony's channel marker where the assistant has quoted it. gpt-oss's template refuses such an answer.
//!
//! The marker is veiled while the template runs. The veil has its length, so each byte keeps its origin.

use plimsoll_jinja::Rendered;
use serde_json::Value;

use super::request::Request;

const MARKER: &str = "<|channel|>";
const VEILED: &str = "<\0channel|>";

pub fn veil(request: &Request) -> Request {
    let mut veiled = request.clone();
    for turn in veiled.turns.iter_mut().filter(|turn| turn.role == "assistant") {
        turn.others.values_mut().chain([&mut turn.content]).for_each(veil_strings);
    }
    veiled
}

fn veil_strings(value: &mut Value) {
    match value {
        Value::String(text) => *text = text.replace(MARKER, VEILED),
        Value::Array(items) => items.iter_mut().for_each(veil_strings),
        Value::Object(pairs) => pairs.values_mut().for_each(veil_strings),
        _ => {}
    }
}

pub fn unveil(rendered: Rendered) -> Rendered {
    Rendered { text: rendered.text.replace(VEILED, MARKER), ..rendered }
}
