//! Python's methods. Those that would change their receiver are absent, as in Jinja's immutable sandbox.

use crate::arguments::{Arguments, flag, given, required};
use crate::operators::index_of;
use crate::strings::{self, is_space};
use crate::text::Text;
use crate::value::{Shape, Value, position};
use crate::{Result, invalid};

#[rustfmt::skip]
const OF_STRINGS: &[&str] = &[
    "capitalize", "count", "endswith", "find", "format", "index", "isalnum", "isalpha", "isdigit", "islower",
    "isspace", "isupper", "join", "lower", "lstrip", "partition", "removeprefix", "removesuffix", "replace", "rfind",
    "rpartition", "rsplit", "rstrip", "split", "splitlines", "startswith", "strip", "title", "upper",
];
const OF_DICTIONARIES: &[&str] = &["copy", "get", "items", "keys", "values"];
const OF_LISTS: &[&str] = &["copy", "count", "index"];

/// `name`, if `value` has such a method.
pub fn named(value: &Value, name: &str) -> Option<&'static str> {
    let names = match value {
        Value::Str(_) => OF_STRINGS,
        Value::Dict(_) => OF_DICTIONARIES,
        Value::List(..) => OF_LISTS,
        Value::Loop(..) => &["cycle"],
        _ => &[],
    };
    names.iter().copied().find(|known| *known == name)
}

pub fn call(receiver: &Value, name: &str, arguments: &Arguments) -> Result<Value> {
    match (receiver, name) {
        (Value::Str(text), _) => of_string(text, name, arguments),
        (Value::Dict(dict), "get") => {
            let [key, default] = arguments.bind(["key", "default"])?;
            let found = position(&dict.items, required(key)?)?.map(|at| &dict.items[at].1);
            Ok(found.or(default).cloned().unwrap_or(Value::None))
        }
        (Value::Dict(_), "items") => receiver.pairs(Shape::List),
        (Value::Dict(_), "keys") => Ok(Value::List(receiver.iterate()?, Shape::List)),
        (Value::Dict(dict), "values") => Value::list(dict.items.iter().map(|(_, value)| Ok(value.clone()))),
        (Value::List(list, _), "index") => match index_of(&list.items, arguments.one()?)? {
            Some(at) => Ok(at.into()),
            None => invalid("the value is not in the list"),
        },
        (Value::List(list, _), "count") => {
            let sought = arguments.one()?;
            list.items
                .iter()
                .map(|item| item.equals(sought).map(usize::from))
                .sum::<Result<usize>>()
                .map(Value::from)
        }
        (Value::Loop(_, at), _) => {
            required(at.checked_rem(arguments.positional.len()).map(|at| &arguments.positional[at])).cloned()
        }
        _ => Ok(receiver.clone()),
    }
}

pub fn of_string(text: &Text, name: &str, arguments: &Arguments) -> Result<Value> {
    let part = |part: &str| text.part(part).map(Value::from);
    let operand = || -> Result<&str> {
        let operand = arguments.one()?.text()?;
        strings::search(text.len() + operand.len()).map(|()| &***operand)
    };
    let all = |class: fn(char) -> bool| {
        strings::search(text.len()).map(|()| Value::Bool(!text.is_empty() && text.chars().all(class)))
    };
    let only_case = |case: fn(char) -> bool, other: fn(char) -> bool| {
        strings::search(text.len()).map(|()| Value::Bool(text.contains(case) && !text.contains(other)))
    };
    match name {
        "strip" | "lstrip" | "rstrip" => {
            strings::strip(text, given(arguments.bind(["chars"])?[0]), [name != "rstrip", name != "lstrip"])
        }
        "lower" | "upper" => strings::recase(text, |_| name == "upper"),
        "capitalize" => strings::recase(text, |previous| previous.is_none()),
        "title" => {
            strings::recase(text, |previous| !previous.is_some_and(|c| c.is_lowercase() || c.is_uppercase()))
        }
        "startswith" | "endswith" => {
            let choices = match arguments.one()? {
                Value::List(choices, Shape::Tuple) => &choices.items[..],
                one => std::slice::from_ref(one),
            };
            let mut found = false;
            for choice in choices {
                let choice: &str = choice.text()?;
                strings::search(choice.len())?;
                found |= if name == "startswith" { text.starts_with(choice) } else { text.ends_with(choice) };
            }
            Ok(Value::Bool(found))
        }
        "removeprefix" => part(text.strip_prefix(operand()?).unwrap_or(text)),
        "removesuffix" => part(text.strip_suffix(operand()?).unwrap_or(text)),
        "count" => Ok(text.matches(operand()?).count().into()),
        "find" | "rfind" | "index" => find(text, name, arguments),
        "partition" | "rpartition" => {
            let separator = operand()?;
            let (start, end) =
                match if name == "partition" { text.find(separator) } else { text.rfind(separator) } {
                    Some(at) => (at, at + separator.len()),
                    None if name == "partition" => (text.len(), text.len()),
                    None => (0, 0),
                };
            Value::sequence(Shape::Tuple, [&text[..start], &text[start..end], &text[end..]].map(part))
        }
        "split" | "rsplit" => split(text, name == "rsplit", arguments),
        "splitlines" => {
            let keep = flag(arguments.bind(["keepends"])?[0]);
            strings::search(text.len())?;
            Value::list(strings::lines(text).map(|(line, whole)| part(if keep { whole } else { line })))
        }
        "replace" => {
            let [old, new, count] = arguments.bind(["old", "new", "count"])?;
            strings::replace(text, required(old)?.text()?, required(new)?.text()?, strings::count(count)?)
        }
        "join" => strings::join(text, &arguments.one()?.iterate()?.items),
        "format" => strings::braces(text, arguments),
        "isalnum" => all(char::is_alphanumeric),
        "isalpha" => all(char::is_alphabetic),
        "isdigit" => all(char::is_numeric),
        "isspace" => all(is_space),
        "islower" => only_case(char::is_lowercase, char::is_uppercase),
        "isupper" => only_case(char::is_uppercase, char::is_lowercase),
        _ => invalid(format!("a string has no method {name}")),
    }
}

fn find(text: &Text, name: &str, arguments: &Arguments) -> Result<Value> {
    let [sought, start, end] = arguments.bind(["sub", "start", "end"])?;
    let sought: &str = required(sought)?.text()?;
    strings::search(text.len() + sought.len())?;
    let byte = |bound: Option<&Value>, default| -> Result<usize> {
        let Some(at) = given(bound).map(Value::int).transpose()? else { return Ok(default) };
        let at = if at < 0 { (at + text.chars().count() as i128).max(0) } else { at.min(text.len() as i128) };
        Ok(text.char_indices().nth(at as usize).map_or(text.len(), |(at, _)| at))
    };
    let start = byte(start, 0)?;
    let within = text.get(start..byte(end, text.len())?);
    match within.and_then(|within| if name == "rfind" { within.rfind(sought) } else { within.find(sought) }) {
        Some(at) => Ok(text[..start + at].chars().count().into()),
        None if name == "index" => invalid("the text is not in the string"),
        None => Ok(Value::Int(-1)),
    }
}

fn split(text: &Text, backwards: bool, arguments: &Arguments) -> Result<Value> {
    let [separator, count] = arguments.bind(["sep", "maxsplit"])?;
    let separator: Option<&str> = given(separator).map(Value::text).transpose()?.map(|text| &***text);
    let most = strings::count(count)?.saturating_add(1);
    strings::search(text.len() + separator.map_or(0, str::len))?;
    let parts: Box<dyn Iterator<Item = &str>> = match separator {
        Some("") => return invalid("the separator is empty"),
        Some(separator) if backwards => Box::new(text.rsplitn(most, separator)),
        Some(separator) => Box::new(text.splitn(most, separator)),
        None => Box::new(words(text, most, backwards)),
    };
    let list = Value::list(parts.map(|part| text.part(part).map(Value::from)))?;
    if backwards { Value::list(list.iterate()?.items.iter().rev().cloned().map(Ok)) } else { Ok(list) }
}

/// At most so many words, of which the last is all that is left.
fn words(mut text: &str, most: usize, backwards: bool) -> impl Iterator<Item = &str> {
    (1..=most).map_while(move |number| {
        text = if backwards { text.trim_end_matches(is_space) } else { text.trim_start_matches(is_space) };
        let cut = match backwards {
            true => text.rsplit_once(is_space).map(|(rest, word)| (word, rest)),
            false => text.split_once(is_space),
        };
        let (word, rest) = cut.filter(|_| number < most).unwrap_or((text, ""));
        text = rest;
        (!word.is_empty()).then_some(word)
    })
}
