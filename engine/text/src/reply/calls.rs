//! What stands around the arguments in each family's calls.

use serde_json::Value;

use super::arguments::{self, Arguments, Syntax};
use super::channels;
use super::format::{self, Format};
use super::reader::{Dialect, Read, Reader, Stop, is_name_character};
use super::tags::{self, Tags};
use super::{Reply, Tool, ToolCall};

pub const LONGEST_NAME: usize = 256;
const JSON: Syntax = Syntax::Object(Dialect::Json);

/// Whether every format can spell this as a function's name.
pub fn is_name(name: &str) -> bool {
    (1..=LONGEST_NAME).contains(&name.len()) && name.chars().all(is_name_character)
}

/// What a stretch of markers turns out to begin.
pub enum Found {
    Calls(Calls),
    /// A message on a channel, which is not a call.
    Message {
        is_reasoning: bool,
    },
}

/// What shows that a text is meant as calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// The marker that opens one.
    Marker,
    /// It begins the answer and names a tool, in a family that needs no marker for that.
    Name,
    /// It lacks its marker. Text can look much like that, so it must name a tool and have all its other markers.
    Ending,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Shape {
    /// Objects with semicolons between them.
    Objects,
    /// Objects in brackets.
    List,
    Xml,
    Glm,
    Gemma,
    Mistral,
    DeepSeek,
    Python,
    Harmony,
    Kimi,
    Invoke(&'static Tags),
}

/// One or more calls that share their first and last markers.
#[derive(Clone, Copy, Debug)]
pub struct Calls {
    shape: Shape,
    pub evidence: Evidence,
    /// One has ended, and no other has begun.
    pub is_between: bool,
}

/// A call that has been read up to somewhere in its arguments.
#[derive(Clone, Debug)]
pub struct Call {
    /// All but its arguments.
    pub head: ToolCall,
    pub arguments: Arguments,
    tail: Tail,
}

/// What follows a call's arguments.
#[derive(Clone, Copy, Debug)]
enum Tail {
    Texts(&'static [&'static str]),
    /// The rest of so many objects.
    Members(usize),
    /// Only GLM's last marker shows that no argument is still to come.
    LastMarker,
}

/// Reads from `marker`, which is empty at the start of an answer, up to the first call.
pub fn begin(reader: &mut Reader<'_>, reply: &Reply, marker: &str) -> Read<Found> {
    let format = reply.style.format;
    let evidence = match format {
        _ if format.channels().is_some() => {
            let start = *reader;
            let header = channels::header(reader, format)?;
            if header.tool.is_none() || reply.tools.is_empty() {
                return Ok(Found::Message { is_reasoning: header.is_reasoning });
            }
            // Harmony names the tool nowhere else.
            if format == Format::Harmony {
                *reader = start;
            }
            Evidence::Marker
        }
        _ if format.markers()[0].contains(&marker) => reader.expect(marker).map(|()| Evidence::Marker)?,
        _ if format.lead().is_some() => check_unopened(reader, reply).map(|()| Evidence::Ending)?,
        _ => check_unmarked(reader, format).map(|()| Evidence::Name)?,
    };
    let shape = match format {
        Format::Hermes | Format::Xml | Format::Glm if reader.sees("{")? => Shape::Objects,
        Format::Hermes | Format::Xml => Shape::Xml,
        Format::Glm => Shape::Glm,
        Format::Gemma => Shape::Gemma,
        Format::DeepSeek | Format::DeepSeekFenced => Shape::DeepSeek,
        Format::Python => reader.expect("[").map(|()| Shape::Python)?,
        Format::Harmony => Shape::Harmony,
        Format::Inkling => Shape::Objects,
        Format::Kimi => Shape::Kimi,
        Format::Invoke(tags) => Shape::Invoke(tags),
        Format::Muse => reader.expect_all(&tags::MUSE.open).map(|()| Shape::Invoke(tags::MUSE))?,
        _ if reader.eat("[")? => Shape::List,
        Format::Mistral | Format::MistralList => Shape::Mistral,
        Format::Llama | Format::Granite | Format::Phi | Format::Nemotron => Shape::Objects,
    };
    Ok(Found::Calls(Calls { shape, evidence, is_between: false }))
}

/// Whether the answer begins with an object, or a list of them. A bracket is not taken, since a marker may start with it.
fn check_unmarked(reader: &mut Reader<'_>, format: Format) -> Read<()> {
    if format == Format::Phi {
        reader.eat("functools")?;
    }
    let mut ahead = *reader;
    let is_list = ahead.eat("[")?;
    ahead.expect("{")?;
    (is_list || matches!(format, Format::Llama | Format::Phi)).then_some(()).ok_or(Stop::Malformed)
}

/// Lets other text through as soon as it cannot name a tool. On success, nothing has been taken.
fn check_unopened(reader: &mut Reader<'_>, reply: &Reply) -> Read<()> {
    let format = reply.style.format;
    let whole = reader.rest;
    let lead = [format.lead().unwrap_or_default()];
    reader.expect_all(match format {
        Format::Hermes => &["{\"name\"", ":", "\""],
        Format::DeepSeekFenced => &[format::DEEPSEEK_BEFORE, "function", format::DEEPSEEK_BETWEEN],
        Format::Glm | Format::Mistral => &[],
        _ => &lead,
    })?;
    reader.rest = reader.rest.trim_start();
    let mut ahead = *reader;
    match ahead.word(is_name_character) {
        Ok(name) if reply.tool(name).is_some() => {}
        Err(Stop::Incomplete) if reply.tools.iter().any(|tool| tool.name.starts_with(reader.rest)) => {
            return Err(Stop::Incomplete);
        }
        _ => return Err(Stop::Malformed),
    }
    if format == Format::Mistral && !(ahead.sees("[ARGS]")? || ahead.sees("[CALL_ID]")?) {
        return Err(Stop::Malformed);
    }
    reader.rest = whole;
    Ok(())
}

impl Calls {
    /// Adds calls to `whole` until they end, or until one to a tool that `opens` has begun, which is returned for
    /// the caller to read. After that one, this can go on.
    pub fn read(
        &mut self,
        reader: &mut Reader<'_>,
        reply: &Reply,
        opens: impl Fn(&Tool) -> bool,
        whole: &mut Vec<ToolCall>,
    ) -> Read<Option<Call>> {
        while !self.is_between || self.goes_on(reader, reply.style.format)? {
            self.is_between = false;
            let mut call = self.head(reader, reply)?;
            let tool = reply.tool(&call.head.name);
            if tool.is_none() && self.evidence != Evidence::Marker {
                return Err(Stop::Malformed);
            }
            // An opening cannot be taken back, so it is not made for a call that has gone wrong already.
            let is_opened = self.evidence != Evidence::Ending
                && tool.is_some_and(&opens)
                && call.clone().read(&mut { *reader }, reply, &mut String::new()) != Err(Stop::Malformed);
            if is_opened {
                self.is_between = true;
                return Ok(Some(call));
            }
            let mut arguments = String::new();
            call.read(reader, reply, &mut arguments)?;
            whole.push(ToolCall { arguments, ..call.head });
            self.is_between = true;
        }
        Ok(None)
    }

    /// Takes what follows a call, and returns whether another comes.
    fn goes_on(self, reader: &mut Reader<'_>, format: Format) -> Read<bool> {
        match self.shape {
            Shape::Objects if reader.eat(";")? && reader.sees("{")? => return Ok(true),
            Shape::List | Shape::Python if reader.eat(",")? && !reader.sees("]")? => return Ok(true),
            Shape::List | Shape::Python => reader.expect("]")?,
            Shape::DeepSeek if reader.sees(format::DEEPSEEK_BEFORE)? => return Ok(true),
            Shape::Kimi if reader.sees(format::KIMI_BEFORE)? => return Ok(true),
            Shape::Invoke(tags) if reader.sees(tags.invoke)? => return Ok(true),
            _ => {}
        }
        let last = format.markers()[1].last().copied().unwrap_or_default();
        match format {
            // Without its last marker, a call of these is ordinary JSON or Python.
            Format::Hermes | Format::Python if self.evidence == Evidence::Ending => reader.expect(last)?,
            Format::Granite | Format::Phi => {
                _ = reader.eat("<|/tool_call|>")? || reader.eat("</tool_call>")?
            }
            Format::Nemotron if self.evidence == Evidence::Name => _ = reader.eat(last)?,
            Format::Mistral | Format::MistralList | Format::Llama | Format::Harmony | Format::Inkling => {}
            _ => reader.close(last)?,
        }
        for end in format.channels().iter().flat_map(|channels| channels.ends) {
            if reader.eat(end)? {
                break;
            }
        }
        Ok(false)
    }

    /// Reads a call up to its arguments, whose start must be in sight.
    fn head(self, reader: &mut Reader<'_>, reply: &Reply) -> Read<Call> {
        let mut id = None;
        let (name, syntax, tail) = match self.shape {
            Shape::Objects | Shape::List => return self.object_head(reader, reply),
            Shape::Python if reader.sees("{")? => return self.object_head(reader, reply),
            Shape::Python => (reader.word(is_name_character)?, Syntax::Keywords, Tail::Texts(&[])),
            Shape::Xml => {
                reader.expect("<function=")?;
                let name = reader.word(is_name_character)?;
                reader.expect(">")?;
                (name, if reader.sees("{")? { JSON } else { Syntax::Xml }, Tail::Texts(&["</function>"]))
            }
            Shape::Glm => {
                let name = reader.word(is_name_character)?;
                (name, if reader.sees("{")? { JSON } else { Syntax::Glm }, Tail::LastMarker)
            }
            Shape::Gemma => {
                reader.expect("call:")?;
                (reader.word(is_name_character)?, Syntax::Object(Dialect::Gemma), Tail::Texts(&[]))
            }
            Shape::Mistral => {
                let name = reader.word(is_name_character)?;
                id = reader.eat("[CALL_ID]")?.then(|| reader.word(is_name_character)).transpose()?;
                reader.eat("[ARGS]")?;
                (name, JSON, Tail::Texts(&[]))
            }
            Shape::DeepSeek => {
                reader.expect(format::DEEPSEEK_BEFORE)?;
                let first = reader.word(is_name_character)?;
                reader.expect(format::DEEPSEEK_BETWEEN)?;
                // In the fenced form, the first word is the type of the tool.
                let name = if reader.sees("{")? { first } else { reader.word(is_name_character)? };
                let fenced: &[&str] = &["```", format::DEEPSEEK_AFTER];
                (name, JSON, Tail::Texts(&fenced[usize::from(!reader.eat("```json")?)..]))
            }
            Shape::Harmony => {
                (channels::header(reader, Format::Harmony)?.tool.unwrap_or_default(), JSON, Tail::Texts(&[]))
            }
            Shape::Kimi => {
                reader.eat(format::KIMI_BEFORE)?;
                let id = reader.word(is_name_character)?;
                reader.expect(format::KIMI_BETWEEN)?;
                (kimi_name(id), JSON, Tail::Texts(&[format::KIMI_AFTER]))
            }
            Shape::Invoke(tags) => {
                reader.expect(tags.invoke)?;
                let name = reader.word(is_name_character)?;
                reader.expect_all(&["\"", ">"])?;
                (
                    name,
                    if reader.sees("{")? { JSON } else { Syntax::Invoke(tags) },
                    Tail::Texts(&tags.ends[1..2]),
                )
            }
        };
        let is_in_sight = match syntax {
            Syntax::Object(_) => reader.sees("{")?,
            Syntax::Keywords => reader.sees("(")?,
            Syntax::Xml => reader.sees("<parameter=")? || reader.sees("</function>")?,
            Syntax::Glm => reader.sees("<arg_key>")? || reader.sees("</tool_call>")?,
            Syntax::Invoke(tags) => reader.sees(tags.parameter)? || reader.sees(tags.ends[1])?,
        };
        is_in_sight.then_some(()).ok_or(Stop::Malformed)?;
        Call::new(id.map(String::from), name, syntax, tail, reply)
    }

    /// The same for a call that is a JSON object. One whose arguments come before its name, or in a string, is read whole.
    fn object_head(self, reader: &mut Reader<'_>, reply: &Reply) -> Read<Call> {
        let is_marked = self.evidence == Evidence::Marker;
        let mut id = None;
        let mut name = None::<String>;
        let mut source = None;
        let mut has_others = false;
        let mut depth = 1;
        reader.expect("{")?;
        while depth > 0 {
            if reader.eat("}")? {
                depth -= 1;
            } else {
                let key = arguments::key(reader, Dialect::Json)?;
                let is_args = key == "args" && reply.style.format == Format::Inkling;
                match (if is_args { "arguments" } else { &*key }, &name) {
                    ("function", _) if depth == 1 && reader.eat("{")? => {
                        depth += 1;
                        continue;
                    }
                    ("arguments" | "parameters", Some(name)) if source.is_none() && reader.sees("{")? => {
                        return Call::new(id, name, JSON, Tail::Members(depth), reply);
                    }
                    ("arguments" | "parameters", _) if is_marked || name.is_some() || depth > 1 => {
                        source = Some(arguments::value(reader, Dialect::Json)?);
                    }
                    ("name", _) => name = text(reader)?,
                    ("id", _) => id = text(reader)?,
                    ("type", _) => has_others |= text(reader)?.as_deref() != Some("function") && !is_marked,
                    _ if is_marked || source.is_some() => {
                        has_others = text(reader).map(|_| source.is_none())?
                    }
                    _ => return Err(Stop::Malformed),
                }
                // Other JSON is let through as soon as it shows itself.
                if !is_marked && (has_others || name.as_ref().is_some_and(|name| reply.tool(name).is_none()))
                {
                    return Err(Stop::Malformed);
                }
            }
            if depth > 0 && !reader.sees("}")? {
                reader.expect(",")?;
            }
        }
        let mut call = Call::new(id, &name.unwrap_or_default(), JSON, Tail::Texts(&[]), reply)?;
        let source = source.or((!has_others).then(|| "{}".into())).ok_or(Stop::Malformed)?;
        let source = serde_json::from_str::<String>(&source).unwrap_or(source);
        let mut inner = Reader::whole(&source);
        let mut text = String::new();
        call.read(&mut inner, reply, &mut text)?;
        call.arguments = Arguments::ready(text, call.head.is_custom);
        inner.rest.trim().is_empty().then_some(call).ok_or(Stop::Malformed)
    }
}

impl Call {
    fn new(id: Option<String>, name: &str, syntax: Syntax, tail: Tail, reply: &Reply) -> Read<Self> {
        let is_custom = reply.tool(name).is_some_and(|tool| tool.custom.is_some());
        let head = ToolCall { id, name: name.into(), arguments: String::new(), is_custom };
        is_name(name)
            .then(|| Self { head, arguments: Arguments::new(syntax, is_custom), tail })
            .ok_or(Stop::Malformed)
    }

    /// Reads to its end, and adds its arguments to `out`. After [`Stop::Incomplete`], it can go on from where `reader`
    /// is left.
    pub fn read(&mut self, reader: &mut Reader<'_>, reply: &Reply, out: &mut String) -> Read<()> {
        let parameters = reply.tool(&self.head.name).map_or(&Value::Null, |tool| &tool.parameters);
        self.arguments.read(reader, parameters, out)?;
        reader.atomically(|reader| match self.tail {
            Tail::Texts(texts) => reader.expect_all(texts),
            Tail::LastMarker => reader.sees("</tool_call>")?.then_some(()).ok_or(Stop::Malformed),
            Tail::Members(depth) => (0..depth).try_for_each(|_| {
                while reader.eat(",")? && !reader.sees("}")? {
                    let is_id = arguments::key(reader, Dialect::Json)? == "id";
                    if let Some(id) = text(reader)?.filter(|_| is_id) {
                        self.head.id = Some(id);
                    }
                }
                reader.expect("}")
            }),
        })
    }
}

/// Takes a JSON value, and returns its text if it is a string.
fn text(reader: &mut Reader<'_>) -> Read<Option<String>> {
    match arguments::string(reader, Dialect::Json)? {
        None => arguments::value(reader, Dialect::Json).map(|_| None),
        text => Ok(text),
    }
}

/// The name in an id such as `functions.name:0`.
fn kimi_name(id: &str) -> &str {
    let id = id.strip_prefix("functions.").unwrap_or(id);
    id.rsplit_once(':').filter(|(_, number)| number.parse::<u64>().is_ok()).map_or(id, |(name, _)| name)
}
