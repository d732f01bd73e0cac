//! Divides a stream of text into reasoning, content and calls.

use super::calls::Calls;
use super::flow::{SPACE_BYTES, TextStream, find};
use super::open::OpenCall;
use super::reader::Reader;
use super::{Begun, Event, Reply, Thought};
use crate::{Decoder, Tokenizer};

const RESPONSE_TAGS: [&str; 2] = ["<response>", "</response>"];

#[derive(Clone, Copy, Debug)]
pub(super) enum State {
    /// Nothing but white space so far.
    Start,
    Reasoning,
    Content,
    /// What is pending starts with this marker, which is empty for a call or header that needs none.
    Call(&'static str),
    /// The same within the thinking, where it is a call only if the model has nothing more to say.
    Draft(&'static str),
    /// Inside a call whose opening has been sent.
    Open,
    /// After such a call, which others may follow.
    Between(Calls),
}

/// The bytes that have been dealt with, and the next state or `None` to wait.
pub(super) type Progress = (usize, Option<State>);

/// Reads one answer as it is generated.
///
/// However the text is divided among pushes, the events add up to the same reasoning, content and calls. No event
/// holds part of a marker. A call that is malformed or longer than [`CALL_BYTES`](crate::limits::CALL_BYTES) comes
/// as content, and one that is [cut off](Self::cut_off) is left out.
/// Time is linear in the text, and no more than one call is held back.
#[derive(Clone, Debug)]
pub struct ReplyParser {
    pub(super) reply: Reply,
    pub(super) decoder: Decoder,
    state: State,
    /// The markers that interrupt content.
    markers: Vec<&'static str>,
    /// The marker that ends the thinking, and those that may start a call in it.
    pub(super) thinking_markers: Vec<&'static str>,
    pub(super) strict: bool,
    pub(super) reports_broken: bool,
    pub(super) streams: bool,
    pub(super) open: Option<OpenCall>,
    /// The answer has ended before the model ended it.
    pub(super) is_cut_off: bool,
    /// Text that has arrived and is not yet understood.
    pub(super) pending: String,
    /// The bytes that attempts to read the current call have covered.
    pub(super) effort: usize,
    reasoning: TextStream,
    pub(super) content: TextStream,
    pub(super) events: Vec<Event>,
}

impl ReplyParser {
    pub(super) fn new(reply: Reply) -> Self {
        let channels = reply.style.format.channels();
        let starts = reply.style.format.markers()[0].iter().copied().chain(reply.style.format.lead());
        let mut markers = Vec::from_iter(starts.filter(|_| !reply.tools.is_empty()));
        let close = reply.style.thinking.map(|thinking| thinking.close);
        let thinking_markers = close.into_iter().chain(markers.iter().copied()).collect();
        markers.extend(channels.iter().flat_map(|channels| channels.ends));
        markers.extend(RESPONSE_TAGS.iter().filter(|_| reply.tagged));
        let state = match &reply.begun {
            Begun::Reasoning { .. } => State::Reasoning,
            _ if !reply.said().is_empty() => State::Content,
            _ if channels.is_some() => State::Call(""),
            _ => State::Start,
        };
        let has_thought = matches!(reply.begun, Begun::Reasoning { has_text: true });
        Self {
            reasoning: TextStream { after_marker: !has_thought, begun: has_thought, ..TextStream::default() },
            content: TextStream { begun: !reply.said().is_empty(), ..TextStream::default() },
            reply,
            decoder: Decoder::new(false),
            state,
            markers,
            thinking_markers,
            strict: false,
            reports_broken: false,
            streams: false,
            open: None,
            is_cut_off: false,
            pending: String::new(),
            effort: 0,
            events: Vec::new(),
        }
    }

    /// This parser, with a malformed call coming as [`Event::BrokenCall`] and not as content.
    #[must_use]
    pub fn strict(self) -> Self {
        Self { strict: true, ..self }
    }

    /// The same, but only for one that gets as far as a brace or a tool's name after its marker.
    #[must_use]
    pub fn reporting_broken_calls(self) -> Self {
        Self { reports_broken: true, ..self }
    }

    /// This parser, with a call's [opening](Event::CallOpened) and [arguments](Event::CallArguments) sent ahead of the
    /// whole call wherever the text can be nothing but a call to one of the tools. Use [`allows`](Self::allows) to keep
    /// such a call well formed. A [strict](Self::strict) parser sends a call to a strict function only whole.
    #[must_use]
    pub fn streaming(self) -> Self {
        Self { streams: true, ..self }
    }

    /// Whether the text so far ends inside a character, or in what may become a marker.
    pub fn is_inside_marker(&self) -> bool {
        let waits = !self.pending.is_empty() && !matches!(self.state, State::Draft(_));
        waits || !self.decoder.unfinished().is_empty()
    }

    /// Whether the next text would be reasoning.
    pub fn is_thinking(&self) -> bool {
        let Some(thinking) = self.reply.style.thinking else { return false };
        match self.state {
            State::Start => thinking.state == Thought::Open,
            State::Reasoning => true,
            State::Draft(_) => !self.pending.trim_end().ends_with(thinking.close),
            _ => false,
        }
    }

    /// Forgets what is held back, and reads what comes next as the start of the answer after any thinking.
    pub fn restart(&mut self) {
        self.pending.clear();
        self.open = None;
        self.decoder.finish();
        self.content.pause();
        self.state = self.answer();
        self.effort = 0;
    }

    /// Decodes and reads a token. Unlike a [`Decoder`], this sees the markers that are control tokens. Other control
    /// tokens print nothing.
    pub fn push_token(&mut self, tokenizer: &Tokenizer, token: u32) -> Vec<Event> {
        let text = self.decoder.push_bytes(self.bytes_of(tokenizer, token));
        self.push(&text)
    }

    pub(super) fn bytes_of<'a>(&self, tokenizer: &'a Tokenizer, token: u32) -> &'a [u8] {
        let marker = tokenizer.marker(token).filter(|marker| self.needs(marker));
        marker.map_or(tokenizer.piece(token), str::as_bytes)
    }

    fn needs(&self, marker: &str) -> bool {
        let Reply { style, tools, .. } = &self.reply;
        // DeepSeek's token is only a part of each tag.
        let is_in_calls = || style.format.markers()[1].iter().any(|own| own.contains(marker));
        self.markers.contains(&marker)
            || (!tools.is_empty() && is_in_calls())
            || style.format.channels().is_some_and(|channels| channels.tokens.contains(&marker))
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

    /// As [`finish`](Self::finish), for an answer that the model would have gone on with. A call in its thinking
    /// stays thinking, and any other that is not whole is left out.
    pub fn cut_off(&mut self) -> Vec<Event> {
        self.is_cut_off = true;
        self.finish()
    }

    fn advance(&mut self, ended: bool) {
        let mut pending = std::mem::take(&mut self.pending);
        let mut rest = pending.as_str();
        while !rest.is_empty() || self.is_in_call() {
            let (taken, next) = match self.state {
                State::Start => self.start(rest, ended),
                State::Reasoning => self.think(rest, ended),
                State::Content => self.speak(rest, ended),
                State::Call(marker) => self.call(marker, None, rest, ended),
                State::Open => self.stream(rest, ended),
                State::Between(calls) => self.call("", Some(calls), rest, ended),
                State::Draft(marker) => self.draft(marker, rest, ended),
            };
            rest = &rest[taken..];
            let Some(next) = next else { break };
            self.state = next;
            self.effort = 0;
        }
        let taken = pending.len() - rest.len();
        if taken > 0 {
            pending.drain(..taken);
        }
        self.pending = pending;
    }

    /// The state in which content begins.
    pub(super) fn answer(&self) -> State {
        match self.reply.style.format {
            format if format.channels().is_some() => State::Call(""),
            format if format.starts_unmarked() && !self.reply.tools.is_empty() => State::Call(""),
            _ => State::Content,
        }
    }

    fn start(&mut self, text: &str, ended: bool) -> Progress {
        let Some(thinking) = self.reply.style.thinking else { return (0, Some(self.answer())) };
        let mut reader = Reader { rest: text, ended };
        match (text.len() - text.trim_start().len() <= SPACE_BYTES).then(|| reader.eat(thinking.open)) {
            Some(Ok(true)) => (text.len() - reader.rest.len(), Some(State::Reasoning)),
            Some(Err(_)) => (0, None),
            _ if thinking.state == Thought::Open => (0, Some(State::Reasoning)),
            _ => (0, Some(self.answer())),
        }
    }

    fn think(&mut self, text: &str, ended: bool) -> Progress {
        let (before, marker) = find(text, &self.thinking_markers, ended);
        self.reason(before);
        let Some(marker) = marker else { return (before.len(), None) };
        if marker != self.thinking_markers[0] {
            return (before.len(), Some(State::Draft(marker)));
        }
        self.reasoning.pause();
        self.content.pause();
        (before.len() + marker.len(), Some(self.answer()))
    }

    fn speak(&mut self, text: &str, ended: bool) -> Progress {
        let (before, marker) = find(text, &self.markers, ended && !self.is_cut_off);
        let rest = &text[before.len()..];
        if self.is_cut_off && marker.is_none() {
            // The start of a marker is left out with its call, unless it is too little to tell from text.
            let is_text = rest.len() == 1 || rest.starts_with(char::is_alphabetic);
            self.say(if is_text { text } else { before });
            return (text.len(), None);
        }
        self.say(before);
        let ends = self.reply.style.format.channels().map_or(&[][..], |channels| channels.ends);
        let next = match marker {
            None => return (before.len(), None),
            Some(marker) if RESPONSE_TAGS.contains(&marker) => State::Content,
            Some(marker) if ends.contains(&marker) => State::Call(""),
            Some(marker) => return (before.len(), Some(State::Call(marker))),
        };
        self.content.pause();
        (before.len() + marker.map_or(0, str::len), Some(next))
    }

    pub(super) fn reason(&mut self, text: &str) {
        let ready = self.reasoning.pass(text, true);
        self.emit(Event::Reasoning(ready));
    }

    pub(super) fn say(&mut self, text: &str) {
        let ready = self.content.pass(text, !self.markers.is_empty());
        self.emit(Event::Content(ready));
    }

    pub(super) fn emit(&mut self, event: Event) {
        match (self.events.last_mut(), &event) {
            (_, Event::Content(text) | Event::Reasoning(text) | Event::CallArguments(text))
                if text.is_empty() => {}
            (Some(Event::Content(last)), Event::Content(text))
            | (Some(Event::Reasoning(last)), Event::Reasoning(text)) => {
                *last += text;
            }
            _ => self.events.push(event),
        }
    }
}
