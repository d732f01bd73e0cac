//! The models that are on this machine.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use plimsoll_engine::Home;
use plimsoll_gguf::{Gguf, NotAModel, shard_names};
use plimsoll_hub::{Hub, RemoteFile};
use serde_json::{Value, json};

/// A folder may be a home directory, or have links that lead in a circle.
const DEPTH: usize = 5;
const ENTRIES: usize = 50_000;

pub(super) fn list(folders: &[PathBuf]) -> Value {
    let mut found = Catalog::default();
    let mut left = ENTRIES;
    for folder in folders {
        walk(folder, folder, "folder", &mut left, &mut found);
    }
    if let Ok(hub) = Hub::from_env() {
        for (repo, listing) in hub.repositories() {
            let is_cached = |files: &[RemoteFile]| hub.has(&listing, files);
            let quants = listing.quants();
            let shards: HashSet<&str> =
                quants.iter().flat_map(|quant| &quant.files).map(|file| &*file.path).collect();
            let others = listing.files().iter().filter(|file| {
                has(file.path.as_ref(), "gguf")
                    && shard_names(&file.path).is_none()
                    && !shards.contains(&*file.path)
            });
            let others = others.map(|file| (&file.path, std::slice::from_ref(file)));
            for (name, files) in quants.iter().map(|quant| (&quant.name, &quant.files[..])).chain(others) {
                let Some(folder) = is_cached(files).then(|| hub.cached(&listing, files)).flatten() else {
                    continue;
                };
                let name = format!("{repo}:{name}");
                let bytes = files.iter().map(|file| file.size).sum();
                found.add_gguf(&folder.join(&files[0].path), entry(&name, &name, "hub", "gguf", bytes));
            }
            let is_weights =
                |file: &&RemoteFile| file.path.ends_with(".safetensors") && !file.path.contains('/');
            let weights: Vec<RemoteFile> = listing.files().iter().filter(is_weights).cloned().collect();
            if !weights.is_empty() && is_cached(&weights) {
                let bytes = weights.iter().map(|file| file.size).sum();
                found.models.push(entry(&repo, &repo, "hub", "safetensors", bytes));
            }
        }
    }
    if let Some(converted) = Home::from_env().map(|home| home.models()) {
        walk(&converted, &converted, "converted", &mut left, &mut found);
    }
    json!({ "models": found.models, "projectors": found.projectors })
}

#[derive(Default)]
struct Catalog {
    models: Vec<Value>,
    projectors: Vec<Value>,
}

impl Catalog {
    /// Sorts a file by its header. Draft heads, adapters and the like are left out, since they cannot be loaded.
    fn add_gguf(&mut self, path: &Path, entry: Value) {
        let is_named_projector =
            path.file_name().is_some_and(|name| name.to_string_lossy().to_lowercase().contains("mmproj"));
        match Gguf::open(path).map(|file| file.header().check_is_model()) {
            Ok(Err(NotAModel::Projector)) => self.projectors.push(entry),
            Ok(Err(_)) => {}
            // One that cannot be read is listed, so that choosing it says what is wrong.
            Err(_) if is_named_projector => self.projectors.push(entry),
            Ok(Ok(())) | Err(_) => self.models.push(entry),
        }
    }
}

fn has(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

fn entry(model: &str, label: &str, source: &str, format: &str, bytes: u64) -> Value {
    json!({ "model": model, "label": label, "source": source, "format": format, "bytes": bytes })
}

fn walk(root: &Path, folder: &Path, source: &str, left: &mut usize, found: &mut Catalog) {
    let listed = fs::read_dir(folder).into_iter().flatten().flatten().take(*left);
    let mut paths: Vec<PathBuf> = listed.map(|entry| entry.path()).collect();
    *left -= paths.len();
    paths.sort();
    let size = |path: &Path| path.metadata().ok().filter(fs::Metadata::is_file).map(|file| file.len());
    let label = |path: &Path| {
        let inner = path.strip_prefix(root).ok().filter(|inner| !inner.as_os_str().is_empty());
        let label = inner.map_or(root.file_name().unwrap_or_default(), Path::as_os_str).to_string_lossy();
        // A converted model's name ends with two digests and the extension.
        let parts = if source == "converted" { 4 } else { 1 };
        label.rsplitn(parts, '.').last().unwrap_or_default().to_owned()
    };

    let weights: u64 =
        paths.iter().filter(|path| has(path, "safetensors")).filter_map(|path| size(path)).sum();
    if let Some(name) = folder.to_str().filter(|_| weights > 0 && folder.join("config.json").is_file()) {
        found.models.push(entry(name, &label(folder), source, "safetensors", weights));
    }
    for path in &paths {
        let (Some(name), Some(file)) = (path.to_str(), path.file_name().and_then(|file| file.to_str()))
        else {
            continue;
        };
        if file.starts_with('.') {
            continue;
        }
        if path.is_dir() && path.components().count() - root.components().count() < DEPTH {
            walk(root, path, source, left, found);
        } else if has(path, "gguf") {
            let shards = shard_names(name).unwrap_or_else(|| vec![name.into()]);
            let bytes: Option<u64> = shards.iter().map(|shard| size(shard.as_ref())).sum();
            if let Some(bytes) = bytes.filter(|_| shards[0] == name) {
                found.add_gguf(path, entry(name, &label(path), source, "gguf", bytes));
            }
        }
    }
}
