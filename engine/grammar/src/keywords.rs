//! Keywords that Pydantic and zod write and the compiler lacks, put in terms that it has.
//!
//! Whatever fits the result fits the original, except that the items of a set may repeat. What cannot be put so is
//! left for the compiler to refuse by name.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use crate::schema::{resolve, visit};
use crate::{Error, limits, pattern};

type Schema = Map<String, Value>;

/// The formats that the compiler enforces. To JSON Schema, any other is only a remark.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
/// Keywords that rule nothing out. The compiler refuses some of them, and others beside a recursive `$ref`.
const REMARKS: [&str; 6] =
    ["deprecated", "discriminator", "example", "contentSchema", "nullable", "uniqueItems"];
/// The compiler keeps the whole part of a bound in 64 bits.
const LARGEST: f64 = 1e18;

pub fn translate(schema: &mut Schema) -> Result<(), Error> {
    let root = Value::from(schema.clone());
    let mut tags = Vec::new();
    let mut growth = 0;
    visit(schema, &mut |part| {
        tagged_union(part, &root, &mut tags);
        property_names(part, &root, &mut growth);
        unevaluated_properties(part, &root);
        string(part);
        bounds(part);
        alternatives(part);
        remarks(part);
    });
    let mut whole = Value::from(std::mem::take(schema));
    for (path, tag) in tags {
        if let Some(Value::Object(target)) = whole.pointer_mut(&path) {
            require(target, &tag);
        }
    }
    if let Value::Object(whole) = whole {
        *schema = whole;
    }
    if growth > limits::SCHEMA_BYTES {
        let unit = "bytes with the keys of its records written out";
        return Err(Error::Limit { unit, found: growth, limit: limits::SCHEMA_BYTES });
    }
    Ok(())
}

fn add(part: &mut Schema, keyword: &str, item: Value) {
    if let Value::Array(items) = part.entry(keyword).or_insert(json!([])) {
        items.push(item);
    }
}

fn require(part: &mut Schema, key: &str) {
    if !part.get("required").and_then(Value::as_array).is_some_and(|keys| keys.iter().any(|own| own == key)) {
        add(part, "required", key.into());
    }
}

/// The values that `schema` lists as the only ones.
fn choices(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
}

/// A `oneOf` whose branches are told apart by one key is an `anyOf`, once that key is required. `tags` gets the key
/// for each branch that is elsewhere, with its path.
fn tagged_union(part: &mut Schema, root: &Value, tags: &mut Vec<(String, String)>) {
    let Some(branches) = part.get("oneOf").and_then(Value::as_array).filter(|_| !part.contains_key("anyOf"))
    else {
        return;
    };
    let tells_apart = |key: &&str| {
        let mut seen = HashSet::new();
        branches.iter().all(|branch| {
            choices(resolve(root, &resolve(root, branch)["properties"][*key]))
                .is_some_and(|values| values.iter().all(|value| seen.insert(value.to_string())))
        })
    };
    let stated = part.get("discriminator").and_then(|stated| stated["propertyName"].as_str());
    let listed = branches.first().and_then(|first| resolve(root, first)["properties"].as_object());
    let found = || listed?.keys().map(String::as_str).find(tells_apart);
    let Some(tag) = stated.or_else(found).map(String::from) else { return };
    let Some(Value::Array(mut branches)) = part.shift_remove("oneOf") else { return };
    for branch in branches.iter_mut().filter_map(Value::as_object_mut) {
        match branch.get("$ref").and_then(|path| path.as_str()?.strip_prefix('#')) {
            Some(path) => tags.push((path.into(), tag.clone())),
            None if branch.contains_key("properties") => require(branch, &tag),
            None => {}
        }
    }
    part.insert("anyOf".into(), branches.into());
}

/// The keys of a record, as properties or as a pattern. `growth` counts the bytes that this adds to the schema.
fn property_names(part: &mut Schema, root: &Value, growth: &mut usize) {
    let Some(names) = part
        .get("propertyNames")
        .filter(|_| *growth <= limits::SCHEMA_BYTES)
        .map(|names| resolve(root, names).clone())
    else {
        return;
    };
    let has = |keywords: &[&str]| keywords.iter().any(|keyword| names.get(keyword).is_some());
    let lists_keys = ["properties", "patternProperties"].iter().any(|keyword| part.contains_key(*keyword));
    let has_length = has(&["minLength", "maxLength"]);
    let pattern = names["pattern"].as_str().map(String::from).or_else(|| uuid(names["format"].as_str()?));
    let values = part.get("additionalProperties").cloned().unwrap_or(json!({}));
    let (keyword, keys) = match (choices(&names), pattern) {
        _ if names == false || has(&["$ref", "allOf", "anyOf", "oneOf", "not", "if"]) => return,
        (None, None) if !has_length => return drop(part.shift_remove("propertyNames")),
        _ if lists_keys => return,
        (Some(keys), None) if !has_length => {
            let spelled = keys.iter().map(|key| key.as_str().map_or_else(|| key.to_string(), String::from));
            ("properties", spelled.collect())
        }
        (None, Some(pattern)) if !has_length => ("patternProperties", vec![pattern]),
        (None, None) => {
            let least = names["minLength"].as_u64().unwrap_or(0);
            let most = names["maxLength"].as_u64().map(|most| most.to_string()).unwrap_or_default();
            ("patternProperties", vec![format!("^(?s:.){{{least},{most}}}$")])
        }
        _ => return,
    };
    let copy = values.to_string().len();
    *growth += keys.iter().map(|key| key.len() + copy).sum::<usize>().saturating_sub(copy);
    if *growth > limits::SCHEMA_BYTES {
        return;
    }
    part.shift_remove("propertyNames");
    part.shift_remove("additionalProperties");
    part.insert(keyword.into(), keys.into_iter().map(|key| (key, values.clone())).collect());
    part.insert("additionalProperties".into(), false.into());
}

/// Closes an object to all but the keys that it and its `allOf` list.
fn unevaluated_properties(part: &mut Schema, root: &Value) {
    if part.get("unevaluatedProperties") != Some(&json!(false))
        || ["$ref", "anyOf", "oneOf"].iter().any(|keyword| part.contains_key(*keyword))
    {
        return;
    }
    let branches = part.get("allOf").and_then(Value::as_array).into_iter().flatten();
    let listed = branches.filter_map(|branch| resolve(root, branch)["properties"].as_object());
    let keys = Vec::from_iter(listed.flat_map(Map::keys).cloned());
    if let Value::Object(properties) = part.entry("properties").or_insert(json!({})) {
        keys.into_iter().for_each(|key| _ = properties.entry(key).or_insert(true.into()));
    }
    part.shift_remove("unevaluatedProperties");
    part.entry("additionalProperties").or_insert(false.into());
}

/// The pattern of the format `uuid`, or of Pydantic's for one version, such as `uuid4`.
fn uuid(format: &str) -> Option<String> {
    let (version, variant) = match format.strip_prefix("uuid")? {
        "" => ("[0-9a-f]", "[0-9a-f]"),
        version @ ("1" | "3" | "4" | "5" | "6" | "7" | "8") => (version, "[89ab]"),
        _ => return None,
    };
    Some(format!(
        "^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-{variant}[0-9a-f]{{3}}-[0-9a-f]{{12}}$"
    ))
}

fn string(part: &mut Schema) {
    let format = part.get("format").and_then(Value::as_str).map(String::from);
    if let Some(written) = part.get("pattern").and_then(Value::as_str) {
        let mut patterns = pattern::translate(written, format.as_deref());
        part.insert("pattern".into(), patterns.pop().into());
        patterns.into_iter().for_each(|pattern| add(part, "allOf", json!({"pattern": pattern})));
    }
    let Some(format) = format.filter(|format| !FORMATS.contains(&&**format)) else { return };
    part.shift_remove("format");
    if let Some(pattern) = uuid(&format) {
        part.entry("pattern").or_insert(pattern.into());
    } else if format == "ipvanyaddress" {
        part.entry("anyOf").or_insert(json!([{"format": "ipv4"}, {"format": "ipv6"}]));
    }
}

/// Narrows the range of a whole machine type, such as a `u64` or a double, to what the compiler takes.
fn bounds(part: &mut Schema) {
    for (keyword, sign) in
        [("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)]
    {
        let is_beyond =
            |bound: &&mut Value| bound.as_f64().is_some_and(|bound| bound * sign as f64 > LARGEST);
        if let Some(bound) = part.get_mut(keyword).filter(is_beyond) {
            *bound = (sign * LARGEST as i64).into();
        }
    }
}

/// Leaves out of an `anyOf` a string whose pattern cannot be enforced, such as one of the forms of a `Decimal`.
fn alternatives(part: &mut Schema) {
    let Some(Value::Array(branches)) = part.get_mut("anyOf") else { return };
    let can_be_enforced = |branch: &Value| {
        let patterns =
            branch["pattern"].as_str().map(|own| pattern::translate(own, branch["format"].as_str()));
        !patterns.into_iter().flatten().any(|pattern| pattern::looks_around(&pattern))
    };
    if branches.iter().any(|branch| can_be_enforced(branch) && branch["type"] != "null") {
        branches.retain(can_be_enforced);
    }
}

/// Drops what constrains nothing.
fn remarks(part: &mut Schema) {
    let allows_all = |value: &Value| *value == true || value.as_object().is_some_and(Map::is_empty);
    // This is how zod writes a value that is never there.
    if part.get("not").is_some_and(allows_all) {
        part.shift_remove("not");
        add(part, "allOf", false.into());
    }
    if part.get("nullable") == Some(&json!(true))
        && let Some(kind) = part.get_mut("type").filter(|kind| kind.is_string() && **kind != "null")
    {
        *kind = json!([kind, "null"]);
    }
    let [has_if, has_then, has_else, has_contains] =
        ["if", "then", "else", "contains"].map(|key| part.contains_key(key));
    part.retain(|keyword, value| match keyword.as_str() {
        "if" => has_then || has_else,
        "then" | "else" => has_if,
        "minContains" | "maxContains" => has_contains,
        "not" => *value != false,
        "unevaluatedProperties"
        | "unevaluatedItems"
        | "dependencies"
        | "dependentRequired"
        | "dependentSchemas" => !allows_all(value),
        keyword => !REMARKS.contains(&keyword) && !keyword.starts_with("x-"),
    });
}
