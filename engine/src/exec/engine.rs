//! A loaded model: tokens in, logits out.

use std::fmt;

use plimsoll_guard::{Admitted, Hold, Plan};
use plimsoll_holds::Lease;
use plimsoll_model::{Diffusion, ModelInfo, Task};
use plimsoll_placement::{Bytes, Companion};
use plimsoll_vision::is_image_token;
use serde::Serialize;

use crate::error::TaskError;
use crate::exec::allocations::Allocations;
use crate::exec::diffusion::Pass;
use crate::exec::draft::Drafter;
use crate::exec::embed::Embedder;
use crate::exec::executor::{Executor, Extras};
use crate::exec::feed::{Feed, Logits};
use crate::exec::runtime::Runtime;
use crate::exec::stream::StreamCounts;
use crate::exec::vision::{Vision, as_text};
use crate::plan::images::Images;
use crate::plan::layout::Layout;
use crate::{Error, Result};

/// The most that a device's allocator has held.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Allocated {
    /// The device's id.
    pub id: String,
    /// The peak, as the backend counted it.
    pub total: Bytes,
}

/// All the memory of a loaded model.
#[derive(Default)]
pub(crate) struct Loaded {
    pub(crate) runtime: Runtime,
    pub(crate) allocations: Allocations,
    /// Declared last, so that the memory is free before the hold on it ends.
    pub(crate) lease: Option<Lease>,
}

/// A loaded model. Dropping it frees its memory and ends its hold.
pub struct Engine {
    pub(crate) loaded: Loaded,
    pub(crate) model: Executor,
    pub(super) drafter: Option<Drafter>,
    pub(super) vision: Option<Vision>,
    pub(crate) diffusion: Option<Diffusion>,
    info: ModelInfo,
    looks_up: bool,
    pub(crate) embedder: Embedder,
    /// One row of logits, as it was last read.
    row: Vec<f32>,
    /// The tokens that the model's file rules out, in order.
    suppressed: Vec<u32>,
    plan: Plan,
    load_id: u64,
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("plan", &self.plan).finish_non_exhaustive()
    }
}

impl Engine {
    /// `executors` has one for each of the layout's components.
    pub(crate) fn new(
        loaded: Loaded,
        mut executors: Vec<Executor>,
        admitted: &Admitted<Layout>,
        plan: Plan,
        suppressed: Vec<u32>,
    ) -> Result<Self> {
        let model = executors.remove(0);
        let drafts =
            |executor: &mut Executor| matches!(executor.kind, Some(Companion::DraftModel | Companion::Mtp));
        let drafter = executors.extract_if(.., drafts).next();
        let components = &admitted.priced().components;
        let drafter = drafter.map(|own| Drafter::new(own, &components[1], &loaded.runtime.uploader));
        let main = &components[0];
        // What is left is a projector's tower and merger, or nothing.
        let projector = main.vision.clone().zip(executors.try_into().ok());
        Ok(Self {
            drafter: drafter.transpose()?,
            vision: projector.map(|(config, parts)| Vision::new(config, parts, model.limits.sequences)),
            diffusion: main.model.diffusion.clone(),
            info: admitted.priced().info.clone(),
            looks_up: admitted.request().companions.lookup,
            embedder: Embedder::of(&main.model),
            row: vec![0.0; model.vocabulary as usize],
            suppressed,
            loaded,
            model,
            plan,
            load_id: fastrand::u64(1..),
        })
    }

    /// Takes all its memory. Every later call then fails, for want of a sequence.
    pub(crate) fn empty(&mut self) -> Loaded {
        self.model.outputs = 0;
        self.model.limits.sequences = 0;
        self.drafter = None;
        self.load_id = 0;
        self.model.pages.clear();
        self.plan.devices.clear();
        std::mem::take(&mut self.loaded)
    }

    /// It changes when the model is adjusted, which empties every sequence.
    pub(crate) fn load_id(&self) -> u64 {
        self.load_id
    }

    /// What it holds, as the ledger has it. Without a ledger, all of it counts as used.
    pub(crate) fn holds(&self) -> Vec<Hold> {
        let unrecorded =
            self.plan.devices.iter().filter(|device| device.total != Bytes::ZERO).map(|device| {
                let mut hold = Hold::new(&device.id, device.total, "");
                hold.used = if device.id == "CPU" {
                    device.weights - self.loaded.allocations.unfilled()
                } else {
                    device.total
                };
                hold
            });
        self.loaded.lease.as_ref().map_or_else(|| unrecorded.collect(), |lease| lease.holds().to_vec())
    }

    /// The ids of the devices that it has open.
    pub(crate) fn open_devices(&self) -> Vec<&str> {
        let open = self.loaded.runtime.devices.all.iter().filter(|opened| opened.device.is_some());
        open.map(|opened| opened.id.as_str()).collect()
    }

    /// The model's task, trained context, layers, experts and caches.
    pub fn info(&self) -> &ModelInfo {
        &self.info
    }

    /// The plan that was allocated.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The bytes of weights that decoding one token reads from the host's memory.
    pub fn bytes_per_token(&self) -> Bytes {
        self.model.host_bytes
    }

    /// The number of token ids, and of logits in a row.
    pub fn vocabulary(&self) -> u32 {
        self.row.len() as u32
    }

    /// What each of the plan's devices has allocated. The host's includes the prefix cache's memory, which a
    /// [`Scheduler`](crate::Scheduler) touches only as it fills.
    pub fn allocated(&mut self) -> Result<Vec<Allocated>> {
        let each = self.loaded.runtime.devices.all.iter_mut().zip(&self.plan.devices);
        each.map(|(opened, planned)| {
            Ok(Allocated { id: opened.id.clone(), total: Bytes(opened.peak()?) + planned.cache_ram })
        })
        .collect()
    }

    /// Takes the prefix cache's host memory out of the plan and of the hold, if it is spare.
    pub(crate) fn release_spare_cache_ram(&mut self) -> Result<()> {
        let spare = self.plan.spare_cache_ram();
        let Some(host) = self.plan.devices.first_mut().filter(|_| spare != Bytes::ZERO) else {
            return Ok(());
        };
        host.cache_ram = Bytes::ZERO;
        host.total = host.total - spare;
        self.loaded.lease.as_mut().map_or(Ok(()), |lease| Ok(lease.release(&host.id, spare)?))
    }

    /// How expert streaming has fared, if the plan has it.
    pub fn streaming(&self) -> Option<StreamCounts> {
        self.loaded.runtime.streamer.counts()
    }

    /// The tokens that the KV pool can still take, in whole pages. A sequence can also fill up its own last page.
    pub fn room(&self) -> u32 {
        self.model.pages.room()
    }

    /// Shortens a sequence to at most `len` tokens, and returns how many it keeps. A model with SWA layers or
    /// recurrent state may be unable to go back there, and then goes to its last checkpoint before it, or to 0.
    pub fn truncate(&mut self, sequence: u32, len: u32) -> Result<u32> {
        self.fork(sequence, sequence, len)
    }

    /// Makes sequence `to` what `from` would be if it were [truncated](Self::truncate) to `len`, and returns its
    /// length. The two share their whole pages, and a last page that is part full is copied if there is room.
    pub fn fork(&mut self, from: u32, to: u32, len: u32) -> Result<u32> {
        self.branch(from, to, len, false)
    }

    /// As [`fork`](Self::fork). With `empties_source`, `from` is left empty, and its last page need not be copied.
    pub(crate) fn branch(&mut self, from: u32, to: u32, len: u32, empties_source: bool) -> Result<u32> {
        let devices = &mut self.loaded.runtime.devices;
        let kept = self.model.branch(devices, from, to, len, empties_source)?;
        self.vision.iter_mut().for_each(|vision| vision.fork(from, to));
        if let Some(drafter) = &mut self.drafter {
            drafter.fork(devices, &self.model, from, to, len, empties_source)?;
        }
        Ok(kept)
    }

    /// Marks a sequence's present length as a point that a model with SWA layers or recurrent state can go back to.
    /// A sequence keeps its last few, as many as the plan's `checkpoints`.
    pub fn checkpoint(&mut self, sequence: u32) -> Result<()> {
        let devices = &mut self.loaded.runtime.devices;
        self.model.checkpoint(devices, sequence, false)?;
        self.drafter.as_mut().map_or(Ok(()), |drafter| drafter.checkpoint(devices, sequence))
    }

    /// Whether the model has SWA layers or recurrent state, and so can go back only to a
    /// [`checkpoint`](Self::checkpoint).
    pub fn needs_checkpoints(&self) -> bool {
        self.model.pages.needs_checkpoints()
    }

    /// The most rows of logits that one step can give.
    pub fn max_outputs(&self) -> u32 {
        self.model.limits.outputs
    }

    /// The tokens that a sequence holds.
    pub fn len(&self, sequence: u32) -> Result<u32> {
        self.model.len(sequence)
    }

    /// Whether its attention is bidirectional. Such a model only [embeds](Self::embed), and takes no step.
    pub fn is_encoder(&self) -> bool {
        self.info.task == Task::Encoder
    }

    /// Says that a sequence's next [`step`](Self::step) is part of a text of `len` tokens. LongRoPE's factors
    /// depend on that length, so this spares computing the text's start twice.
    pub fn expect(&mut self, sequence: u32, len: usize) {
        self.model.expect(sequence, len);
    }

    /// Runs one step over several sequences, with at most the plan's `ubatch` tokens in all.
    ///
    /// A step that fails leaves each sequence as [`truncate`](Self::truncate) to its old length would.
    pub fn step(&mut self, feeds: &[Feed<'_>]) -> Result<()> {
        if self.is_diffusion() {
            return Err(TaskError::IsDiffusion.into());
        }
        if self.is_encoder() {
            let reason = "it is an encoder, which only embeds or reranks texts".into();
            return Err(Error::Unsupported { what: "text generation with this model".into(), reason });
        }
        let Some(vision) = &mut self.vision else {
            self.model.step(&mut self.loaded.runtime, feeds, Extras::default())?;
            return self.let_drafter_follow(feeds);
        };
        let texts = Vec::from_iter(feeds.iter().map(|feed| as_text(feed.tokens)));
        let plain = Vec::from_iter(feeds.iter().zip(&texts).map(|(feed, tokens)| Feed { tokens, ..*feed }));
        vision.step(&mut self.loaded.runtime, &mut self.model, [feeds, &plain])?;
        self.let_drafter_follow(&plain)
    }

    fn let_drafter_follow(&mut self, feeds: &[Feed<'_>]) -> Result<()> {
        let Some(drafter) = &mut self.drafter else { return Ok(()) };
        drafter.follow(&mut self.loaded.runtime, &self.model, feeds)
    }

    /// How it takes images, if its plan has a projector.
    pub fn images(&self) -> Option<Images> {
        self.vision.as_ref().map(|vision| vision.config().images)
    }

    /// How many of `tokens` a step should take in place of `count`. That is `count`, unless it would split an
    /// image whose tokens attend to one another. The step then ends before the image, or after it if it comes first.
    pub fn cut(&self, tokens: &[u32], count: usize) -> usize {
        let whole = self.vision.as_ref().is_some_and(|vision| vision.config().options.bidirectional);
        let Some(&next) = tokens.get(count).filter(|&&next| whole && count > 0 && is_image_token(next))
        else {
            return count.min(tokens.len());
        };
        let before = tokens[..count].iter().rposition(|&token| token != next);
        before.map_or_else(|| tokens.iter().take_while(|&&token| token == next).count(), |last| last + 1)
    }

    pub(crate) fn looks_up(&self) -> bool {
        self.looks_up
    }

    /// Makes sure that the sequence can come back to its present length after the next step.
    pub(crate) fn prepare_to_go_back(&mut self, sequence: u32) -> Result<()> {
        self.model.checkpoint(&mut self.loaded.runtime.devices, sequence, true)
    }

    /// [Truncates](Self::truncate) a sequence after that step, and gives up the checkpoint that was made for it.
    pub(crate) fn go_back(&mut self, sequence: u32, len: u32) -> Result<()> {
        let outcome = self.truncate(sequence, len);
        self.model.pages.drop_spare_checkpoint(sequence);
        outcome.map(drop)
    }

    /// The likeliest of the [`candidates`](Self::candidates) in row `index`, the lowest in a tie. Its device finds it,
    /// unless the very likeliest is suppressed.
    pub fn greedy(&mut self, index: usize) -> Result<u32> {
        let token = self.model.greedy(&mut self.loaded.runtime.devices, index)?;
        if self.suppressed.binary_search(&token).is_err() {
            return Ok(token);
        }
        let allowed = (0..).zip(self.candidates(index)?).filter(|(_, logit)| logit.is_finite());
        let best = allowed.reduce(|best, next| if next.1 > best.1 { next } else { best });
        Ok(best.map_or(token, |(token, _)| token))
    }

    /// As [`logits`](Self::logits), to choose a token from: those in the file's `tokenizer.ggml.suppress_tokens` have
    /// minus infinity.
    pub fn candidates(&mut self, index: usize) -> Result<&[f32]> {
        self.logits(index)?;
        for &token in &self.suppressed {
            if let Some(logit) = self.row.get_mut(token as usize) {
                *logit = f32::NEG_INFINITY;
            }
        }
        Ok(&self.row)
    }

    /// Row `index` of the last step's logits, in the order of its feeds.
    pub fn logits(&mut self, index: usize) -> Result<&[f32]> {
        let start = self.model.logits(index)?;
        self.loaded.runtime.devices.read(start, bytemuck::cast_slice_mut(&mut self.row))?;
        // Without a short cut, this loop is vectorized.
        let finite = self.row.iter().fold(true, |finite, logit| finite & logit.is_finite());
        if finite { Ok(&self.row) } else { Err(Error::NotFinite) }
    }

    /// Prefills one sequence with any number of tokens, and returns the last one's logits.
    pub fn feed(&mut self, sequence: u32, tokens: &[u32]) -> Result<&[f32]> {
        self.advance(sequence, tokens)?;
        self.logits(0)
    }

    /// As [`feed`](Self::feed), but the logits stay on their device as row 0.
    pub fn advance(&mut self, sequence: u32, tokens: &[u32]) -> Result<()> {
        self.check_room(sequence, tokens)?;
        let len = self.len(sequence)? as usize + tokens.len();
        let mut rest = tokens;
        while !rest.is_empty() {
            let tokens;
            (tokens, rest) = rest.split_at(self.cut(rest, self.model.limits.tokens as usize));
            let logits = if rest.is_empty() { Logits::Last } else { Logits::None };
            self.expect(sequence, len);
            self.step(&[Feed { sequence, tokens, logits }])?;
        }
        Ok(())
    }

    /// Feeds any number of tokens to one sequence, and shows `visit` each one's logits.
    ///
    /// A diffusion model reads them as its whole text, which for DiffusionGemma ends with a canvas.
    pub fn score<E: From<Error>>(
        &mut self,
        sequence: u32,
        tokens: &[u32],
        mut visit: impl FnMut(&[f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        self.check_room(sequence, tokens)?;
        if self.is_diffusion() {
            let rows = Vec::from_iter(0..tokens.len() as u32);
            let canvas = self.last_canvas(tokens.len());
            return self.predict(Pass { tokens, canvas, expected: &[], rows: &rows }, visit);
        }
        let len = self.len(sequence)? as usize + tokens.len();
        for tokens in tokens.chunks(self.model.limits.outputs as usize) {
            self.expect(sequence, len);
            self.step(&[Feed { sequence, tokens, logits: Logits::All }])?;
            (0..tokens.len()).try_for_each(|row| visit(self.logits(row)?))?;
        }
        Ok(())
    }

    /// Fails before the first step what would fail in a later one.
    pub(crate) fn check_room(&self, sequence: u32, tokens: &[u32]) -> Result<()> {
        let needed = self.len(sequence)? as usize + tokens.len();
        let context = self.plan.context;
        if needed > context as usize {
            Err(Error::ContextFull { needed, context })
        } else if self.vision.is_some() {
            self.model.check_tokens(&as_text(tokens))
        } else {
            self.model.check_tokens(tokens)
        }
    }
}
