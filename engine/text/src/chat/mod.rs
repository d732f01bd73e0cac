//! A conversation, laid out by the model's own Jinja template.

mod content;
mod jinja;
mod literal;
mod python;

use std::fmt;

use chrono::{DateTime, Local};
use minijinja::{Environment, Value, context};
use plimsoll_gguf::Header;

use crate::{Error, Tokenizer, limits};
use content::{Marking, Prompt};

const TEMPLATE: &str = "tokenizer.chat_template";

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks. Some templates spell a control token from it, so check one that comes from a stranger.
    pub role: String,
    /// What is said.
    pub content: String,
}

impl Message {
    /// A message in any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }

    /// Instructions for the model.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// What the model has said.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }
}

/// A compiled chat template. It owns its data, and can be shared between threads.
pub struct ChatTemplate {
    environment: Environment<'static>,
}

impl ChatTemplate {
    /// Compiles `tokenizer.chat_template`. `None` if the model has no template.
    pub fn from_header(header: &Header, tokenizer: &Tokenizer) -> Result<Option<Self>, Error> {
        let Some(source) = header.get::<&str>(TEMPLATE)?.filter(|source| !source.is_empty()) else {
            return Ok(None);
        };
        Error::check_limit(TEMPLATE, source.len(), limits::TEMPLATE_BYTES)?;
        let mut environment = jinja::compile(source)?;
        for (name, token) in [("bos_token", tokenizer.bos()), ("eos_token", tokenizer.eos())] {
            let text = token.map(|token| tokenizer.vocabulary.texts.get(token)).unwrap_or_default();
            environment.add_global(name, String::from_utf8_lossy(text).into_owned());
        }
        Ok(Some(Self { environment }))
    }

    /// The conversation as text, ending with the prompt for the model's next turn.
    ///
    /// The text does not say who wrote a control token, so use [`encode`](Self::encode) to get tokens.
    pub fn render(&self, messages: &[Message]) -> Result<String, Error> {
        self.render_at(messages, Local::now())
    }

    /// The tokens of [`render`](Self::render), except that control tokens typed in a message stay text.
    ///
    /// BOS is added if the model asks for it and the template has not written it. EOS is never added.
    pub fn encode(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>, Error> {
        let now = Local::now();
        let prompt = |marking| {
            let marked: Vec<_> =
                messages.iter().map(|message| content::mark(tokenizer, message, marking)).collect();
            self.render_at(&marked, now).map(|text| Prompt::new(tokenizer, &text))
        };
        // A template that joins or edits contents can assemble a control token that none of them holds. The
        // strict marking rules that out, but it also hides harmless tags such as `</think>` from the
        // template. So it serves as the check, and is used only when the check fails.
        let (light, strict) = (prompt(Marking::Tokens)?, prompt(Marking::FirstCharacters)?);
        let sound = light.reserved(tokenizer).eq(strict.reserved(tokenizer));
        let mut tokens = if sound { light } else { strict }.encode(tokenizer);
        if let Some(bos) = tokenizer.opening.filter(|bos| tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
        Ok(tokens)
    }

    fn render_at(&self, messages: &[Message], now: DateTime<Local>) -> Result<String, Error> {
        let messages = messages.iter().map(|message| {
            Value::from_iter([("role", message.role.as_str()), ("content", message.content.as_str())])
        });
        let variables = context! {
            messages => Value::from_iter(messages),
            add_generation_prompt => true,
            tools => (),
            documents => (),
            strftime_now => Value::from_function(move |format: &str| python::strftime(now, format)),
        };
        jinja::render(&self.environment, variables)
    }
}

impl fmt::Debug for ChatTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChatTemplate").finish_non_exhaustive()
    }
}
