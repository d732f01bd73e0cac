//! Tools, calls and their results, in a form that the template takes.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::RangeFrom;

use plimsoll_jinja::Origin::User;
use serde_json::{Value, json};

use super::capabilities::{Capabilities, ToolPlacement};
use super::entry::{Entry, Text, own};
use crate::reply::Format;

/// The definitions, with what the template cannot do without.
pub fn definitions(tools: &[Value], caps: &Capabilities) -> Vec<Value> {
    let mut tools = tools.to_vec();
    for function in tools.iter_mut().map(|tool| &mut tool["function"]) {
        if caps.needs_whole_tools || caps.needs_simple_schemas {
            supply(function, "description", json!(""));
            supply(function, "parameters", json!({"type": "object", "properties": {}}));
        }
        if caps.needs_simple_schemas {
            simplify(&mut function["parameters"]);
            supply(&mut function["parameters"], "properties", json!({}));
        }
    }
    tools
}

fn supply(object: &mut Value, key: &str, value: Value) {
    if object[key].is_null() {
        object[key] = value;
    }
}

/// Spells a schema for a template that joins a default to a string, or takes every schema for an object.
fn simplify(schema: &mut Value) {
    if !schema.is_object() {
        *schema = json!({});
    }
    let has_choices = ["enum", "oneOf"].iter().any(|key| schema.get(key).is_some());
    if let Some(default) = schema.get_mut("default").filter(|default| has_choices && !default.is_string()) {
        *default = dumps(default).into();
    }
    for (keyword, value) in schema.as_object_mut().into_iter().flatten() {
        match (keyword.as_str(), value) {
            ("properties", Value::Object(parts)) => parts.values_mut().for_each(simplify),
            ("anyOf" | "oneOf", Value::Array(parts)) => parts.iter_mut().for_each(simplify),
            ("items", part @ (Value::Object(_) | Value::Bool(_))) => simplify(part),
            _ => {}
        }
    }
}

/// Gives each message's calls their results in the same order, and writes as text what the template would not write.
pub fn exchanges(entries: Vec<Entry>, caps: &Capabilities, format: Format) -> Vec<Entry> {
    let mut fitted = Vec::new();
    let mut numbers = 0..;
    let mut entries = entries.into_iter().peekable();
    while let Some(mut first) = entries.next() {
        let mut results = Vec::from_iter(std::iter::from_fn(|| entries.next_if(|next| next.role == "tool")));
        if first.role == "tool" {
            results.insert(0, first);
            add_results(&mut fitted, results, caps.writes_results && caps.takes_lone_result);
        } else if first.calls.is_empty() {
            fitted.push(first);
            add_results(&mut fitted, results, caps.writes_results && caps.takes_lone_result);
        } else {
            match_results(&first.calls, &mut results, caps);
            if format == Format::Kimi {
                number(&mut first.calls, &mut results, &mut numbers);
            }
            add_exchange(&mut fitted, first, results, caps, format);
        }
    }
    fitted
}

fn add_exchange(
    fitted: &mut Vec<Entry>,
    mut first: Entry,
    mut results: Vec<Entry>,
    caps: &Capabilities,
    format: Format,
) {
    if caps.needs_short_ids {
        first.calls.iter_mut().for_each(|call| shorten(&mut call["id"]));
        for result in &mut results {
            shorten(result.others.entry("tool_call_id").or_insert(Value::Null));
        }
    }
    if !caps.writes_calls {
        let calls = write_calls(&std::mem::take(&mut first.calls), format);
        first.extend("\n", calls);
    } else if caps.needs_string_arguments {
        for function in first.calls.iter_mut().map(|call| &mut call["function"]) {
            function["arguments"] = dumps(&function["arguments"]).into();
        }
    }
    let mut results = results.into_iter();
    let later =
        if caps.takes_several_calls { Vec::new() } else { first.calls.split_off(first.calls.len().min(1)) };
    fitted.push(first);
    for call in later {
        add_results(fitted, Vec::from_iter(results.next()), caps.writes_results);
        fitted.push(Entry { calls: vec![call], ..Entry::new("assistant", Vec::new()) });
    }
    add_results(fitted, results.collect(), caps.writes_results);
}

/// Most templates write no ids, so that only its place says which call a result answers.
fn match_results(calls: &[Value], results: &mut [Entry], caps: &Capabilities) {
    let ids = calls.iter().enumerate().filter_map(|(at, call)| Some((call["id"].as_str()?, at)));
    let places = HashMap::<_, _>::from_iter(ids);
    let place = |result: &Entry| places.get(result.others.get("tool_call_id")?.as_str()?).copied();
    // The caller has its images in the order of the messages.
    if results.iter().all(|result| place(result).is_some() && !result.has_image) {
        results.sort_by_key(place);
    }
    for (at, result) in results.iter_mut().enumerate().filter(|_| caps.needs_result_names) {
        let name = calls.get(place(result).unwrap_or(at)).map(|call| call["function"]["name"].clone());
        result.others.entry("name").or_insert(name.unwrap_or(json!("")));
    }
}

/// Kimi's calls have their tools' names only in their ids, which count through the conversation.
fn number(calls: &mut [Value], results: &mut [Entry], numbers: &mut RangeFrom<usize>) {
    let mut renamed = HashMap::new();
    for (call, number) in calls.iter_mut().zip(numbers) {
        let id = format!("functions.{}:{number}", call["function"]["name"].as_str().unwrap_or_default());
        renamed.insert(std::mem::replace(&mut call["id"], id.clone().into()), id);
    }
    // Ids that are missing or repeated say nothing, and then a result answers the call in its own place.
    let are_distinct = renamed.len() == calls.len();
    for (at, result) in results.iter_mut().enumerate() {
        let named = result.others.get("tool_call_id").and_then(|id| renamed.get(id)).filter(|_| are_distinct);
        if let Some(id) = named.map(|id| id.as_str().into()).or_else(|| Some(calls.get(at)?["id"].clone())) {
            result.others.insert("tool_call_id".into(), id);
        }
    }
}

/// Results that are not `taken` become one message of the user's.
fn add_results(fitted: &mut Vec<Entry>, results: Vec<Entry>, taken: bool) {
    if taken || results.is_empty() {
        return fitted.extend(results);
    }
    let mut all = Entry::new("user", Vec::new());
    for result in results {
        all.extend(
            "\n",
            [vec![own("<tool_response>\n")], result.text, vec![own("\n</tool_response>")]].concat(),
        );
    }
    fitted.push(all);
}

/// Puts the definitions into the first message, unless the template has a variable for them.
pub fn list(entries: &mut Vec<Entry>, tools: &[Value], tool_placement: ToolPlacement, format: Format) {
    let role = match tool_placement {
        ToolPlacement::Variable => return,
        ToolPlacement::SystemKey => "system",
        ToolPlacement::Described(role) => role,
    };
    let at = entries.iter().take_while(|entry| role == "user" && entry.is_instruction()).count();
    if entries.get(at).is_none_or(|first| first.role != role && !first.is_instruction()) {
        entries.insert(at, Entry::new(role, Vec::new()));
    }
    let functions = tools.iter().map(|tool| &tool["function"]);
    if tool_placement == ToolPlacement::SystemKey {
        entries[at].others.insert("tools".into(), dumps(&functions.cloned().collect()).into());
        return;
    }
    let mut text = vec![own("You can call these tools:\n")];
    text.extend(functions.map(|function| (dumps(function) + "\n", User)));
    text.push(own("\nTo call one, answer in this form:\n"));
    text.extend(write_calls(&[json!({"function": {"name": "NAME", "arguments": {"KEY": "VALUE"}}})], format));
    entries[at].extend("\n\n", text);
}

/// Calls as the model would have written them.
fn write_calls(calls: &[Value], format: Format) -> Text {
    let frame = format.frame();
    let mut text = vec![own(frame.open)];
    for (at, function) in calls.iter().map(|call| &call["function"]).enumerate() {
        let name = function["name"].as_str().unwrap_or_default().to_owned();
        let arguments = &function["arguments"];
        let (between, arguments) = match arguments.as_object().filter(|_| format == Format::Python) {
            Some(pairs) => (
                "(",
                Vec::from_iter(pairs.iter().map(|(key, value)| format!("{key}={}", dumps(value)))).join(", "),
            ),
            None => (frame.between, dumps(arguments)),
        };
        text.push(own(if at > 0 { frame.separator } else { "" }));
        text.extend(frame.address.into_iter().flat_map(|before| [own(before), (name.clone(), User)]));
        text.extend([own(frame.before), (name, User), own(between), (arguments, User), own(frame.after)]);
    }
    text.push(own(frame.close));
    text
}

/// JSON with Python's spacing, which is what models were trained on.
fn dumps(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(dumps)).join(", ")),
        Value::Object(pairs) => {
            let pairs = pairs.iter().map(|(key, value)| format!("{}: {}", json!(key), dumps(value)));
            format!("{{{}}}", Vec::from_iter(pairs).join(", "))
        }
        _ => value.to_string(),
    }
}

/// Makes an id nine letters or digits, the same for a call and its result.
fn shorten(id: &mut Value) {
    let text = id.as_str().unwrap_or_default();
    if text.len() != 9 || !text.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        let mut hasher = DefaultHasher::new();
        text.hash(&mut hasher);
        *id = format!("{:09x}", hasher.finish() >> 28).into();
    }
}
