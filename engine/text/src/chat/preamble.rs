//! What the assistant says before its calls, for templates that leave that out or refuse it.
//!
//! The text is taken from its message, and a mark is put on the name of the first call. Once the template has run, the
//! text goes in front of the call that has the mark, which is where the model wrote it.

use plimsoll_jinja::{Origin, Rendered};

use super::capabilities::{Capabilities, NextTurn};
use super::entry::{Entry, Text, own};
use crate::reply::Format;

/// A mark is a number between two of these. It counts only if it has the template's origin, so no message can spell one.
const FENCE: &str = "@@";
/// How far before its name a call may start.
const REACH: usize = 256;

/// The messages without the preambles that the template would not keep, and those preambles by their marks' numbers.
pub fn set_aside(entries: Vec<Entry>, caps: &Capabilities) -> (Vec<Entry>, Vec<Text>) {
    let mut kept = Vec::new();
    let mut preambles = Vec::new();
    let mut next_turn = NextTurn::Nothing;
    for mut entry in entries.into_iter().rev() {
        let is_kept = caps.keeps_preamble[next_turn as usize]
            && (caps.keeps_preamble_with_reasoning || entry.reasoning().is_none());
        if entry.role == "assistant" {
            next_turn = next_turn.max(if entry.calls.is_empty() { NextTurn::Answer } else { NextTurn::Call });
        }
        if is_kept || entry.calls.is_empty() || !entry.has_text() {
            kept.push(entry);
        } else if caps.has_place_for_preamble {
            entry.mark = Some(format!("{FENCE}{}{FENCE}", preambles.len()));
            preambles.push(entry.take_text());
            kept.push(entry);
        } else {
            let said = Entry::new("assistant", entry.take_text());
            kept.extend([entry, said]);
        }
    }
    kept.reverse();
    (kept, preambles)
}

/// Removes the marks, and puts each of `preambles` before the first call that had its own.
pub fn insert(rendered: Rendered, mut preambles: Vec<Text>, format: Format) -> Rendered {
    if preambles.is_empty() {
        return rendered;
    }
    let (start, before, after) = match format.channels() {
        Some(channels) => (channels.start, channels.preamble, channels.ends[0]),
        None if format == Format::Llama => ("{", "", "\n\n"),
        None => (format.markers()[0][0], "", ""),
    };
    let Rendered { text, origins } = &rendered;
    let mut whole = Rendered { text: String::new(), origins: Vec::new() };
    let copy = |whole: &mut Rendered, from: usize, to: usize| {
        whole.text += &text[from..to];
        whole.origins.extend(&origins[from..to]);
    };
    let mut done = 0;
    for (at, _) in text.match_indices(FENCE) {
        let Some((number, end)) = mark_at(&rendered, at).filter(|_| at >= done) else { continue };
        let earliest = text.ceil_char_boundary(at.saturating_sub(REACH)).max(done);
        if let (Some(offset), Some(preamble)) = (text[earliest..at].rfind(start), preambles.get_mut(number))
            && !preamble.is_empty()
        {
            copy(&mut whole, done, earliest + offset);
            done = earliest + offset;
            for (part, origin) in [own(before)].into_iter().chain(preamble.drain(..)).chain([own(after)]) {
                whole.text += &part;
                whole.origins.resize(whole.text.len(), origin);
            }
        }
        copy(&mut whole, done, at);
        done = end;
    }
    copy(&mut whole, done, text.len());
    whole
}

/// The number of the mark that starts `at` this byte, and where it ends.
fn mark_at(Rendered { text, origins }: &Rendered, at: usize) -> Option<(usize, usize)> {
    let rest = &text[at + FENCE.len()..];
    let after = rest.trim_start_matches(|c: char| c.is_ascii_digit());
    let end = text.len() - after.strip_prefix(FENCE)?.len();
    let number = rest[..rest.len() - after.len()].parse().ok()?;
    origins[at..end].iter().all(|&origin| origin == Origin::Template).then_some((number, end))
}
