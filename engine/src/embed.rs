//! A text's embedding, from the model's final states.

use std::ops::Range;

use plimsoll_gguf::Gguf;
use plimsoll_model::{Pooling, Side};
use plimsoll_placement::Settings;

use crate::program::Extras;
use crate::{Engine, Error, Feed, Logits, Result};

/// The longest input of an encoder where neither its context nor its step is stated.
const USUAL_INPUT: u32 = 8192;
/// The output that has the final states of the tokens with logits, and an encoder's that has every token's.
const STATE: usize = 1;
const ALL_STATES: usize = 2;
/// The states that are on the heap at once.
const READ_ROWS: usize = 64;

/// An encoder reads its input in one step, so an unstated step is as long as the context.
pub(crate) fn plan_for(file: &Gguf, settings: &mut Settings) {
    let usual = plimsoll_estimate::summary(file).context_length.min(USUAL_INPUT);
    let context = settings.context.filter(|&context| context > 0).unwrap_or(usual);
    let step = *settings.ubatch.get_or_insert(context.clamp(1, plimsoll_backend_api::Limits::MAX));
    settings.batch.get_or_insert(step);
    // Nothing is kept from one input to the next.
    settings.workload.most_context.get_or_insert(step);
}

impl Engine {
    /// The embedding of a text, of unit length. The sequence is emptied before and after.
    ///
    /// It is the final state of the last token, unless the file asks for the mean or for the first. An
    /// [encoder](Self::is_encoder) takes no more tokens than the plan's `ubatch`.
    pub fn embed(&mut self, sequence: u32, tokens: &[u32]) -> Result<Vec<f32>> {
        if self.pooling == Pooling::Rank {
            return Err(Error::Input(
                "this model's pooling_type is that of a reranker, so it gives no embeddings".into(),
            ));
        }
        self.truncate(sequence, 0)?;
        self.check_room(sequence, tokens)?;
        let sum = if self.is_encoder() { self.encode(sequence, tokens) } else { self.pool(sequence, tokens) };
        self.truncate(sequence, 0)?;
        let sum = sum?;
        let length = sum.iter().map(|x| x * x).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
        if length.is_finite() { Ok(sum.iter().map(|x| x / length).collect()) } else { Err(Error::NotFinite) }
    }

    /// The tokens whose final states count, in a text of `len`.
    fn pooled(&self, len: usize) -> Range<usize> {
        match self.pooling {
            Pooling::Mean => 0..len,
            Pooling::First => 0..1,
            _ => len - 1..len,
        }
    }

    /// The sum of the final states that count.
    fn pool(&mut self, sequence: u32, tokens: &[u32]) -> Result<Vec<f32>> {
        let counted = self.pooled(tokens.len());
        let unread = tokens[..counted.start].chunks(self.model.limits.tokens as usize);
        let read = tokens[counted].chunks(self.model.limits.outputs as usize);
        let mut sum = vec![0.0; self.model.results[STATE].1];
        for (part, logits) in
            unread.map(|part| (part, Logits::None)).chain(read.map(|part| (part, Logits::All)))
        {
            let feed = Feed { sequence, tokens: part, logits };
            self.expect(sequence, tokens.len());
            self.step(&[feed])?;
            self.add_rows(STATE, 0..feed.rows(), &mut sum)?;
        }
        Ok(sum)
    }

    /// The same for an encoder, in which every token sees every other.
    fn encode(&mut self, sequence: u32, tokens: &[u32]) -> Result<Vec<f32>> {
        let (len, most) = (tokens.len(), self.model.limits.tokens);
        if len > most as usize {
            return Err(Error::Input(format!(
                "this model reads an input in one step, and {len} tokens do not fit in a step of {most}; raise -ub"
            )));
        }
        let extras = Extras { sides: &[(Side::Ahead, &vec![len as f32; len])], ..Extras::default() };
        self.model.step(
            &mut self.loaded.runner,
            &[Feed { sequence, tokens, logits: Logits::Last }],
            extras,
        )?;
        let mut sum = vec![0.0; self.model.results[ALL_STATES].1];
        self.add_rows(ALL_STATES, self.pooled(len), &mut sum)?;
        Ok(sum)
    }

    /// Adds some rows of one of the last step's results to `sum`.
    fn add_rows(&mut self, result: usize, rows: Range<usize>, sum: &mut [f32]) -> Result<()> {
        for first in rows.clone().step_by(READ_ROWS) {
            let mut states = vec![0f32; READ_ROWS.min(rows.end - first) * sum.len()];
            self.loaded
                .runner
                .devices
                .read(self.model.result(result, first), bytemuck::cast_slice_mut(&mut states))?;
            states
                .chunks(sum.len())
                .for_each(|state| sum.iter_mut().zip(state).for_each(|(sum, x)| *sum += x));
        }
        Ok(())
    }
}
