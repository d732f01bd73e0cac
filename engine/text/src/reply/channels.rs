//! Families whose answer is a series of messages, each with a header that says whether it is reasoning, content or a call.

use super::calls::LONGEST_NAME;
use super::format::Format;
use super::reader::{Read, Reader, Stop, is_name_character};

const INKLING_ROLE: &str = "<|message_model|>";
const INKLING_THINKING: &str = "<|content_thinking|>";
const INKLING_CALL: &str = "<|content_invoke_tool_json|>";
const INKLING_KINDS: &[&str] = &[INKLING_THINKING, INKLING_CALL, "<|content_text|>"];

/// How one family spells its messages.
pub struct Channels {
    /// What opens the thinking, and what comes before content. A prompt may end with the first part of a header, which
    /// these leave out.
    pub reasoning: &'static str,
    pub content: &'static str,
    /// That first part.
    pub role: &'static str,
    /// What ends a message. The first is for one that another follows.
    pub ends: &'static [&'static str],
    /// The control tokens in headers.
    pub tokens: &'static [&'static str],
    /// Only the start of a call has this.
    pub call: &'static str,
    /// What a message starts with, and the whole header of one that comes before a call.
    pub start: &'static str,
    pub preamble: &'static str,
    /// What comes between two messages.
    pub between: &'static str,
}

pub const HARMONY: Channels = Channels {
    reasoning: "<|channel|>analysis<|message|>",
    content: "<|channel|>final<|message|>",
    role: "<|start|>assistant",
    ends: &["<|end|>", "<|call|>", "<|return|>"],
    tokens: &[],
    call: "to=functions.",
    start: "<|start|>",
    preamble: "<|start|>assistant<|channel|>commentary<|message|>",
    between: "<|end|><|start|>assistant",
};

pub const MUSE: Channels = Channels {
    reasoning: " to=self<|message|>",
    content: " to=user<|message|>",
    ends: &["<|eom|>", "<|eot|>"],
    call: "<atem:function_calls>",
    preamble: "<|start|>assistant to=user<|message|>",
    between: "<|eom|><|start|>assistant",
    ..HARMONY
};

pub const INKLING: Channels = Channels {
    reasoning: "<|message_model|><|content_thinking|>",
    content: "<|message_model|><|content_text|>",
    role: "",
    ends: &["<|end_message|>"],
    tokens: INKLING_KINDS,
    call: INKLING_CALL,
    start: INKLING_ROLE,
    preamble: "<|message_model|><|content_text|>",
    between: "<|end_message|>",
};

/// What a header says of its message.
#[derive(Clone, Copy, Default)]
pub struct Header<'a> {
    /// Whom it calls, if it is a call.
    pub tool: Option<&'a str>,
    pub is_reasoning: bool,
}

/// Takes the header of a message.
pub fn header<'a>(reader: &mut Reader<'a>, format: Format) -> Read<Header<'a>> {
    if format == Format::Inkling {
        return inkling(reader);
    }
    if !(reader.sees("<|")? || reader.sees("to=")?) {
        return Err(Stop::Malformed);
    }
    let is_short = reader.rest.len() <= LONGEST_NAME;
    let text = match reader.until("<|message|>") {
        // The answer ended inside a header, which says nothing.
        Err(Stop::Malformed) if is_short => "",
        text => text?,
    };
    // It may come before the channel or after it.
    let recipient = word_after(text, "to=");
    Ok(match format {
        Format::Harmony => Header {
            tool: recipient.map(|name| name.strip_prefix("functions.").unwrap_or(name)),
            is_reasoning: word_after(text, "<|channel|>") == Some("analysis"),
        },
        // A tool may have the name of a channel, so only the message shows a call.
        _ => Header {
            tool: if { *reader }.sees(MUSE.call)? { recipient } else { None },
            is_reasoning: recipient == Some("self"),
        },
    })
}

/// A role, perhaps a name, and the kind of content.
fn inkling<'a>(reader: &mut Reader<'a>) -> Read<Header<'a>> {
    let has_name = reader.eat(INKLING_ROLE)? && !reader.sees("<")? && !reader.rest.is_empty();
    let name = if has_name { reader.word(is_name_character)? } else { "" };
    for &kind in INKLING_KINDS {
        if reader.eat(kind)? {
            return Ok(Header {
                tool: (kind == INKLING_CALL).then_some(name),
                is_reasoning: kind == INKLING_THINKING,
            });
        }
    }
    // The answer may have ended inside the header.
    reader.rest.is_empty().then(Header::default).ok_or(Stop::Malformed)
}

fn word_after<'a>(header: &'a str, marker: &str) -> Option<&'a str> {
    header.split_once(marker)?.1.split(|c| !is_name_character(c)).next()
}
