//! Text that users supply in files and on stdin.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, IsTerminal, Read};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use crate::{Result, Status, output};

/// Far more than any context holds.
const MOST_BYTES: u64 = 64 << 20;
/// How long a pipe is waited for without a word.
const QUIET_WAIT: Duration = Duration::from_millis(500);

/// All of `source`, which `name` stands for in errors.
pub(crate) fn read_bytes(name: &str, source: io::Result<impl Read>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source
        .and_then(|source| source.take(MOST_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| Status::Usage.because(format_args!("{name}: {error}")))?;
    within_limit(name, bytes)
}

/// The lines of stdin, each as soon as it has come.
#[derive(Default)]
pub(crate) struct Lines(VecDeque<String>);

impl Lines {
    /// The next one without its ending, or `None` after the last.
    pub(crate) fn read(&mut self) -> Result<Option<String>> {
        while self.0.is_empty() {
            let mut bytes = Vec::new();
            let read = io::stdin().lock().take(MOST_BYTES + 1).read_until(b'\n', &mut bytes);
            if read.map_err(|error| Status::Failed.because(format_args!("stdin: {error}")))? == 0 {
                return Ok(None);
            }
            // In UTF-16, that byte need not end a line.
            if matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
                bytes.extend(read_bytes("stdin", Ok(io::stdin()))?);
            }
            let name = "a line of stdin";
            self.0.extend(text(name, within_limit(name, bytes)?)?.lines().map(String::from));
        }
        Ok(self.0.pop_front())
    }
}

fn within_limit(name: &str, bytes: Vec<u8>) -> Result<Vec<u8>> {
    if bytes.len() as u64 > MOST_BYTES {
        return Err(Status::Usage.because(format_args!("{name} is larger than the limit of 64 MiB")));
    }
    Ok(bytes)
}

pub(crate) fn utf8(name: &str, bytes: Vec<u8>) -> Result<String> {
    String::from_utf8(bytes).map_err(|error| {
        let at = error.utf8_error().valid_up_to();
        Status::Usage.because(format_args!("{name} is not UTF-8 text (see byte {at}); save it as UTF-8"))
    })
}

/// A text file, with its lines ended by LF however it was saved. `-` is stdin.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let is_stdin = path == Path::new("-");
    let name = if is_stdin { "stdin".into() } else { path.display().to_string() };
    let bytes =
        if is_stdin { read_bytes(&name, Ok(io::stdin())) } else { read_bytes(&name, File::open(path)) };
    text(&name, bytes?)
}

/// Whether `path` is what stdin reads, as `-` and `/dev/stdin` are.
pub(crate) fn is_stdin(path: &Path) -> bool {
    let is_redirected = || same_file::Handle::stdin().ok() == same_file::Handle::from_path(path).ok();
    // Comparing opens the path, which a named pipe would block. So a pipe is known by its usual names.
    matches!(path.to_str(), Some("-" | "/dev/stdin" | "/dev/fd/0" | "/proc/self/fd/0"))
        || (path.is_file() && is_redirected())
}

/// The text that is piped or redirected to stdin, if there is any.
pub(crate) fn read_piped() -> Result<Option<String>> {
    if io::stdin().is_terminal() {
        return Ok(None);
    }
    let text = thread::scope(|scope| {
        // The channel closes when the reading ends.
        let (_reading, ended) = mpsc::channel::<()>();
        let _ = thread::Builder::new().spawn_scoped(scope, move || {
            if ended.recv_timeout(QUIET_WAIT) == Err(RecvTimeoutError::Timeout) {
                output::log(
                    "note: waiting for stdin to end, since piped text joins the prompt; </dev/null skips it",
                );
            }
        });
        read_text("-".as_ref())
    })?;
    Ok(Some(text).filter(|text| !text.trim().is_empty()))
}

fn text(name: &str, bytes: Vec<u8>) -> Result<String> {
    let text = decode(name, bytes)?;
    if text.contains('\0') {
        return Err(Status::Usage.because(format_args!(
            "{name} has NUL bytes, so it is binary, UTF-32, or UTF-16 with no byte order mark; save it as UTF-8"
        )));
    }
    // Each of several files that were joined brings its own mark.
    let text = text.replace('\u{feff}', "");
    // Old Macs, and spreadsheets on newer ones, end lines with CR alone.
    Ok(if text.contains('\n') { text.replace("\r\n", "\n") } else { text.replace('\r', "\n") })
}

/// UTF-8, or UTF-16 with a byte order mark as PowerShell writes it. The mark is dropped.
fn decode(name: &str, bytes: Vec<u8>) -> Result<String> {
    let unit: fn([u8; 2]) -> u16 = match bytes[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        [0xef, 0xbb, 0xbf, ..] => return utf8(name, bytes[3..].into()),
        _ => return utf8(name, bytes),
    };
    let (units, odd) = bytes[2..].as_chunks();
    let text = String::from_utf16(&units.iter().copied().map(unit).collect::<Vec<_>>())
        .ok()
        .filter(|_| odd.is_empty());
    text.ok_or_else(|| {
        Status::Usage.because(format_args!("{name} starts as UTF-16 text, and does not go on as it"))
    })
}
