//! The further models that settings name.

use std::path::PathBuf;

use plimsoll_engine::{Files, Gguf, Settings};

use super::Model;
use crate::Result;

/// The draft model and the projector, each with its header.
pub(crate) struct Companions([Option<(Model, Gguf)>; 2]);

impl Companions {
    /// Reads their headers. Nothing is downloaded or converted.
    pub(crate) fn find(settings: &Settings) -> Result<Self> {
        let find = |what: &str, name: &Option<String>| {
            let open = |name: &str| Model::find(name.as_ref()).and_then(|model| Ok((model.header()?, model)));
            let found = name.as_deref().filter(|name| !name.is_empty()).map(open).transpose();
            found
                .map(|found| found.map(|(header, model)| (model, header)))
                .map_err(|failure| failure.about(what))
        };
        Ok(Self([find("the draft model", &settings.draft_model)?, find("the projector", &settings.mmproj)?]))
    }

    pub(crate) fn beside<'a>(&'a self, model: &'a Gguf) -> Files<'a> {
        let mut files = Files::from(model);
        [files.draft_model, files.projector] =
            self.0.each_ref().map(|own| own.as_ref().map(|(_, header)| header));
        files
    }

    /// As [`Model::files`].
    pub(crate) fn files(&self) -> Vec<PathBuf> {
        self.0.iter().flatten().flat_map(|(model, _)| model.files()).collect()
    }

    pub(crate) fn are_at_hand(&self) -> bool {
        self.0.iter().flatten().all(|(_, header)| has_weights(header))
    }

    /// Downloads and converts those that are only headers.
    pub(crate) fn fetch(&mut self) -> Result {
        for (model, header) in self.0.iter_mut().flatten().filter(|(_, header)| !has_weights(header)) {
            *header = model.open_whole()?;
        }
        Ok(())
    }
}

/// Whether this is a model's file, and not only its header.
pub(crate) fn has_weights(model: &Gguf) -> bool {
    model.shards()[0].mapping().is_some()
}
