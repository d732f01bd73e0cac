//! The draft model, the MTP block and the vision projector, and where they go.

use serde::{Deserialize, Serialize};

use crate::pick::no_device;
use crate::resolve::{chosen_or, within};
use crate::{Device, DeviceSetting, HOST, Settings, SettingsError};

/// The most tokens that are drafted at once, unless another number is stated.
const DRAFT_TOKENS: u32 = 12;
/// The fewest and the most tokens of an image, unless other numbers are stated.
const IMAGE_TOKENS: [u32; 2] = [8, 1024];
/// The most that can be stated.
const MOST_IMAGE_TOKENS: u32 = 16_384;

/// A model that is loaded beside the main one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Companion {
    /// A smaller model that drafts tokens for speculative decoding.
    DraftModel,
    /// The model's own multi-token prediction block. It goes where the output layer does.
    Mtp,
    /// A vision projector (mmproj), which encodes an image as token embeddings.
    Projector,
}

/// Where a draft model goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DraftPlacement {
    /// The device of its last layers.
    pub device: usize,
    /// How many those are, with the output as one. The rest are on the host.
    pub layers: u32,
    /// Whether `--mtp` is given too. As in llama.cpp, the draft model's file must then be the MTP head.
    pub is_mtp: bool,
}

/// What a request loads and does beside its model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Companions {
    /// The draft model.
    pub draft_model: Option<DraftPlacement>,
    /// Whether the model's MTP block drafts tokens.
    pub mtp: bool,
    /// Whether prompt lookup (n-gram matching) drafts tokens.
    pub lookup: bool,
    /// The most draft tokens in one step; 0 without speculative decoding.
    pub draft_tokens: u32,
    /// The projector's device.
    pub projector: Option<usize>,
    /// With a projector, the fewest and the most tokens of an image, if it allows a choice.
    pub image_tokens: [u32; 2],
}

impl Companions {
    /// Whether a draft model or an MTP block drafts tokens.
    pub fn has_drafter(&self) -> bool {
        self.mtp || self.draft_model.is_some()
    }
}

fn is_named(file: &Option<String>) -> bool {
    file.as_ref().is_some_and(|name| !name.is_empty())
}

impl Settings {
    fn drafts_on_host(&self) -> bool {
        let host = |name: &String| ["none", "cpu"].contains(&&*name.trim().to_lowercase());
        self.draft_gpu_layers == Some(0) || self.draft_device.as_ref().is_some_and(host)
    }

    /// Whether the model's own projector is asked for, and no other is stated.
    pub fn wants_own_projector(&self) -> bool {
        self.mmproj.is_none() && self.mmproj_auto == Some(true)
    }

    /// Whether the draft model or the projector goes to a GPU, if there is one.
    pub(crate) fn offloads_a_companion(&self) -> bool {
        (is_named(&self.draft_model) && !self.drafts_on_host())
            || (is_named(&self.mmproj) && self.mmproj_offload != Some(false))
    }

    /// The fewest and the most tokens of an image. A default gives way to a stated number.
    pub fn image_tokens(&self) -> Result<[u32; 2], SettingsError> {
        let [least, most] = IMAGE_TOKENS;
        let most = self.workload.image_tokens.map_or(most, |own| own.clamp(1, MOST_IMAGE_TOKENS));
        let allowed = 1..=MOST_IMAGE_TOKENS;
        let most = most.max(within("--image-min-tokens", self.image_min_tokens, least, allowed.clone())?);
        let most = within("--image-max-tokens", self.image_max_tokens, most, allowed)?;
        Ok([within("--image-min-tokens", self.image_min_tokens, least.min(most), 1..=most)?, most])
    }

    /// `devices` are the picked ones, and `main` is where the draft model and the projector go unless something says otherwise.
    pub(crate) fn companions(&self, devices: &[Device], main: usize) -> Result<Companions, SettingsError> {
        let mtp = self.mtp == Some(true) && !is_named(&self.draft_model);
        let is_causal = !self.workload.diffusion && !self.workload.keeps_no_prefixes;
        let lookup = self.prompt_lookup.unwrap_or(is_causal);
        let draft_model =
            is_named(&self.draft_model).then(|| self.draft_placement(devices, main)).transpose()?;
        if self.workload.diffusion && (mtp || lookup || draft_model.is_some()) {
            let flag = if mtp {
                "--mtp"
            } else if lookup {
                "--prompt-lookup"
            } else {
                "--model-draft"
            };
            return Err(SettingsError::value(flag, "set", "none, since a diffusion model takes no drafts"));
        }
        let most = within("--draft-max", self.draft_max, DRAFT_TOKENS, 1..=64)?;
        Ok(Companions {
            draft_model,
            mtp,
            lookup,
            draft_tokens: if mtp || lookup || draft_model.is_some() { most } else { 0 },
            image_tokens: if is_named(&self.mmproj) { self.image_tokens()? } else { [0; 2] },
            projector: is_named(&self.mmproj).then_some(if self.mmproj_offload == Some(false) {
                HOST
            } else {
                main
            }),
        })
    }

    fn draft_placement(&self, devices: &[Device], main: usize) -> Result<DraftPlacement, SettingsError> {
        let layers = chosen_or("--gpu-layers-draft", self.draft_gpu_layers, "a number of layers, or -1")?;
        let device = match self.draft_device.as_deref().map(str::trim) {
            _ if self.drafts_on_host() => HOST,
            None | Some("") => main,
            Some(name) => {
                let found = devices.iter().position(|device| device.answers_to(name));
                found.ok_or_else(|| no_device(name, DeviceSetting::DraftDevice, devices))?
            }
        };
        Ok(DraftPlacement { device, layers: layers.unwrap_or(u32::MAX), is_mtp: self.mtp == Some(true) })
    }
}
