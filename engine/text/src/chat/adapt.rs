//! A request as a template's variables, changed only where the template would fail on it or lose a part of it.

use std::hash::{DefaultHasher, Hash, Hasher};

use plimsoll_jinja::Data;
use plimsoll_jinja::Origin::{self, Model, Template, User};
use serde_json::{Map, Value, json};

use super::Compiled;
use super::habits::{Habits, Listing, WITH_PARTS};
use super::images::{flatten, is_image};
use super::request::{ROLES, Request, Turn};
use crate::reply::Format;

type Text = Vec<(String, Origin)>;

/// A message as the template will see it.
struct Entry {
    role: String,
    /// Null or a list of parts, if that can stand in place of the text.
    original: Option<Data>,
    text: Text,
    others: Map<String, Value>,
}

impl Entry {
    fn new(role: &str, text: Text) -> Self {
        Self { role: role.into(), original: None, text, others: Map::new() }
    }

    /// Adds `text` at the end, after `separator` if something is there already.
    fn extend(&mut self, separator: &str, text: Text) {
        if self.text.iter().any(|(part, _)| !part.is_empty()) {
            self.text.push(own(separator));
        }
        self.text.extend(text);
        self.original = None;
    }

    fn into_data(self) -> Data {
        let origin = if ROLES.contains(&&*self.role) { Template } else { User };
        let content = self.original.unwrap_or(Data::Text(self.text));
        let first = [("role".into(), Data::Json(self.role.into(), origin)), ("content".into(), content)];
        let others = self.others.into_iter().map(|(key, value)| (key, Data::Json(value, User)));
        Data::Map(first.into_iter().chain(others).collect())
    }
}

pub fn variables(request: &Request, compiled: &Compiled, habits: &Habits) -> Vec<(String, Data)> {
    let format = compiled.style.format;
    let (mut entries, mut after_result) = (Vec::<Entry>::new(), false);
    for turn in &request.turns {
        let entry = entry(turn, compiled, habits);
        let is_result = turn.role == "tool" && !habits.writes_results;
        if is_result {
            let text = [vec![own("<tool_response>\n")], entry.text, vec![own("\n</tool_response>")]].concat();
            match entries.last_mut().filter(|_| after_result) {
                Some(last) => last.extend("\n", text),
                None => entries.push(Entry::new("user", text)),
            }
        } else {
            entries.push(entry);
        }
        after_result = is_result;
    }

    let mut tools = request.tools.clone();
    for function in tools.iter_mut().map(|tool| &mut tool["function"]).filter(|_| habits.needs_whole_tools) {
        for (key, empty) in
            [("description", json!("")), ("parameters", json!({"type": "object", "properties": {}}))]
        {
            if function[key].is_null() {
                function[key] = empty;
            }
        }
    }
    if !tools.is_empty() {
        list_tools(&mut entries, &tools, habits.listing, format);
    }

    let fixed = [
        ("messages", Data::List(entries.into_iter().map(Entry::into_data).collect())),
        ("tools", Data::Json(if tools.is_empty() { Value::Null } else { tools.into() }, User)),
        ("documents", Data::Json(Value::Null, User)),
        ("add_generation_prompt", Data::Json(request.add_generation_prompt.into(), Template)),
    ];
    let kwargs = request.kwargs.iter().map(|(name, value)| (name.clone(), Data::Json(value.clone(), User)));
    fixed.into_iter().map(|(name, data)| (name.into(), data)).chain(kwargs).collect()
}

fn entry(turn: &Turn, compiled: &Compiled, habits: &Habits) -> Entry {
    let general = if turn.role == "developer" { "system" } else { &turn.role };
    let origin = if turn.role == "assistant" { Model } else { User };
    let (text, stays) = match &turn.content {
        Value::Array(parts) => {
            let taken =
                WITH_PARTS.iter().zip(habits.takes_parts).any(|(role, takes)| takes && *role == general);
            (flatten(parts, origin), taken && !parts.is_empty() && !parts.iter().any(is_image))
        }
        Value::String(text) => (vec![(text.clone(), origin)], false),
        _ => (Vec::new(), habits.takes_no_content && !turn.calls.is_empty()),
    };
    let mut entry = Entry {
        role: if compiled.knows_developer { &turn.role } else { general }.into(),
        original: stays.then(|| Data::Json(turn.content.clone(), origin)),
        text,
        others: turn.others.clone(),
    };
    if habits.needs_short_ids && turn.role == "tool" {
        shorten(entry.others.entry("tool_call_id").or_insert(Value::Null));
    }
    if turn.calls.is_empty() {
        return entry;
    }
    if !habits.writes_calls {
        entry.extend("\n", write_calls(&turn.calls, compiled.style.format));
        return entry;
    }
    let mut calls = turn.calls.clone();
    for call in &mut calls {
        if habits.needs_short_ids {
            shorten(&mut call["id"]);
        }
        if habits.needs_string_arguments {
            call["function"]["arguments"] = dumps(&call["function"]["arguments"]).into();
        }
    }
    entry.others.insert("tool_calls".into(), calls.into());
    entry
}

fn list_tools(entries: &mut Vec<Entry>, tools: &[Value], listing: Listing, format: Format) {
    let role = match listing {
        Listing::Variable => return,
        Listing::SystemKey => "system",
        Listing::Described(role) => role,
    };
    if entries.first().is_none_or(|first| first.role != role) {
        entries.insert(0, Entry::new(role, Vec::new()));
    }
    let functions = tools.iter().map(|tool| &tool["function"]);
    if listing == Listing::SystemKey {
        entries[0].others.insert("tools".into(), dumps(&functions.cloned().collect()).into());
        return;
    }
    let mut text = vec![own("You can call these tools:\n")];
    text.extend(functions.map(|function| (dumps(function) + "\n", User)));
    text.push(own("\nTo call one, answer in this form:\n"));
    text.extend(write_calls(&[json!({"function": {"name": "NAME", "arguments": {"KEY": "VALUE"}}})], format));
    entries[0].extend("\n\n", text);
}

/// Calls as the model would have written them.
fn write_calls(calls: &[Value], format: Format) -> Text {
    let frame = format.frame();
    let mut text = vec![own(frame.open)];
    for (at, function) in calls.iter().map(|call| &call["function"]).enumerate() {
        let (name, arguments) =
            (function["name"].as_str().unwrap_or_default().to_owned(), &function["arguments"]);
        let (between, arguments) = match arguments.as_object().filter(|_| format == Format::Python) {
            Some(pairs) => (
                "(",
                Vec::from_iter(pairs.iter().map(|(key, value)| format!("{key}={}", dumps(value)))).join(", "),
            ),
            None => (frame.between, dumps(arguments)),
        };
        text.push(own(if at > 0 { frame.separator } else { "" }));
        text.extend([own(frame.before), (name, User), own(between), (arguments, User), own(frame.after)]);
    }
    text.push(own(frame.close));
    text
}

fn own(text: &str) -> (String, Origin) {
    (text.into(), Template)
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
