//! The files of one load.

use plimsoll_gguf::Gguf;
use plimsoll_model::{Adapter, Source};
use plimsoll_placement::{self as placement, Bytes};

use crate::Result;
use crate::error::OptionError;

/// A model, and the draft model, projector and adapters that its settings name. A `&Gguf` converts to one that has none.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Files<'a> {
    /// The model.
    pub model: &'a Gguf,
    /// What `Settings::draft_model` names.
    pub draft_model: Option<&'a Gguf>,
    /// What `Settings::mmproj` names.
    pub projector: Option<&'a Gguf>,
    /// What `Settings::lora` names, in its order.
    pub adapters: &'a [Gguf],
}

impl<'a> From<&'a Gguf> for Files<'a> {
    fn from(model: &'a Gguf) -> Self {
        Self { model, draft_model: None, projector: None, adapters: &[] }
    }
}

/// One of the [`Files`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum File {
    Model,
    DraftModel,
    Projector,
    Adapter(usize),
}

impl File {
    /// The file that has a weight of the component which was described from this one.
    pub(crate) fn holding(self, source: &Source) -> Self {
        source.adapter.map_or(if source.is_targets { Self::Model } else { self }, Self::Adapter)
    }
}

impl<'a> Files<'a> {
    /// Those that there are.
    pub(crate) fn all(self) -> impl Iterator<Item = (File, &'a Gguf)> {
        let models = [
            (File::Model, Some(self.model)),
            (File::DraftModel, self.draft_model),
            (File::Projector, self.projector),
        ];
        let models = models.into_iter().filter_map(|(kind, file)| Some((kind, file?)));
        models.chain((0..).map(File::Adapter).zip(self.adapters))
    }

    /// The adapters at the scales that `request` gives them.
    pub(crate) fn scaled_adapters(self, request: &placement::Request) -> Result<Vec<Adapter>> {
        if request.adapters.len() != self.adapters.len() {
            let named = request.adapters.len();
            return Err(OptionError::AdapterFiles { named, given: self.adapters.len() }.into());
        }
        let each = request.adapters.iter().zip(self.adapters);
        each.map(|(lora, file)| Ok(Adapter::new(&lora.path, file, lora.scale as f32, self.model)?)).collect()
    }

    pub(crate) fn adapter_bytes(self) -> Vec<Bytes> {
        self.adapters.iter().map(|file| Bytes(file.tensor_bytes())).collect()
    }
}
