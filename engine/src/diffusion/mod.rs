//! Diffusion models. Each step reads a whole text and keeps nothing, so any number of answers can take turns.

mod canvas;
mod masked;

use plimsoll_gguf::Gguf;
use plimsoll_model::{Diffusion, Side};
use plimsoll_placement::Workload;

use crate::files::File;
use crate::program::Extras;
use crate::schedule::Runner;
use crate::{Engine, Error, Feed, Logits, Result, Sampling};
use canvas::Redrawing;
use masked::Unmasking;

/// The context where nothing says how long the text will be.
const USUAL_CONTEXT: u32 = 2048;
/// The tokens of an answer that has no limit.
const USUAL_ANSWER: u32 = 256;
/// The masks among which a step chooses.
const USUAL_BLOCK: u32 = 32;

/// Settles an unstated context, since the scratch of a diffusion model's steps depends on it.
pub(crate) fn plan_for(file: &Gguf, workload: &mut Workload) {
    let canvas = file.header().get::<u32>("diffusion.canvas_length").ok().flatten();
    let trained = plimsoll_estimate::summary(file).context_length;
    let least = workload.least_context.unwrap_or(0);
    let wanted = match workload.most_context {
        Some(most) => {
            let answer = most.saturating_sub(least).checked_next_multiple_of(canvas.unwrap_or(1));
            least.saturating_add(answer.unwrap_or(USUAL_ANSWER))
        }
        None => USUAL_CONTEXT.max(least.saturating_add(USUAL_ANSWER)),
    };
    let context = Some(wanted.min(trained).max(least).clamp(1, plimsoll_backend_api::Limits::MAX));
    (workload.diffusion, workload.most_context) = (true, context);
    workload.outputs = workload.outputs.max(canvas.or(Some(USUAL_BLOCK)));
}

/// What one step of a diffusion model reads.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Pass<'a> {
    /// The whole text.
    pub tokens: &'a [u32],
    /// Where DiffusionGemma's canvas starts. Other models have none.
    pub canvas: usize,
    /// For the canvas's first tokens, the probabilities that the step before gave to some ids there.
    pub expected: &'a [Vec<(u32, f32)>],
    /// The positions whose logits are wanted.
    pub rows: &'a [u32],
}

impl<'a> Pass<'a> {
    /// A pass over `tokens` with no prompt before its canvas, and nothing expected.
    pub fn new(tokens: &'a [u32], rows: &'a [u32]) -> Self {
        Self { tokens, canvas: 0, expected: &[], rows }
    }
}

/// Shows each row of a pass's logits to its second argument.
type Predict<'a> = dyn FnMut(Pass<'_>, &mut dyn FnMut(&[f32])) -> Result<()> + 'a;

impl Engine {
    /// Whether it is a diffusion model, which generates through a [`Denoiser`] and takes no [`step`](Self::step).
    pub fn is_diffusion(&self) -> bool {
        self.diffusion.is_some()
    }

    /// Runs a diffusion model, and shows `visit` each row that is wanted. It runs again for each further lot of
    /// as many rows as the plan gives at once.
    pub fn predict<E: From<Error>>(
        &mut self,
        pass: Pass<'_>,
        mut visit: impl FnMut(&[f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        self.run_pass(pass, |engine, row| visit(engine.logits(row)?))
    }

    /// `visit` gets each row's index in the last step.
    fn run_pass<E: From<Error>>(
        &mut self,
        pass: Pass<'_>,
        mut visit: impl FnMut(&mut Self, usize) -> Result<(), E>,
    ) -> Result<(), E> {
        self.feed_pass(pass)?;
        for rows in pass.rows.chunks(self.model.limits.outputs as usize) {
            let feed = Feed { sequence: 0, tokens: pass.tokens, logits: Logits::None };
            let outcome =
                self.model.step(&mut self.loaded.runner, &[feed], Extras { rows, ..Extras::default() });
            self.truncate(0, 0).and(outcome)?;
            (0..rows.len()).try_for_each(|row| visit(self, row))?;
        }
        Ok(())
    }

    /// Where the canvas starts in a text that ends with a whole one.
    pub(crate) fn last_canvas(&self, len: usize) -> usize {
        match &self.diffusion {
            Some(Diffusion::Canvas(canvas)) => len.saturating_sub(canvas.length as usize),
            _ => 0,
        }
    }

    fn feed_pass(&mut self, Pass { tokens, canvas: start, expected, rows }: Pass<'_>) -> Result<()> {
        self.check_room(0, tokens)?;
        let (len, model, Runner { devices, uploader, .. }) =
            (tokens.len(), &self.model, &mut self.loaded.runner);
        if let Some(row) = rows.iter().find(|&&row| row as usize >= len) {
            return Err(Error::Input(format!("a text of {len} tokens has no position {row}")));
        }
        let mut write = |side: Side, from: usize, value: f32| {
            let values = Vec::from_iter((0..len).map(|row| if row >= from { value } else { 0.0 }));
            devices.write(model.fed(side), bytemuck::cast_slice(&values))
        };
        let canvas = match self.diffusion.as_ref().ok_or_else(not_diffusion)? {
            Diffusion::Masked { .. } => return write(Side::Ahead, 0, len as f32),
            Diffusion::Canvas(canvas) => canvas,
            _ => return Err(unknown_method()),
        };
        write(Side::Ahead, start, len as f32)?;
        write(Side::Canvas, start, 1.0)?;
        let width = canvas.embedding.shape()[0] as usize;
        devices.write_rows(model.fed(Side::Signal), [len, width], |row, signal| {
            let Some(likely) = row.checked_sub(start).and_then(|row| expected.get(row)) else {
                return Ok(());
            };
            uploader.mix(File::Model, &canvas.embedding, likely, signal)?;
            signal.iter_mut().for_each(|value| *value *= (width as f32).sqrt());
            Ok(())
        })
    }
}

fn not_diffusion() -> Error {
    Error::Input("this is not a diffusion model".into())
}

fn unknown_method() -> Error {
    plimsoll_model::Error::Feature("this kind of diffusion".into()).into()
}

/// How much work a diffusion model puts into an answer. What is not stated is the model's usual.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Schedule {
    /// The steps for the whole answer: usually one for each token. For DiffusionGemma, the most for each canvas.
    pub steps: Option<u32>,
    /// The tokens that are finished before any later one is begun: usually 32, or DiffusionGemma's canvas.
    pub block_length: Option<u32>,
}

impl Schedule {
    /// The most that either can be.
    pub const MOST: u32 = 1 << 16;

    /// Checks that each is in its range.
    pub fn check(&self) -> Result<()> {
        for (name, value) in [("steps", self.steps), ("block length", self.block_length)] {
            if let Some(value) = value.filter(|value| !(1..=Self::MOST).contains(value)) {
                let most = Self::MOST;
                return Err(Error::Input(format!(
                    "the diffusion {name} cannot be {value}: expected 1 to {most}"
                )));
            }
        }
        Ok(())
    }
}

/// A prompt, and as much of its answer as has been begun.
#[derive(Debug)]
struct Draft {
    tokens: Vec<u32>,
    prompt: usize,
    /// How many will not change again.
    settled: usize,
    /// Its length when it is finished.
    end: usize,
}

#[derive(Debug)]
enum Method {
    Unmasking(Unmasking),
    Redrawing(Redrawing),
}

/// One answer of a diffusion model, as it is made.
#[derive(Debug)]
pub struct Denoiser {
    draft: Draft,
    method: Method,
}

impl Denoiser {
    /// Prepares an answer of `limit` tokens, or as many as the context has room for. Without a limit, LLaDA and
    /// Dream get 256, since they plan their answer for its length.
    pub fn new(
        engine: &Engine,
        prompt: &[u32],
        limit: Option<usize>,
        sampling: &Sampling,
        schedule: Schedule,
    ) -> Result<Self> {
        engine.check_room(0, prompt).and(sampling.check()).and(schedule.check())?;
        let (context, vocabulary) = (engine.plan().context as usize, engine.vocabulary());
        let draft = |limit: usize| {
            let (tokens, end) = (prompt.to_vec(), prompt.len().saturating_add(limit).min(context));
            Draft { tokens, prompt: prompt.len(), settled: prompt.len(), end }
        };
        Ok(match engine.diffusion.as_ref().ok_or_else(not_diffusion)? {
            &Diffusion::Masked { mask, shifted, .. } => {
                let absent =
                    plimsoll_model::Error::Feature("a diffusion model that names no mask token".into());
                let mut draft = draft(limit.unwrap_or(USUAL_ANSWER as usize));
                let method = Unmasking::new(&mut draft, (mask.ok_or(absent)?, shifted), sampling, schedule);
                Self { draft, method: Method::Unmasking(method) }
            }
            Diffusion::Canvas(canvas) => {
                let method = Redrawing::new(
                    canvas.as_ref().into(),
                    [context, vocabulary as usize],
                    sampling,
                    schedule,
                );
                Self { draft: draft(limit.unwrap_or(context)), method: Method::Redrawing(method) }
            }
            _ => return Err(unknown_method()),
        })
    }

    /// Whether the answer has its whole length. The caller stops sooner, at a token that ends the turn.
    pub fn is_done(&self) -> bool {
        self.draft.settled >= self.draft.end
    }

    /// Runs one step, and returns the tokens by which the settled start of the answer grew. There may be none.
    pub fn step(&mut self, engine: &mut Engine) -> Result<&[u32]> {
        let before = self.draft.settled;
        let predict: &mut Predict<'_> =
            &mut |pass, visit| engine.run_pass(pass, |engine, row| engine.candidates(row).map(&mut *visit));
        match &mut self.method {
            _ if before >= self.draft.end => {}
            Method::Unmasking(method) => method.step(&mut self.draft, predict)?,
            Method::Redrawing(method) => method.step(&mut self.draft, predict)?,
        }
        Ok(&self.draft.tokens[before..self.draft.settled])
    }
}
