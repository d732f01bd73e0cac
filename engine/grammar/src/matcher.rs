//! Follows one answer through its grammar.

use std::fmt;
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;

use crate::vocabulary::Vocabulary;
use crate::{Error, summary};

/// The state of one constrained answer. For each token, [`mask`](Self::mask) the logits, sample, and
/// [`accept`](Self::accept) the result.
pub struct Matcher {
    inner: llguidance::Matcher,
    ends: Arc<[u32]>,
    size: u32,
    /// An end token has been accepted.
    ended: bool,
}

impl Matcher {
    /// The error is the cause alone.
    pub(crate) fn new(vocabulary: &Vocabulary, lark: String) -> Result<Self, String> {
        let parser = vocabulary.factory.create_parser(TopLevelGrammar::from_lark(lark)).map_err(summary)?;
        let mut inner = llguidance::Matcher::new(Ok(parser));
        // Some faults show only once the grammar runs.
        inner.compute_mask().map_err(summary)?;
        Ok(Self { inner, ends: vocabulary.ends.clone(), size: vocabulary.size, ended: false })
    }

    /// Sets the logit of every token that may not come next to minus infinity. End tokens stay only where the answer
    /// may end, and entries past the vocabulary never do.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<(), Error> {
        let allowed = (!self.is_complete()).then(|| self.inner.compute_mask()).transpose().map_err(failed)?;
        let allows = |token| allowed.as_ref().is_some_and(|allowed| allowed.is_allowed(token));
        let may_end = allowed.is_none() || allows(self.size);
        let mut any = false;
        for (token, logit) in (0..).zip(logits) {
            if token < self.size && (allows(token) || (may_end && self.ends.contains(&token))) {
                any = true;
            } else {
                *logit = f32::NEG_INFINITY;
            }
        }
        if any { Ok(()) } else { Err(Error::Failed("no token can come next".into())) }
    }

    /// Moves past `token`. If that is [`Error::Rejected`], nothing has changed.
    pub fn accept(&mut self, token: u32) -> Result<(), Error> {
        if self.ends.contains(&token) && (self.is_complete() || self.inner.is_accepting().map_err(failed)?) {
            self.ended = true;
            return Ok(());
        }
        if self.is_complete()
            || token >= self.size
            || self.inner.validate_tokens(&[token]).map_err(failed)? == 0
        {
            return Err(Error::Rejected(token));
        }
        self.inner.consume_token(token).map_err(failed)
    }

    /// Whether the answer is whole, and nothing but an end token can follow.
    pub fn is_complete(&self) -> bool {
        self.ended || (self.inner.is_stopped() && !self.inner.is_error())
    }
}

fn failed(error: impl fmt::Display) -> Error {
    Error::Failed(summary(error))
}

impl fmt::Debug for Matcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Matcher").field("complete", &self.is_complete()).finish_non_exhaustive()
    }
}
