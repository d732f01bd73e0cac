//! Text that may be calls. It is held back, and read again from its start, until that is known.

use super::calls::{self, Call, Calls, Evidence, Found};
use super::flow::find;
use super::parser::{Progress, ReplyParser, State};
use super::reader::{Read, Reader, Stop, is_name_character};
use super::{Event, Tool, ToolCall};
use crate::limits;

/// How far an attempt has come.
enum Reached {
    Message { is_reasoning: bool },
    Opening(Call, Calls),
    End,
}

/// What an attempt has seen on its way.
#[derive(Default)]
struct Seen {
    calls: Option<Calls>,
    whole: Vec<ToolCall>,
}

impl ReplyParser {
    /// `all` starts with `marker`, or else follows one of the `earlier` calls.
    pub(super) fn call(&mut self, marker: &str, earlier: Option<Calls>, all: &str, ended: bool) -> Progress {
        // Small models miscount the braces that end a call.
        if let Some((calls, rest)) = earlier.zip(all.trim_start().strip_prefix('}')) {
            return (all.len() - rest.len(), Some(State::Between(calls)));
        }
        let Some(mut reader) = self.attempt(all, ended) else { return (0, None) };
        let text = reader.rest;
        if self.is_cut_off
            && let Some(whole) = self.before_cut(marker, earlier, text)
        {
            self.send(whole);
            return (all.len(), Some(State::Content));
        }
        let mut seen = Seen { calls: earlier, ..Seen::default() };
        let reached = self.read_calls(&mut reader, marker, |tool| self.opens(tool), &mut seen);
        let taken = text.len() - reader.rest.len();
        // What went wrong is only the end of calls that have been sent.
        let is_left_over =
            earlier.is_some() && seen.whole.is_empty() && seen.calls.is_some_and(|calls| calls.is_between);
        let next = match reached {
            Ok(Reached::Message { is_reasoning: true }) => State::Reasoning,
            Ok(Reached::Message { is_reasoning: false }) => State::Content,
            Ok(Reached::Opening(call, calls)) => {
                self.send(seen.whole);
                self.open_call(call, calls)
            }
            Ok(Reached::End) => {
                self.send(seen.whole);
                self.answer()
            }
            Err(Stop::Incomplete) if text.len() == all.len() => return (0, None),
            Err(Stop::Incomplete) => {
                self.say(text);
                return (text.len(), Some(State::Content));
            }
            Err(Stop::Malformed) => {
                let is_meant = !is_left_over && (earlier.is_some() || self.is_meant(marker, &text[..taken]));
                if is_meant && !self.is_cut_off && self.reports(&text[..taken]) {
                    self.events.push(Event::BrokenCall(text[..taken].into()));
                } else {
                    self.say(&text[..taken]);
                }
                State::Content
            }
        };
        (taken, Some(next))
    }

    /// If `text` is calls that have been cut off, those that were whole.
    fn before_cut(&self, marker: &str, earlier: Option<Calls>, text: &str) -> Option<Vec<ToolCall>> {
        let mut seen = Seen { calls: earlier, ..Seen::default() };
        let reached = self.read_calls(&mut Reader { rest: text, ended: false }, marker, |_| false, &mut seen);
        // Some calls begin with a tool's name, which alone is a word like any other.
        let is_word = text.trim().trim_start_matches('[').chars().all(is_name_character);
        if !matches!(reached, Err(Stop::Incomplete)) || (is_word && earlier.is_none()) {
            return None;
        }
        seen.whole.retain(|_| seen.calls.is_some_and(|calls| calls.evidence != Evidence::Ending));
        Some(seen.whole)
    }

    fn send(&mut self, whole: Vec<ToolCall>) {
        self.events.extend(whole.into_iter().map(Event::ToolCall));
        self.content.pause();
    }

    /// A strict parser's caller checks a call against its schema before any of it is passed on.
    fn opens(&self, tool: &Tool) -> bool {
        self.streams && !(self.strict && tool.strict && tool.custom.is_none())
    }

    /// `all` starts with `marker`, within the thinking.
    pub(super) fn draft(&mut self, marker: &str, all: &str, ended: bool) -> Progress {
        let close = self.thinking_markers[0];
        // The end of the thinking is noticed at once, however long the draft.
        if all.ends_with(close) {
            self.effort = 0;
        }
        let Some(mut reader) = self.attempt(all, ended) else { return (0, None) };
        let text = reader.rest;
        let calls = self.read_drafts(&mut reader, marker);
        let taken = text.len() - if calls == Err(Stop::Incomplete) { 0 } else { reader.rest.len() };
        // No call reaches past the end of the thinking.
        let (thought, end) = find(&text[..taken], &[close], false);
        let verdict = calls.and_then(|calls| {
            reader.eat(close)?;
            match reader.rest.trim_start() {
                "" if !reader.ended => Err(Stop::Incomplete),
                "" if !self.is_cut_off => Ok(calls),
                _ => Err(Stop::Malformed),
            }
        });
        match verdict {
            Ok(calls) if end.is_none() => {
                self.events.extend(calls.into_iter().map(Event::ToolCall));
                (text.len(), Some(State::Content))
            }
            Err(Stop::Incomplete) if end.is_none() && text.len() == all.len() => (0, None),
            _ => {
                let thought = &text[..thought.len().max(marker.len())];
                self.reason(thought);
                (thought.len(), Some(State::Reasoning))
            }
        }
    }

    /// A reader for as much of `all` as a call may take, or `None` to wait for more.
    fn attempt<'a>(&mut self, all: &'a str, ended: bool) -> Option<Reader<'a>> {
        let text = &all[..all.floor_char_boundary(limits::CALL_BYTES)];
        let too_long = text.len() < all.len();
        (ended || too_long || self.may_attempt(text))
            .then_some(Reader { rest: text, ended: ended && !too_long })
    }

    /// Every attempt starts over, so a long text is tried only as often as keeps the total linear.
    pub(super) fn may_attempt(&mut self, text: &str) -> bool {
        let may = self.effort <= (1 << 16) + 16 * text.len();
        self.effort += if may { text.len() } else { 0 };
        may
    }

    /// `reader` is at `marker`, unless calls have been `seen` already.
    fn read_calls(
        &self,
        reader: &mut Reader<'_>,
        marker: &str,
        opens: impl Fn(&Tool) -> bool,
        seen: &mut Seen,
    ) -> Read<Reached> {
        let found = seen
            .calls
            .map_or_else(|| calls::begin(reader, &self.reply, marker), |calls| Ok(Found::Calls(calls)));
        let calls = match found? {
            Found::Calls(calls) => seen.calls.insert(calls),
            Found::Message { is_reasoning } => return Ok(Reached::Message { is_reasoning }),
        };
        let opened = calls.read(reader, &self.reply, opens, &mut seen.whole)?;
        Ok(opened.map_or(Reached::End, |call| Reached::Opening(call, *calls)))
    }

    /// Reads calls to tools that are offered, for as long as one follows another.
    fn read_drafts<'a>(&'a self, reader: &mut Reader<'_>, mut marker: &'a str) -> Read<Vec<ToolCall>> {
        let mut all = Vec::new();
        loop {
            let mut seen = Seen::default();
            let has_ended = matches!(self.read_calls(reader, marker, |_| false, &mut seen)?, Reached::End);
            if !has_ended || seen.whole.iter().any(|call| self.reply.tool(&call.name).is_none()) {
                return Err(Stop::Malformed);
            }
            all.extend(seen.whole);
            let mut starts = self.thinking_markers[1..].iter();
            let next =
                starts.find_map(|&start| reader.sees(start).map(|sees| sees.then_some(start)).transpose());
            let Some(next) = next.transpose()? else { return Ok(all) };
            marker = next;
        }
    }

    /// Whether `text`, a malformed call, comes as such. A marker alone may be one that the model only talks about.
    fn reports(&self, text: &str) -> bool {
        self.strict
            || (self.reports_broken && (text.contains('{') || self.reply.tool_named_in(text).is_some()))
    }

    /// Whether `text`, which starts with `marker`, can only have been meant as a call.
    fn is_meant(&self, marker: &str, text: &str) -> bool {
        let format = self.reply.style.format;
        match format.channels() {
            Some(channels) => text.starts_with(['<', ' ']) && text.contains(channels.call),
            None => format.markers()[0].contains(&marker),
        }
    }
}
