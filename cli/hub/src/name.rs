//! How a user names a model on the hub.

use std::fmt;

use crate::cache::is_safe_path;
use crate::quant::{is_gguf, label};
use crate::url::unescape;

/// First segments of the hub's addresses that are not owners of models.
const NOT_OWNERS: [&str; 9] =
    ["api", "blog", "collections", "datasets", "docs", "models", "papers", "settings", "spaces"];

/// A repository, with an optional revision, and an optional quant or GGUF file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RepoName {
    repo: String,
    revision: Option<String>,
    /// A file if it ends in `.gguf`, and otherwise a quant.
    choice: Option<String>,
}

impl RepoName {
    /// Reads `owner/repo[@REVISION][:QUANT|:FILE.gguf]`, or an address on huggingface.co or hf.co.
    ///
    /// What can only be a path, such as `dir/name.gguf`, `./x` or `/x`, is not a repository. No disk is
    /// consulted, so the caller decides whether an existing folder `a/b` wins.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let name = match on_the_hub(text) {
            Some(path) => Self::from_address(path)?,
            None => Self::from_short(text).filter(|name| name.repo != text || !is_model_file(text))?,
        };
        let (owner, repo) = name.repo.split_once('/')?;
        let parts_are_safe = name.revision.iter().chain(&name.choice).all(|part| is_safe_path(part));
        (is_identifier(owner) && is_identifier(repo) && parts_are_safe).then_some(name)
    }

    fn from_short(text: &str) -> Option<Self> {
        let split = |text: &str, mark| match text.split_once(mark) {
            Some((before, after)) => (before.to_owned(), Some(after.to_owned())),
            None => (text.to_owned(), None),
        };
        let (rest, choice) = split(text, ':');
        let (repo, revision) = split(&rest, '@');
        repo.contains('/').then_some(Self { repo, revision, choice })
    }

    fn from_address(address: &str) -> Option<Self> {
        let address = address.split('#').next()?;
        let (path, query) = address.split_once('?').unwrap_or((address, ""));
        let segments: Vec<String> =
            path.trim_end_matches('/').split('/').map(unescape).collect::<Option<_>>()?;
        let segments: Vec<&str> = segments.iter().map(String::as_str).collect();
        let [owner, repo, page @ ..] = &segments[..] else { return None };
        if NOT_OWNERS.contains(owner) {
            return None;
        }
        let mut name = Self::from_short(&format!("{owner}/{}", repo.strip_suffix(".git").unwrap_or(repo)))?;
        if let ["tree" | "blob" | "resolve" | "raw", rest @ ..] = page
            && !rest.is_empty()
        {
            let (revision, inside) = rest.split_at(if let ["refs", _, _, ..] = rest { 3 } else { 1 });
            name.revision = Some(revision.join("/")).filter(|revision| revision != "main");
            name.choice = match inside.last() {
                Some(file) if is_gguf(file) => Some(inside.join("/")),
                Some(folder) if page[0] == "tree" => label(folder),
                _ => None,
            };
        }
        // The hub's file viewer keeps the chosen GGUF in the query.
        if let Some(file) = query.split('&').find_map(|pair| pair.strip_prefix("show_file_info=")) {
            name.choice = unescape(file).filter(|file| is_gguf(file)).or(name.choice);
        }
        Some(name)
    }

    /// `owner/repo`.
    pub fn repo(&self) -> &str {
        &self.repo
    }

    /// The branch, tag or commit: `main` unless one was named.
    pub fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or("main")
    }

    /// The quant, as it was typed.
    pub fn quant(&self) -> Option<&str> {
        self.choice.as_deref().filter(|choice| !is_gguf(choice))
    }

    /// The path of the GGUF file in the repository, if one was named.
    pub fn file(&self) -> Option<&str> {
        self.choice.as_deref().filter(|choice| is_gguf(choice))
    }

    /// The repository and any revision, for messages.
    pub(crate) fn place(&self) -> String {
        Self { choice: None, ..self.clone() }.to_string()
    }
}

/// The short form, `owner/repo[@REVISION][:QUANT|:FILE.gguf]`.
impl fmt::Display for RepoName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repo)?;
        self.revision.iter().try_for_each(|revision| write!(f, "@{revision}"))?;
        self.choice.iter().try_for_each(|choice| write!(f, ":{choice}"))
    }
}

/// What follows the host, if `text` is an address on the hub.
fn on_the_hub(text: &str) -> Option<&str> {
    let rest = ["https://", "http://"].iter().find_map(|scheme| text.strip_prefix(scheme)).unwrap_or(text);
    let (host, path) = rest.split_once('/')?;
    let host = host.to_ascii_lowercase();
    matches!(host.trim_start_matches("www."), "huggingface.co" | "hf.co").then_some(path)
}

fn is_model_file(text: &str) -> bool {
    is_gguf(text) || text.to_ascii_lowercase().ends_with(".safetensors")
}

/// The hub's rule for the name of an owner or a repository. `--` is the separator in the cache's folders.
fn is_identifier(text: &str) -> bool {
    (1..=96).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && !text.starts_with(['.', '-'])
        && !text.contains("--")
        && !text.contains("..")
}
