//! A folder of GGUF files, as a download of a repository leaves it.

use std::path::{Path, PathBuf};

use plimsoll_gguf::Gguf;

use crate::{Result, Status};

/// The one model in `folder`, told by its header from the projectors and draft heads beside it. `None` if the folder
/// has safetensors, or no GGUF file that can be read.
pub(super) fn only_model(folder: &Path) -> Result<Option<PathBuf>> {
    let has = |path: &Path, extension: &str| {
        path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
    };
    let mut paths =
        Vec::from_iter(folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
    if paths.iter().any(|path| has(path, "safetensors")) {
        return Ok(None);
    }
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let is_first_shard = |name: &str| plimsoll_gguf::shard_names(name).is_none_or(|all| all[0] == name);
    // macOS leaves a hidden twin of each file on other systems' disks.
    paths.retain(|path| has(path, "gguf") && !name(path).starts_with('.') && is_first_shard(&name(path)));
    paths.sort();

    let (mut models, mut others, mut unreadable) = (Vec::new(), Vec::new(), Vec::new());
    for path in paths {
        match Gguf::open(&path).map(|file| file.header().check_is_model()) {
            Ok(Ok(())) => models.push(path),
            Ok(Err(other)) => others.push(format!("{}: {other}", path.display())),
            Err(error) => unreadable.push(error),
        }
    }
    // A file that cannot be read may be the model that was meant, so no other is taken in its place.
    let problem = match (&models[..], &others[..], unreadable.pop()) {
        ([], [], _) => return Ok(None),
        ([_], _, None) => return Ok(models.pop()),
        ([], _, Some(error)) => return Err(error.into()),
        ([], [other, ..], None) => other.clone(),
        _ => {
            let names = Vec::from_iter(models.iter().take(8).map(|path| name(path))).join(" or ");
            format!("{}: name one of its GGUF files, such as {names}", folder.display())
        }
    };
    Err(Status::Unreadable.because(problem))
}
