//! A call's arguments in any family's spelling, written out as JSON while they arrive.
//!
//! What remains to be read is a stack of steps, so reading goes on where it stopped. A step happens whole or not at all.

use serde_json::{Number, Value};

use super::flow::find;
use super::format::GEMMA_QUOTE;
use super::reader::{Dialect, Read, Reader, Stop, is_name_character};
use super::tags::Tags;
use super::typed;

/// How deep a value may nest: less than JSON parsers commonly accept.
const DEEPEST: usize = 100;
const XML_ENDS: &[&str] = &["\n</parameter>", "</parameter>"];
const GLM_ENDS: &[&str] = &["</arg_value>"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    Object(Dialect),
    /// `(key=value, **{…})`
    Keywords,
    /// `<parameter=key>value</parameter>` for each.
    Xml,
    /// `<arg_key>key</arg_key><arg_value>value</arg_value>` for each.
    Glm,
    /// `<parameter name="key">value</parameter>` for each. DeepSeek adds `string="true"` or `"false"`.
    Invoke(&'static Tags),
}

/// What ends a string.
#[derive(Clone, Copy, Debug)]
enum Quote {
    /// Before it, a backslash escapes.
    Character(char, Dialect),
    Marker(&'static [&'static str]),
}

/// Things with commas between them.
#[derive(Clone, Copy, Debug)]
enum List {
    Array(Dialect),
    Object(Dialect),
    Keywords,
    /// An object whose members count as keywords.
    Spread,
}

#[derive(Clone, Debug)]
enum Step {
    /// The start of a function's arguments.
    Begin(Syntax),
    /// The start of a custom tool's, which are one string.
    BeginInput(Syntax),
    Expect(&'static str),
    Write(String),
    Value(Dialect),
    /// The rest of a string.
    Text(Quote),
    /// A list's next item, or its end.
    Item(List),
    /// The comma after an item, or the list's end.
    Comma(List),
    /// The next argument in tags, if there is one.
    Tag(Syntax),
    /// A value that has no quotes and may yet be no string. None of `ends` starts in its first `scanned` bytes.
    Untyped {
        key: String,
        ends: &'static [&'static str],
        scanned: usize,
    },
}

#[derive(Clone, Debug)]
pub struct Arguments {
    /// The next is last.
    steps: Vec<Step>,
    /// A string's text is written as it is, without quotes or escapes.
    is_raw: bool,
    /// The list that is being written has no item yet.
    is_first: bool,
}

impl Arguments {
    pub fn new(syntax: Syntax, is_custom: bool) -> Self {
        Self::of(if is_custom { Step::BeginInput(syntax) } else { Step::Begin(syntax) }, is_custom)
    }

    /// Those that have been read already.
    pub fn ready(text: String, is_custom: bool) -> Self {
        Self::of(Step::Write(text), is_custom)
    }

    fn of(step: Step, is_raw: bool) -> Self {
        Self { steps: vec![step], is_raw, is_first: true }
    }

    /// Adds to `out` all that is certain. After [`Stop::Incomplete`], it can go on from where `reader` is left.
    pub fn read(&mut self, reader: &mut Reader<'_>, parameters: &Value, out: &mut String) -> Read<()> {
        while let Some(mut step) = self.steps.pop() {
            let outcome = reader.atomically(|reader| self.take(&mut step, reader, parameters, out));
            if outcome.is_err() {
                self.steps.push(step);
                return outcome;
            }
        }
        Ok(())
    }

    /// Whether the text that waits is a value's, and is not looked at again when more comes.
    pub fn holds_value(&self) -> bool {
        matches!(self.steps.last(), Some(Step::Untyped { .. }))
    }

    /// The ways in which `rest`, the text that waits, can turn out: what each adds to a custom tool's input, and
    /// whether the input ends there. There is none if the call can only go wrong.
    pub fn outcomes(&self, rest: &str) -> Vec<(String, bool)> {
        /// Without a bound, a model that may not end its turn can write white space for ever.
        const MOST_SPACE: usize = 128;
        let has_ended = self.steps.iter().all(|step| matches!(step, Step::Expect(_)));
        let unchanged = vec![(String::new(), has_ended)];
        match self.steps.last() {
            _ if rest.is_empty() || self.holds_value() => unchanged,
            Some(&Step::Text(Quote::Character(_, dialect))) if rest.starts_with('\\') => {
                let endings = ["\"", "\\", "b", "f", "n", "r", "t", "udd11", "u1111", "11111111"];
                let decode = |ending| Reader::whole(&[rest, ending].concat()).escape(dialect).ok();
                endings.into_iter().filter_map(decode).map(|text| (text, false)).collect()
            }
            Some(Step::Text(_)) => vec![(rest.into(), false), (String::new(), true)],
            _ if rest.len() - rest.trim_end().len() > MOST_SPACE => Vec::new(),
            _ => unchanged,
        }
    }

    /// Nothing is written or changed before the last thing that can be incomplete has been read.
    fn take(
        &mut self,
        step: &mut Step,
        reader: &mut Reader<'_>,
        parameters: &Value,
        out: &mut String,
    ) -> Read<()> {
        match *step {
            Step::Begin(Syntax::Object(dialect)) => {
                reader.expect("{")?;
                self.open('{', Step::Item(List::Object(dialect)), out);
            }
            Step::Begin(Syntax::Keywords) => {
                reader.expect("(")?;
                self.open('{', Step::Item(List::Keywords), out);
            }
            Step::Begin(tags) => self.open('{', Step::Tag(tags), out),
            Step::BeginInput(syntax) => self.begin_input(syntax, reader)?,
            Step::Expect(text) => reader.expect(text)?,
            Step::Write(ref text) => *out += text,
            Step::Value(dialect) => self.value(dialect, reader, out)?,
            Step::Text(quote) => self.text(quote, reader, out)?,
            Step::Item(list) | Step::Comma(list) if reader.eat(list.closing().0)? => {
                *out += list.closing().1;
                self.is_first &= matches!(list, List::Spread);
            }
            Step::Item(list) => self.item(list, reader, out)?,
            Step::Comma(list) => {
                reader.expect(",")?;
                self.steps.push(Step::Item(list));
            }
            Step::Tag(syntax) => match tag(syntax, reader)? {
                Some(Tag { key, ends, is_string }) => {
                    self.begin_item(Some(key), out);
                    self.steps.push(Step::Tag(syntax));
                    match is_string {
                        true => self.begin_text(Quote::Marker(ends), out),
                        false => self.steps.push(Step::Untyped { key: key.into(), ends, scanned: 0 }),
                    }
                }
                None => out.push('}'),
            },
            Step::Untyped { ref key, ends, ref mut scanned } => {
                let (more, end) = find(&reader.rest[*scanned..], ends, reader.ended);
                *scanned += more.len();
                let (text, rest) = reader.rest.split_at(*scanned);
                match end {
                    Some(end) => {
                        *out += &typed::argument(parameters, key, text);
                        reader.rest = &rest[end.len()..];
                    }
                    None if typed::is_string(parameters, key, text) => {
                        self.begin_text(Quote::Marker(ends), out)
                    }
                    None => return reader.ran_out(),
                }
            }
        }
        Ok(())
    }

    fn begin_input(&mut self, syntax: Syntax, reader: &mut Reader<'_>) -> Read<()> {
        let mut object = |reader: &mut Reader<'_>, dialect, closing: &[&'static str]| {
            reader.expect("{")?;
            let other = if dialect == Dialect::Gemma { "input" } else { "'input'" };
            if dialect == Dialect::Json || !reader.eat(other)? {
                reader.expect("\"input\"")?;
            }
            reader.expect(":")?;
            let quote = opening_quote(reader, dialect)?.ok_or(Stop::Malformed)?;
            self.steps.extend(closing.iter().rev().copied().map(Step::Expect));
            Ok(quote)
        };
        let quote = match syntax {
            Syntax::Object(dialect) => object(reader, dialect, &["}"])?,
            Syntax::Keywords => {
                reader.expect("(")?;
                if reader.eat("**")? {
                    object(reader, Dialect::Python, &["}", ")"])?
                } else {
                    reader.expect_all(&["input", "="])?;
                    let quote = opening_quote(reader, Dialect::Python)?.ok_or(Stop::Malformed)?;
                    self.steps.push(Step::Expect(")"));
                    quote
                }
            }
            Syntax::Xml => {
                reader.expect("<parameter=input>")?;
                reader.eat_here("\n")?;
                Quote::Marker(XML_ENDS)
            }
            Syntax::Glm => {
                reader.expect_all(&["<arg_key>input</arg_key>", "<arg_value>"])?;
                Quote::Marker(GLM_ENDS)
            }
            Syntax::Invoke(tags) => {
                reader.expect_all(&[tags.parameter, "input\""])?;
                end_of_tag(reader)?;
                Quote::Marker(&tags.ends[..1])
            }
        };
        self.steps.push(Step::Text(quote));
        Ok(())
    }

    fn open(&mut self, bracket: char, first: Step, out: &mut String) {
        out.push(bracket);
        self.is_first = true;
        self.steps.push(first);
    }

    fn item(&mut self, list: List, reader: &mut Reader<'_>, out: &mut String) -> Read<()> {
        let (key, dialect) = match list {
            List::Array(dialect) => (None, dialect),
            List::Object(dialect) => (Some(key(reader, dialect)?), dialect),
            List::Spread => (Some(key(reader, Dialect::Python)?), Dialect::Python),
            List::Keywords if reader.eat("**")? => {
                reader.expect("{")?;
                self.steps.extend([Step::Comma(list), Step::Item(List::Spread)]);
                return Ok(());
            }
            List::Keywords => {
                let key = reader.word(|c| is_name_character(c) || c == '$')?;
                reader.expect("=")?;
                (Some(key.into()), Dialect::Python)
            }
        };
        self.begin_item(key.as_deref(), out);
        self.steps.extend([Step::Comma(list), Step::Value(dialect)]);
        Ok(())
    }

    fn begin_item(&mut self, key: Option<&str>, out: &mut String) {
        out.extend((!std::mem::take(&mut self.is_first)).then_some(','));
        out.extend(key.map(|key| format!("{}:", Value::from(key))));
    }

    fn value(&mut self, dialect: Dialect, reader: &mut Reader<'_>, out: &mut String) -> Read<()> {
        let may_nest = self.steps.len() <= DEEPEST;
        if let Some(quote) = opening_quote(reader, dialect)? {
            self.begin_text(quote, out);
        } else if may_nest && reader.eat("{")? {
            self.open('{', Step::Item(List::Object(dialect)), out);
        } else if may_nest && reader.eat("[")? {
            self.open('[', Step::Item(List::Array(dialect)), out);
        } else {
            *out += read_scalar(reader, dialect)?;
        }
        Ok(())
    }

    fn begin_text(&mut self, quote: Quote, out: &mut String) {
        out.push('"');
        self.steps.push(Step::Text(quote));
    }

    fn text(&mut self, quote: Quote, reader: &mut Reader<'_>, out: &mut String) -> Read<()> {
        let escaped;
        let (text, has_ended) = match quote {
            Quote::Marker(ends) => {
                let (text, end) = find(reader.rest, ends, reader.ended);
                if text.is_empty() && end.is_none() {
                    return reader.ran_out();
                }
                reader.rest = &reader.rest[text.len() + end.map_or(0, str::len)..];
                (text, end.is_some())
            }
            Quote::Character(_, dialect) if reader.rest.starts_with('\\') => {
                escaped = reader.escape(dialect)?;
                (&*escaped, false)
            }
            Quote::Character(quote, _) if reader.rest.starts_with(quote) => {
                reader.rest = &reader.rest[1..];
                if quote == '"' || reader.ends_value()? { ("", true) } else { ("'", false) }
            }
            Quote::Character(..) if reader.rest.is_empty() => return reader.ran_out(),
            Quote::Character(quote, _) => {
                let text;
                (text, reader.rest) =
                    reader.rest.split_at(reader.rest.find([quote, '\\']).unwrap_or(reader.rest.len()));
                (text, false)
            }
        };
        if self.is_raw {
            *out += text;
        } else {
            let quoted = Value::from(text).to_string();
            *out += &quoted[1..quoted.len() - usize::from(!has_ended)];
        }
        self.steps.extend((!has_ended).then_some(Step::Text(quote)));
        Ok(())
    }
}

impl List {
    /// What ends it, and what is written for that.
    fn closing(self) -> (&'static str, &'static str) {
        match self {
            Self::Array(_) => ("]", "]"),
            Self::Object(_) => ("}", "}"),
            Self::Keywords => (")", "}"),
            Self::Spread => ("}", ""),
        }
    }
}

/// One whole value, as JSON.
pub fn value(reader: &mut Reader<'_>, dialect: Dialect) -> Read<String> {
    let mut json = String::new();
    Arguments::of(Step::Value(dialect), false).read(reader, &Value::Null, &mut json).map(|()| json)
}

/// The text of a whole string, if one comes next.
pub fn string(reader: &mut Reader<'_>, dialect: Dialect) -> Read<Option<String>> {
    let Some(quote) = opening_quote(reader, dialect)? else { return Ok(None) };
    let mut text = String::new();
    Arguments::of(Step::Text(quote), true).read(reader, &Value::Null, &mut text).map(|()| Some(text))
}

/// A member's key, and the colon after it.
pub fn key(reader: &mut Reader<'_>, dialect: Dialect) -> Read<String> {
    let key = match string(reader, dialect)? {
        Some(key) => key,
        None if dialect == Dialect::Gemma => reader.word(|c| !":{}<".contains(c))?.trim_end().into(),
        None => return Err(Stop::Malformed),
    };
    reader.expect(":").map(|()| key)
}

fn opening_quote(reader: &mut Reader<'_>, dialect: Dialect) -> Read<Option<Quote>> {
    Ok(match dialect {
        _ if reader.eat("\"")? => Some(Quote::Character('"', dialect)),
        Dialect::Python if reader.eat("'")? => Some(Quote::Character('\'', dialect)),
        Dialect::Gemma if reader.eat(GEMMA_QUOTE)? => Some(Quote::Marker(&[GEMMA_QUOTE])),
        _ => None,
    })
}

/// What comes before an argument's value.
struct Tag<'a> {
    key: &'a str,
    /// The markers that end the value.
    ends: &'static [&'static str],
    /// It says that the value is a string.
    is_string: bool,
}

/// The next argument's tag, if there is one.
fn tag<'a>(syntax: Syntax, reader: &mut Reader<'a>) -> Read<Option<Tag<'a>>> {
    Ok(Some(match syntax {
        Syntax::Xml if reader.eat("<parameter=")? => {
            let key = reader.until(">")?;
            reader.eat_here("\n")?;
            Tag { key, ends: XML_ENDS, is_string: false }
        }
        Syntax::Glm if reader.eat("<arg_key>")? => {
            let key = reader.until("</arg_key>")?;
            reader.expect("<arg_value>")?;
            Tag { key, ends: GLM_ENDS, is_string: false }
        }
        Syntax::Invoke(tags) if reader.eat(tags.parameter)? => {
            Tag { key: reader.until("\"")?, ends: &tags.ends[..1], is_string: end_of_tag(reader)? }
        }
        _ => return Ok(None),
    }))
}

/// Takes what follows a parameter's name in its tag, and returns whether that says it is a string.
fn end_of_tag(reader: &mut Reader<'_>) -> Read<bool> {
    let is_string = reader.eat("string=\"true\"")?;
    if !is_string {
        reader.eat("string=\"false\"")?;
    }
    reader.expect(">").map(|()| is_string)
}

fn is_bare(c: char) -> bool {
    c.is_ascii_alphanumeric() || "+-.".contains(c)
}

/// The values that have names, each with JSON's.
fn names(dialect: Dialect) -> impl Iterator<Item = (&'static str, &'static str)> {
    let python = [("True", "true"), ("False", "false"), ("None", "null")];
    let json = python.map(|(_, name)| (name, name));
    json.into_iter().chain(python.into_iter().filter(move |_| dialect != Dialect::Json))
}

/// A word that can become no value is refused at once, and at its start. While it counted as incomplete, a model that
/// is held to an open call could only make it longer.
fn read_scalar<'a>(reader: &mut Reader<'a>, dialect: Dialect) -> Read<&'a str> {
    let start = reader.rest.trim_start();
    let json = match reader.word(is_bare) {
        Err(Stop::Incomplete) if may_be_scalar(start, dialect) => return Err(Stop::Incomplete),
        word => word.ok().and_then(|word| scalar(word, dialect)),
    };
    if json.is_none() {
        reader.rest = start;
    }
    json.ok_or(Stop::Malformed)
}

/// The JSON of a value without quotes or brackets. A number keeps its digits, which parsing could round.
fn scalar(word: &str, dialect: Dialect) -> Option<&str> {
    let named = names(dialect).find(|(name, _)| *name == word);
    named.map(|(_, json)| json).or_else(|| word.parse::<Number>().is_ok().then_some(word))
}

/// Whether such a value can start with this.
pub fn may_be_scalar(start: &str, dialect: Dialect) -> bool {
    names(dialect).any(|(name, _)| name.starts_with(start))
        || [start, &format!("{start}0")].iter().any(|word| word.parse::<Number>().is_ok())
}
