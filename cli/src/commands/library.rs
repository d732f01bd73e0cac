//! Finds models and lists devices for the server's workers, as the other commands do.

use plimsoll_engine::{Host, Survey};
use plimsoll_guard::Hold;
use plimsoll_server::{Error, Found, Kind, Library, Source};
use serde_json::Value;

use crate::model::{Model, has_weights};
use crate::{Failure, Status};

pub(super) struct Models;

/// `unreadable` is what it means, at this step, that the model is missing or unreadable.
fn error(unreadable: Kind) -> impl Fn(Failure) -> Error {
    move |failure| match failure.status {
        Status::Usage => Kind::Invalid.because(failure.message),
        Status::Unreadable => unreadable.because(failure.message),
        _ => Kind::Failed.because(failure.message),
    }
}

fn find(Source { name, on_hub, .. }: &Source) -> Result<Model, Error> {
    match if *on_hub { Model::on_hub(name) } else { Model::find(name.as_ref()) } {
        Ok(Model::Url(_)) => {
            Err(Kind::Invalid.because("a URL cannot be served; download the file to use it"))
        }
        found => found.map_err(error(Kind::NotFound)),
    }
}

impl Library for Models {
    fn open(&self, source: &Source) -> Result<Found, Error> {
        let model = find(source)?;
        let origin = model.origin().map_err(error(Kind::NotFound))?;
        let header = model.header().map_err(error(Kind::Unreadable))?;
        let mut found = Found::new(header, origin);
        found.file = has_weights(&found.header).then(|| found.header.shards()[0].name().into());
        found.quants = model.quant_names();
        Ok(found)
    }

    fn fetch(&self, source: &Source, progress: &dyn Fn(&str, u64, u64)) -> Result<(), Error> {
        find(source)?.fetch_watched(Some(progress)).map(drop).map_err(error(Kind::Unreadable))
    }

    fn read_template(&self, path: &str) -> Result<String, Error> {
        crate::args::read_template(path).map_err(error(Kind::Invalid))
    }

    fn devices(&self, host: &Host, survey: &Survey, holds: &[Hold]) -> Value {
        super::devices::document(host, survey, holds)
    }
}
