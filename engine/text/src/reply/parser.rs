//! Divides a stream of text into reasoning, content and calls.

use super::calls::{self, Found};
use super::format::{Format, HARMONY_ENDS};
use super::reader::{Reader, Stop};
use super::{Event, Reply, Thought};
use crate::{Decoder, Tokenizer, limits};

/// The most white space next to a marker that counts as belonging to the marker.
const SPACE_BYTES: usize = 256;
const RESPONSE_TAGS: [&str; 2] = ["<response>", "</response>"];

#[derive(Clone, Copy, Debug)]
enum State {
    /// Nothing but white space so far.
    Start,
    Reasoning,
    Content,
    /// What is pending starts with this marker, which is empty for a call or header that needs none.
    Call(&'static str),
}

/// One of the two kinds of text, without the white space that only sets it off from markers.
#[derive(Clone, Debug, Default)]
struct Flow {
    /// A marker came last, so white space is skipped.
    after_marker: bool,
    /// White space that is sent only if more text follows.
    held: String,
    begun: bool,
}

impl Flow {
    /// What can be sent, given `text`. With `hold`, white space at its end waits.
    fn pass(&mut self, text: &str, hold: bool) -> String {
        let text = if self.after_marker { text.trim_start() } else { text };
        if text.is_empty() {
            return String::new();
        }
        self.after_marker = false;
        self.begun = self.begun || !text.trim_start().is_empty();
        let mut ready = std::mem::take(&mut self.held) + text;
        if hold {
            let earliest = ready.ceil_char_boundary(ready.len().saturating_sub(SPACE_BYTES));
            self.held = ready.split_off(earliest + ready[earliest..].trim_end().len());
        }
        ready
    }

    /// Marks a break. If the text goes on later, some white space will be between its parts.
    fn pause(&mut self) {
        if !self.begun || self.held.is_empty() {
            self.held = if self.begun { "\n".into() } else { String::new() };
        }
        self.after_marker = true;
    }
}

/// Reads one answer as it is generated.
///
/// However the text is divided among pushes, the events add up to the same reasoning, content and calls. No event
/// holds part of a marker. A call that is malformed, cut off, or longer than [`limits::CALL_BYTES`] comes as content.
/// Time is linear in the text, and no more than one call is held back.
#[derive(Clone, Debug)]
pub struct ReplyParser {
    reply: Reply,
    decoder: Decoder,
    state: State,
    /// The markers that interrupt content.
    markers: Vec<&'static str>,
    /// Text that has arrived and is not yet understood.
    pending: String,
    /// The bytes that attempts to read the current call have covered.
    effort: usize,
    reasoning: Flow,
    content: Flow,
    events: Vec<Event>,
}

impl ReplyParser {
    pub(super) fn new(reply: Reply) -> Self {
        let is_harmony = reply.style.format == Format::Harmony;
        let mut markers = Vec::new();
        markers.extend(reply.style.format.markers()[0].iter().filter(|_| !reply.tools.is_empty()));
        markers.extend(HARMONY_ENDS.iter().filter(|_| is_harmony));
        markers.extend(RESPONSE_TAGS.iter().filter(|_| reply.tagged));
        Self {
            reply,
            decoder: Decoder::new(false),
            state: if is_harmony { State::Call("") } else { State::Start },
            markers,
            pending: String::new(),
            effort: 0,
            reasoning: Flow { after_marker: true, ..Flow::default() },
            content: Flow::default(),
            events: Vec::new(),
        }
    }

    /// Decodes and reads a token. Unlike a [`Decoder`], this sees the markers that are control tokens. Other control
    /// tokens print nothing.
    pub fn push_token(&mut self, tokenizer: &Tokenizer, token: u32) -> Vec<Event> {
        let marker = tokenizer.marker(token).filter(|marker| self.needs(marker));
        let text = self.decoder.push_bytes(marker.map_or(tokenizer.piece(token), str::as_bytes));
        self.push(&text)
    }

    fn needs(&self, marker: &str) -> bool {
        let Reply { style, tools, .. } = &self.reply;
        self.markers.contains(&marker)
            || (!tools.is_empty() && style.format.markers()[1].contains(&marker))
            || style
                .thinking
                .is_some_and(|thinking| thinking.open.starts_with(marker) || thinking.close == marker)
    }

    /// Reads text in which every marker is spelled out.
    pub fn push(&mut self, text: &str) -> Vec<Event> {
        self.pending += text;
        self.advance(false);
        std::mem::take(&mut self.events)
    }

    /// Ends the answer, and returns what was held back.
    pub fn finish(&mut self) -> Vec<Event> {
        self.pending += &self.decoder.finish();
        self.advance(true);
        let space = std::mem::take(&mut self.content.held);
        if !self.content.after_marker {
            self.emit(Event::Content(space));
        }
        std::mem::take(&mut self.events)
    }

    fn advance(&mut self, ended: bool) {
        let mut pending = std::mem::take(&mut self.pending);
        let mut rest = pending.as_str();
        while !rest.is_empty() {
            let (taken, next) = match self.state {
                State::Start => self.start(rest, ended),
                State::Reasoning => self.think(rest, ended),
                State::Content => self.speak(rest, ended),
                State::Call(marker) => self.call(marker, rest, ended),
            };
            rest = &rest[taken..];
            let Some(next) = next else { break };
            (self.state, self.effort) = (next, 0);
        }
        let taken = pending.len() - rest.len();
        if taken > 0 {
            pending.drain(..taken);
        }
        self.pending = pending;
    }

    /// The state in which content begins.
    fn answer(&self) -> State {
        match self.reply.style.format {
            Format::Harmony => State::Call(""),
            Format::Llama | Format::Phi if !self.reply.tools.is_empty() => State::Call(""),
            _ => State::Content,
        }
    }

    // Each of the next four returns the bytes that it has dealt with, and the next state or `None` to wait.

    fn start(&mut self, text: &str, ended: bool) -> (usize, Option<State>) {
        let Some(thinking) = self.reply.style.thinking else { return (0, Some(self.answer())) };
        let mut reader = Reader { rest: text, ended };
        match (text.len() - text.trim_start().len() <= SPACE_BYTES).then(|| reader.eat(thinking.open)) {
            Some(Ok(true)) => (text.len() - reader.rest.len(), Some(State::Reasoning)),
            Some(Err(_)) => (0, None),
            _ if thinking.state == Thought::Open => (0, Some(State::Reasoning)),
            _ => (0, Some(self.answer())),
        }
    }

    fn think(&mut self, text: &str, ended: bool) -> (usize, Option<State>) {
        let close = self.reply.style.thinking.map(|thinking| thinking.close);
        let (before, marker) = find(text, close.as_slice(), ended);
        let ready = self.reasoning.pass(before, true);
        self.emit(Event::Reasoning(ready));
        let Some(marker) = marker else { return (before.len(), None) };
        self.reasoning.pause();
        self.content.pause();
        (before.len() + marker.len(), Some(self.answer()))
    }

    fn speak(&mut self, text: &str, ended: bool) -> (usize, Option<State>) {
        let (before, marker) = find(text, &self.markers, ended);
        self.say(before);
        let next = match marker {
            None => return (before.len(), None),
            Some(marker) if RESPONSE_TAGS.contains(&marker) => State::Content,
            Some(marker) if HARMONY_ENDS.contains(&marker) => State::Call(""),
            Some(marker) => return (before.len(), Some(State::Call(marker))),
        };
        self.content.pause();
        (before.len() + marker.map_or(0, str::len), Some(next))
    }

    fn call(&mut self, marker: &str, all: &str, ended: bool) -> (usize, Option<State>) {
        let text = &all[..all.floor_char_boundary(limits::CALL_BYTES)];
        let too_long = text.len() < all.len();
        // Every attempt starts over, so a long call is tried only as often as keeps the total linear.
        if !ended && !too_long && self.effort > (1 << 16) + 16 * text.len() {
            return (0, None);
        }
        self.effort += text.len();
        let mut reader = Reader { rest: &text[marker.len()..], ended: ended && !too_long };
        let read = if marker.is_empty() { calls::unmarked } else { calls::marked };
        let found = read(&mut reader, &self.reply);
        let taken = text.len() - reader.rest.len();
        match found {
            Ok(Found::Header { is_reasoning }) => {
                (taken, Some(if is_reasoning { State::Reasoning } else { State::Content }))
            }
            Ok(Found::Calls(calls)) => {
                self.events.extend(calls.into_iter().map(Event::ToolCall));
                self.content.pause();
                (taken, Some(self.answer()))
            }
            Err(Stop::Incomplete) if !too_long => (0, None),
            Err(stop) => {
                let taken = if stop == Stop::Malformed { taken } else { text.len() };
                self.say(&text[..taken]);
                (taken, Some(State::Content))
            }
        }
    }

    fn say(&mut self, text: &str) {
        let ready = self.content.pass(text, !self.markers.is_empty());
        self.emit(Event::Content(ready));
    }

    fn emit(&mut self, event: Event) {
        match (self.events.last_mut(), &event) {
            (_, Event::Content(text) | Event::Reasoning(text)) if text.is_empty() => {}
            (Some(Event::Content(last)), Event::Content(text))
            | (Some(Event::Reasoning(last)), Event::Reasoning(text)) => {
                *last += text;
            }
            _ => self.events.push(event),
        }
    }
}

/// The text before the first of `markers`, and that marker. Without one, the text less any end that may become one.
fn find<'a>(text: &'a str, markers: &[&'static str], ended: bool) -> (&'a str, Option<&'static str>) {
    for (at, _) in text.match_indices(['<', '[']) {
        let (before, rest) = text.split_at(at);
        if let Some(marker) = markers.iter().find(|marker| rest.starts_with(**marker)) {
            return (before, Some(marker));
        }
        if !ended && markers.iter().any(|marker| marker.starts_with(rest)) {
            return (before, None);
        }
    }
    (text, None)
}
