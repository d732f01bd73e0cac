//! A folder of GGUF files, as a download of a repository leaves it.

use std::path::{Path, PathBuf};

use plimsoll_gguf::{Gguf, NotAModel};

use crate::{Error, Result};

pub(crate) fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The GGUF files in `folder`, in order and without later shards. A folder of safetensors has none.
fn ggufs(folder: &Path) -> Vec<PathBuf> {
    let mut paths =
        Vec::from_iter(folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
    if paths.iter().any(|path| has_extension(path, "safetensors")) {
        return Vec::new();
    }
    // macOS leaves a hidden twin of each file on other systems' disks.
    paths.retain(|path| {
        has_extension(path, "gguf") && !name(path).starts_with('.') && first_shard(path) == name(path)
    });
    paths.sort();
    paths
}

fn first_shard(path: &Path) -> String {
    plimsoll_gguf::shard_names(&name(path)).map_or_else(|| name(path), |mut all| all.swap_remove(0))
}

fn is_named_a_projector(path: &Path) -> bool {
    name(path).to_lowercase().contains("mmproj")
}

/// The smallest GGUF file in `folder` with `mmproj` in its name. One that cannot be read comes last.
pub(crate) fn projector(folder: &Path) -> Option<PathBuf> {
    let named = ggufs(folder).into_iter().filter(|path| is_named_a_projector(path));
    named.min_by_key(|path| (Gguf::open(path).is_err(), path.metadata().map_or(u64::MAX, |file| file.len())))
}

/// The projector in the folder of `model`. Beside several models, it could be another's.
pub(crate) fn projector_beside(model: &Path) -> Option<PathBuf> {
    let folder = model.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
    let projector = projector(folder)?;
    (name(&only_model(folder).ok()??) == first_shard(model)).then_some(projector)
}

/// The one GGUF file in `folder`, if that is a draft head.
pub(crate) fn only_draft_head(folder: &Path) -> Option<PathBuf> {
    let [path] = ggufs(folder).try_into().ok()?;
    (Gguf::open(&path).ok()?.header().check_is_model() == Err(NotAModel::DraftHead)).then_some(path)
}

/// The one model in `folder`, told by its header from the projectors and draft heads beside it. `None` if the folder
/// has safetensors, or no GGUF file that can be read.
pub(crate) fn only_model(folder: &Path) -> Result<Option<PathBuf>> {
    let mut models = Vec::new();
    let mut other = None;
    let mut unreadable = None;
    for path in ggufs(folder) {
        match Gguf::open(&path).map(|file| file.header().check_is_model()) {
            Ok(Ok(())) => models.push(path),
            Ok(Err(found)) => other = other.or(Some(Error::NotAModel { path, found })),
            Err(_) if is_named_a_projector(&path) => {}
            Err(error) => unreadable = Some(error),
        }
    }
    // A file that cannot be read may be the model that was meant, so no other is taken in its place.
    match (&models[..], other, unreadable) {
        ([], None, _) => Ok(None),
        ([_], _, None) => Ok(models.pop()),
        ([], _, Some(error)) => Err(error.into()),
        ([], Some(other), None) => Err(other),
        _ => {
            let examples = models.iter().take(8).map(|path| name(path)).collect();
            Err(Error::Ambiguous { folder: folder.into(), examples })
        }
    }
}
