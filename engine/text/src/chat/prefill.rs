//! A last message that the model goes on with.
//!
//! Its text is added to the prompt here and not by the template, which would trim it and end the turn.

use plimsoll_jinja::{Origin, Rendered};
use serde_json::Value;

use super::Compiled;
use super::images::{flatten, is_any_image};
use super::request::{Request, Turn};
use crate::reply::{Begun, own_suffix};
use crate::{Error, Thinking};

/// Stands for the text, to show where the template puts it.
const MARK: &str = "PLIMSOLL_CONTINUES_HERE";

impl Compiled {
    /// `request` ends with an answer that has no calls.
    pub(super) fn render_continued(&self, mut request: Request) -> Result<(Rendered, Begun), Error> {
        let mut last = request.turns.pop().unwrap_or_else(|| Turn::new("assistant", Value::Null));
        let content = match std::mem::replace(&mut last.content, MARK.into()) {
            Value::String(text) => text,
            Value::Array(parts) if parts.iter().any(is_any_image) => {
                let field = format!("messages[{}].content", request.turns.len());
                return Err(Error::invalid(field, "cannot be continued, since it has an image"));
            }
            Value::Array(parts) => flatten(&parts, Origin::Model).into_iter().map(|(text, _)| text).collect(),
            _ => String::new(),
        };
        let thinking = self.style.thinking;

        // A client that knows the model may spell the markers itself.
        let start = content.trim_start();
        let spelled = thinking.filter(|_| self.style.format.channels().is_none()).and_then(|thinking| {
            let rest =
                start.strip_prefix(thinking.open).or(start.starts_with(thinking.close).then_some(start));
            Some((thinking, rest?))
        });
        if let Some((thinking, rest)) = spelled {
            let mut rendered = self.open_thinking(request, thinking)?;
            if !start.starts_with(thinking.close) {
                let end = rendered.text.trim_end().len();
                truncate(&mut rendered, end);
            }
            let parts = rest.split_once(thinking.close);
            push(&mut rendered, parts.map_or(rest, |(thought, _)| thought), Origin::Model);
            let Some((_, said)) = parts else {
                return Ok((rendered, Begun::Reasoning { has_text: !rest.trim().is_empty() }));
            };
            push(&mut rendered, thinking.close, Origin::Template);
            push(&mut rendered, said, Origin::Model);
            return Ok((rendered, Begun::Content(said.trim_start().into())));
        }
        if !content.is_empty() {
            let mut rendered = self.open_content(request, last)?;
            push(&mut rendered, &content, Origin::Model);
            return Ok((rendered, Begun::Content(content.into())));
        }
        let reasoning = last.others.get("reasoning_content").and_then(Value::as_str);
        let Some((thinking, reasoning)) = thinking.zip(reasoning.filter(|text| !text.is_empty())) else {
            return Ok((self.open_turn(request)?, Begun::Nothing));
        };
        let mut rendered = self.open_thinking(request, thinking)?;
        push(&mut rendered, reasoning, Origin::Model);
        Ok((rendered, Begun::Reasoning { has_text: true }))
    }

    fn open_turn(&self, mut request: Request) -> Result<Rendered, Error> {
        if request.turns.is_empty() {
            request.turns.push(Turn::new("user", "".into()));
        }
        request.add_generation_prompt = true;
        self.render(&request)
    }

    /// A prompt that ends inside an empty block of thinking, even if the template would close that.
    fn open_thinking(&self, request: Request, thinking: Thinking) -> Result<Rendered, Error> {
        let mut rendered = self.open_turn(request)?;
        if let Some(at) = self.style.format.closed_thinking(&rendered, thinking.close) {
            truncate(&mut rendered, at);
        }
        if own_suffix(&rendered, thinking.open).is_none() {
            push(&mut rendered, thinking.open, Origin::Template);
            let has_own_line = !(thinking.open.ends_with("|>") || thinking.open.ends_with(']'));
            push(&mut rendered, if has_own_line { "\n" } else { "" }, Origin::Template);
        }
        Ok(rendered)
    }

    /// A prompt that ends where the text of `last` begins.
    fn open_content(&self, mut request: Request, last: Turn) -> Result<Rendered, Error> {
        request.turns.push(last);
        request.add_generation_prompt = false;
        let mut rendered = self.render(&request)?;
        match rendered.text.rfind(MARK).filter(|&at| rendered.origins[at] == Origin::Model) {
            Some(at) => truncate(&mut rendered, at),
            None => {
                drop(rendered);
                request.turns.pop();
                rendered = self.open_turn(request)?;
                push(&mut rendered, self.style.format.content_prefix(), Origin::Template);
            }
        }
        if let Some(thinking) =
            self.style.thinking.filter(|block| own_suffix(&rendered, block.open).is_some())
        {
            push(&mut rendered, thinking.close, Origin::Template);
        }
        Ok(rendered)
    }
}

fn push(Rendered { text, origins }: &mut Rendered, more: &str, origin: Origin) {
    *text += more;
    origins.resize(text.len(), origin);
}

fn truncate(Rendered { text, origins }: &mut Rendered, length: usize) {
    text.truncate(length);
    origins.truncate(length);
}
