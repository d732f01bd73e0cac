//! The models that are on this machine.

use std::fs;
use std::path::{Path, PathBuf};

use plimsoll_engine::Home;
use plimsoll_hub::{Hub, RemoteFile};
use serde_json::{Value, json};

/// A folder may be a home directory, or have links that lead in a circle.
const DEPTH: usize = 5;
const ENTRIES: usize = 50_000;

pub(super) fn list(folders: &[PathBuf]) -> Value {
    let (mut models, mut left) = (Vec::new(), ENTRIES);
    for folder in folders {
        walk(folder, folder, "folder", &mut left, &mut models);
    }
    if let Ok(hub) = Hub::from_env() {
        for (repo, listing) in hub.repositories() {
            let is_cached = |files: &[RemoteFile]| hub.has(&listing, files);
            for quant in listing.quants().iter().filter(|quant| is_cached(&quant.files)) {
                let name = format!("{repo}:{}", quant.name);
                models.push(entry(&name, &name, "hub", "gguf", quant.size()));
            }
            for file in listing
                .files()
                .iter()
                .filter(|file| is_projector(&file.path) && is_cached(std::slice::from_ref(file)))
            {
                let name = format!("{repo}:{}", file.path);
                models.push(entry(&name, &name, "hub", "gguf", file.size));
            }
            let is_weights =
                |file: &&RemoteFile| file.path.ends_with(".safetensors") && !file.path.contains('/');
            let weights: Vec<RemoteFile> = listing.files().iter().filter(is_weights).cloned().collect();
            if !weights.is_empty() && is_cached(&weights) {
                let bytes = weights.iter().map(|file| file.size).sum();
                models.push(entry(&repo, &repo, "hub", "safetensors", bytes));
            }
        }
    }
    if let Some(converted) = Home::from_env().map(|home| home.models()) {
        walk(&converted, &converted, "converted", &mut left, &mut models);
    }
    let (projectors, models): (Vec<_>, Vec<_>) =
        models.into_iter().partition(|entry| entry["label"].as_str().is_some_and(is_projector));
    json!({ "models": models, "projectors": projectors })
}

/// Telling by its header would mean opening every file.
fn is_projector(path: &str) -> bool {
    let file = path.rsplit(['/', ':']).next().unwrap_or(path).to_lowercase();
    file.contains("mmproj") && file.ends_with(".gguf")
}

fn entry(model: &str, label: &str, source: &str, format: &str, bytes: u64) -> Value {
    json!({ "model": model, "label": label, "source": source, "format": format, "bytes": bytes })
}

fn walk(root: &Path, folder: &Path, source: &str, left: &mut usize, models: &mut Vec<Value>) {
    let listed = fs::read_dir(folder).into_iter().flatten().flatten().take(*left);
    let mut paths: Vec<PathBuf> = listed.map(|entry| entry.path()).collect();
    *left -= paths.len();
    paths.sort();
    let size = |path: &Path| path.metadata().ok().filter(fs::Metadata::is_file).map(|file| file.len());
    let has = |path: &Path, extension: &str| {
        path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
    };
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
        models.push(entry(name, &label(folder), source, "safetensors", weights));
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
            walk(root, path, source, left, models);
        } else if has(path, "gguf") {
            let shards = plimsoll_gguf::shard_names(name).unwrap_or_else(|| vec![name.into()]);
            let bytes: Option<u64> = shards.iter().map(|shard| size(shard.as_ref())).sum();
            let whole = bytes.filter(|_| shards[0] == name);
            models.extend(whole.map(|bytes| entry(name, &label(path), source, "gguf", bytes)));
        }
    }
}
