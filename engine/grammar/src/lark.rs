//! A constraint as a grammar, in llguidance's dialect of Lark.

use plimsoll_text::{Reply, Thinking, Thought, Tool};
use serde_json::{Value, json};

use crate::vocabulary::Vocabulary;
use crate::{Constraint, Error, schema};

/// One form that an answer may take: JSON between two fixed texts.
pub struct Answer {
    /// What an error calls the schema.
    pub subject: String,
    before: String,
    pub schema: Value,
    after: String,
}

pub fn answers(constraint: &Constraint, reply: &Reply) -> Result<Vec<Answer>, Error> {
    let tools: Vec<&Tool> = match constraint {
        Constraint::JsonObject => return content(&json!({"type": "object"}), reply),
        Constraint::JsonSchema(schema) => return content(schema, reply),
        Constraint::Grammar(_) => Vec::new(),
        Constraint::AnyTool if reply.tools().is_empty() => return Err(Error::NoTools),
        Constraint::AnyTool => reply.tools().iter().collect(),
        Constraint::Tool(name) => {
            let tool = reply.tools().iter().find(|tool| tool.name == *name);
            vec![tool.ok_or_else(|| Error::UnknownTool(name.clone()))?]
        }
    };
    calls(&tools, reply)
}

/// One call, to any of `tools`.
pub fn calls(tools: &[&Tool], reply: &Reply) -> Result<Vec<Answer>, Error> {
    let call = |tool: &&Tool| {
        let subject = subject_of(tool);
        let (before, after) = reply.call_frame(tool);
        let schema = schema::prepare(&subject, schema::of_arguments(&subject, &tool.parameters)?)?;
        Ok(Answer { subject, before, schema, after })
    };
    // Names count too, so that the number of tools is bounded.
    let names = tools.iter().map(|tool| tool.name.len() + 64).sum();
    schema::check_size(names, tools.iter().map(|tool| &tool.parameters))?;
    tools.iter().map(call).collect()
}

fn subject_of(tool: &Tool) -> String {
    format!("the schema of the tool {}", tool.name)
}

/// `error`, with the place of the tool whose schema it is about.
pub fn blame_tool(error: Error, reply: &Reply) -> Error {
    let is_blamed = |tool| matches!(&error, Error::Schema { subject, .. } if *subject == subject_of(tool));
    match reply.tools().iter().position(is_blamed) {
        Some(place) => Error::ToolSchema { place, error: error.into() },
        None => error,
    }
}

fn content(schema: &Value, reply: &Reply) -> Result<Vec<Answer>, Error> {
    schema::check_size(0, [schema])?;
    let subject = String::from("the JSON schema");
    let schema = schema::prepare(&subject, schema.clone())?;
    Ok(vec![Answer { subject, before: reply.content_prefix().into(), schema, after: String::new() }])
}

pub fn grammar(answers: &[Answer], block: Option<Thinking>, vocabulary: &Vocabulary) -> String {
    let (thought, mut rules) = block.map(|block| thinking(block, vocabulary)).unwrap_or_default();
    let mut choices = Vec::new();
    for (at, Answer { before, schema, after, .. }) in answers.iter().enumerate() {
        choices.push(format!("{} json{at} {}", fixed(before, vocabulary), fixed(after, vocabulary)));
        rules += &format!("json{at}: %json {schema}\n");
    }
    format!("start: {thought} answer\nanswer: {}\n{rules}", choices.join(" | "))
}

/// What comes before the answer, and the rules that it needs.
fn thinking(block: Thinking, vocabulary: &Vocabulary) -> (String, String) {
    // Punctuation is escaped by number, which is right for any character.
    let escape =
        |c: char| if c.is_ascii_punctuation() { format!("\\x{:02x}", u32::from(c)) } else { c.into() };
    let close = String::from_iter(block.close.chars().map(escape));
    let thought = match vocabulary.markers.get(block.close) {
        // The parser would take the marker's text for the marker, so the thought may not spell it.
        Some(token) => format!("thought: TEXT? <[{token}]>\nTEXT: /(?s:.+)/ & ~/(?s:.*){close}(?s:.*)/"),
        None => format!("thought[lazy]: /(?s:.*){close}/"),
    };
    let after = if block.after.is_empty() { "GAP?".into() } else { fixed(block.after, vocabulary) };
    let start = match block.state {
        Thought::Closed => return Default::default(),
        Thought::Open => format!("thought {after}"),
        Thought::Possible => format!("(GAP? {} thought {after})?", fixed(block.open, vocabulary)),
    };
    (start, format!("{thought}\nGAP: /[ \\n]{{1,2}}/\n"))
}

/// Matches `text`, with each marker in it as its own token if the vocabulary has one. GBNF reads it alike.
pub fn fixed(text: &str, vocabulary: &Vocabulary) -> String {
    let literal = |text: &str| if text.is_empty() { String::new() } else { json!(text).to_string() };
    let mut parts = Vec::new();
    let mut done = 0;
    for (at, opening) in text.match_indices(['<', '[', '｜']) {
        let inside = at + opening.len();
        let closing: &[char] = if opening == "｜" { &['｜'] } else { &['>', ']'] };
        let Some((length, last)) = text[inside..].match_indices(closing).next() else { continue };
        let end = inside + length + last.len();
        if let Some(token) = vocabulary.markers.get(&text[at..end]).filter(|_| at >= done) {
            parts.extend([literal(&text[done..at]), format!("<[{token}]>")]);
            done = end;
        }
    }
    parts.push(literal(&text[done..]));
    parts.join(" ")
}
