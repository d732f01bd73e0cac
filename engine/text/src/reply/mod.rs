//! A model's answer: how it is laid out, and how it is read.

mod arguments;
mod attempts;
mod calls;
mod channels;
mod flow;
mod format;
mod open;
mod parser;
mod reader;
mod tags;
mod tool;
mod typed;

use std::sync::Arc;

use plimsoll_jinja::{Origin, Rendered};

pub(crate) use calls::is_name;
pub(crate) use format::{Format, Style};
pub use open::Outlook;
pub use parser::ReplyParser;
pub use tool::{InputFormat, Tool, ToolCall};

/// A piece of an answer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// More of the model's thinking.
    Reasoning(String),
    /// More of what it says.
    Content(String),
    /// A call begins, whose arguments are still empty. Only a [streaming](ReplyParser::streaming) parser says so.
    CallOpened(ToolCall),
    /// More of the open call's arguments. The pieces add up to those of the whole call.
    CallArguments(String),
    /// A whole call.
    ToolCall(ToolCall),
    /// A call that is malformed. Unless it has been opened, it comes as content from a parser that is neither
    /// [strict](ReplyParser::strict) nor [told to report it](ReplyParser::reporting_broken_calls).
    BrokenCall(String),
}

/// Where a prompt leaves the model's thinking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thought {
    /// The prompt has opened the block, so the answer starts inside it.
    Open,
    /// The model may open one.
    Possible,
    /// The prompt ends with an empty block, which is how thinking is turned off.
    Closed,
}

/// The block in which a model thinks before it answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Thinking {
    /// What starts it.
    pub open: &'static str,
    /// What ends it.
    pub close: &'static str,
    /// What must come between it and the answer.
    pub after: &'static str,
    /// Where the prompt leaves it.
    pub state: Thought,
}

/// What the prompt has of an answer that the model goes on with.
#[derive(Clone, Debug, Default)]
pub(crate) enum Begun {
    #[default]
    Nothing,
    Reasoning {
        has_text: bool,
    },
    /// Any thinking is over.
    Content(Arc<str>),
}

/// Where `marker` starts, if the template has written it and nothing but white space follows.
pub(crate) fn own_suffix(Rendered { text, origins }: &Rendered, marker: &str) -> Option<usize> {
    text.trim_end().strip_suffix(marker).map(str::len).filter(|&at| origins[at] == Origin::Template)
}

/// How the answer to a prompt will be laid out. The default is plain text.
#[derive(Clone, Debug, Default)]
pub struct Reply {
    style: Style,
    tools: Arc<[Tool]>,
    /// The prompt asks for the content between `<response>` tags, as Granite's does when it thinks.
    tagged: bool,
    begun: Begun,
}

impl Reply {
    pub(crate) fn new(mut style: Style, tools: Arc<[Tool]>, rendered: &Rendered, begun: Begun) -> Self {
        if let Some(thinking) = &mut style.thinking {
            thinking.state = match begun {
                Begun::Reasoning { .. } => Thought::Open,
                Begun::Content(_) => Thought::Closed,
                _ if own_suffix(rendered, thinking.open).is_some() => Thought::Open,
                _ if style.format.closed_thinking(rendered, thinking.close).is_some() => Thought::Closed,
                _ => Thought::Possible,
            };
        }
        let mut tags = rendered.text.match_indices("<response></response>");
        Self { style, tools, tagged: tags.any(|(at, _)| rendered.origins[at] == Origin::Template), begun }
    }

    /// The content that the answer goes on from, if it [continues a message](crate::Chat::continue_final_message).
    pub fn said(&self) -> &str {
        if let Begun::Content(text) = &self.begun { text } else { "" }
    }

    /// A parser for one answer.
    pub fn parser(&self) -> ReplyParser {
        ReplyParser::new(self.clone())
    }

    /// The tools that the prompt offers. Without any, nothing is read as a call.
    pub fn tools(&self) -> &[Tool] {
        &self.tools
    }

    /// The thinking block, if the template knows of one.
    pub fn thinking(&self) -> Option<Thinking> {
        self.style.thinking
    }

    /// What must come before content.
    pub fn content_prefix(&self) -> &'static str {
        if self.said().is_empty() { self.style.format.content_prefix() } else { "" }
    }

    /// The text before and after a JSON object that makes it a call to `tool`.
    ///
    /// For a family whose arguments are JSON this is its own format. The others get their own markers around the
    /// object, which the parser also reads.
    pub fn call_frame(&self, tool: &Tool) -> (String, String) {
        let frame = self.style.format.frame();
        let lead = if self.said().is_empty() { "" } else { self.style.format.after_content() };
        let address = frame.address.map(|before| [before, &tool.name].concat()).unwrap_or_default();
        (
            [lead, frame.open, &address, frame.before, &tool.name, frame.between].concat(),
            [frame.after, frame.close].concat(),
        )
    }

    /// The first tool whose name is a word of `text`, such as a [broken call](Event::BrokenCall).
    pub fn tool_named_in(&self, text: &str) -> Option<&Tool> {
        text.split(|c| !reader::is_name_character(c)).find_map(|word| {
            let mut prefixes = ["", "functions.", "call:"].into_iter();
            prefixes.find_map(|prefix| self.tool(word.strip_prefix(prefix)?))
        })
    }

    fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.name == name)
    }
}
