//! What `Settings::draft_model` names, as a component of a load: a whole small model, or a draft head.

use plimsoll_backend_api::Limits;
use plimsoll_gguf::{Array, Gguf, NotAModel};
use plimsoll_model::{HeadKind, Options, Side, Task, describe, describe_head, head_features, is_mtp_head};
use plimsoll_placement::{self as placement, Charge, Companion, DraftPlacement};

use crate::error::{OptionError, TaskError, VocabularyMismatch};
use crate::plan::component::{Component, DevicePolicy};
use crate::plan::files::{File, Files};
use crate::{Error, Result};

/// Models of one family pad their vocabularies differently, by up to this many tokens.
const MOST_PADDING: usize = 128;
const TOKENS: &str = "tokenizer.ggml.tokens";

/// The file of a load's draft model or draft head, and where that goes.
#[derive(Clone, Copy)]
pub(crate) struct Draft<'a> {
    pub(crate) file: &'a Gguf,
    pub(crate) placement: DraftPlacement,
    model: &'a Gguf,
}

/// Says that the fault is in the draft model's file.
pub(crate) fn in_draft(error: impl Into<Error>) -> Error {
    Error::of("the draft model", error)
}

impl<'a> Draft<'a> {
    /// `None` if `request` has none.
    pub(crate) fn of(files: Files<'a>, request: &placement::Request) -> Result<Option<Self>> {
        let Some(placement) = request.companions.draft_model else { return Ok(None) };
        let file = files.draft_model.ok_or(OptionError::NoDraftModelFile)?;
        if placement.is_mtp && !is_mtp_head(file) {
            return Err(OptionError::MtpWithDraftModel.into());
        }
        Ok(Some(Self { file, placement, model: files.model }))
    }

    pub(crate) fn is_head(&self) -> bool {
        self.file.header().check_is_model() == Err(NotAModel::DraftHead)
    }

    /// What the main model must give for it.
    pub(crate) fn features(&self) -> Result<Vec<Side>> {
        if self.is_head() { head_features(self.file).map_err(in_draft) } else { Ok(Vec::new()) }
    }

    pub(crate) fn component(
        &self,
        main: &Component,
        options: &Options,
        request: &placement::Request,
    ) -> Result<Component> {
        let DraftPlacement { device, layers, .. } = self.placement;
        let limits = Limits { outputs: 1, ..main.limits };
        let new = |policy, model, limits| {
            Component::new(Some(Companion::DraftModel), File::DraftModel, policy, model, limits, request)
        };
        if !self.is_head() {
            let model = describe(self.file, options).map_err(in_draft)?;
            match model.task {
                Task::Causal => self.check_vocabulary()?,
                Task::Encoder => return Err(TaskError::EncoderAsDraft.into()),
                _ => return Err(TaskError::DiffusionAsDraft.into()),
            }
            let layers = (layers as usize).min(model.stages.len() - 1);
            return Ok(new(DevicePolicy::Fixed { device, layers }, model, limits));
        }
        self.check_vocabulary()?;
        let (model, head) = describe_head(self.file, (self.model, &main.model), options).map_err(in_draft)?;
        let limits = match head.kind {
            HeadKind::Gemma4Assistant => limits,
            // It stores the last position of each sequence again.
            HeadKind::Eagle3 => Limits { tokens: limits.tokens + limits.sequences, ..limits },
            HeadKind::DFlash { most, .. } => {
                Limits { outputs: most.min(request.companions.draft_tokens).min(limits.tokens), ..limits }
            }
        };
        Ok(Component { head: Some(head), ..new(DevicePolicy::Whole { device }, model, limits) })
    }

    /// It is of use only if each token id means to it what it means to the main model. A head need not list its tokens.
    pub(crate) fn check_vocabulary(&self) -> Result<()> {
        if self.is_head() && !self.file.header().has(TOKENS) {
            return Ok(());
        }
        let tokens =
            |file| Gguf::header(file).require::<Array<'_>>(TOKENS).map_err(plimsoll_model::Error::from);
        let own = tokens(self.model)?;
        let other = tokens(self.file).map_err(in_draft)?;
        let differ = |how| Err(Error::DraftVocabulary(how));
        if own.len().abs_diff(other.len()) > MOST_PADDING {
            return differ(VocabularyMismatch::Size { draft: other.len(), model: own.len() });
        }
        // The last few are the padding, or special tokens that one of the two was tuned with.
        let compared = own.len().min(other.len()) - MOST_PADDING.min(own.len().min(other.len()) / 100);
        match own.iter().zip(other.iter()).take(compared).enumerate().find(|(_, (own, other))| own != other) {
            Some((id, pair)) => {
                let [model, draft] =
                    [pair.0, pair.1].map(|token| token.to::<&str>().unwrap_or_default().to_owned());
                differ(VocabularyMismatch::Token { id, draft, model })
            }
            None => Ok(()),
        }
    }
}

/// One stage of a head fills a cache and others read it, so it cannot be on two devices. `charges` are the head's.
pub(crate) fn check_head_caches(charges: &[Charge]) -> Result<()> {
    let holds = |charge: &Charge, id: u8| charge.shared_caches.iter().any(|(own, _)| *own == id);
    let mut ids = charges.iter().flat_map(|charge| &charge.shared_caches).map(|&(id, _)| id);
    if ids.all(|id| charges.iter().filter(|charge| holds(charge, id)).count() == 1) {
        return Ok(());
    }
    let reason = "its GPU runs only some of its attention; -ngld 0 puts it on the host".into();
    Err(Error::Unsupported { what: "the draft head".into(), reason })
}
