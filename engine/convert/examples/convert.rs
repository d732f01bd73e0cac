//! Converts without the rest of the program.
//!
//! `convert SOURCE OUT.gguf TYPE` writes a file. `convert SOURCE` prints the header that an F32 file would have.

use std::path::Path;
use std::process::ExitCode;

use plimsoll_convert::{FileType, convert, notes, preview};

type Result = std::result::Result<(), Box<dyn std::error::Error>>;

fn write(source: &Path, output: &Path, file_type: &str) -> Result {
    notes(source)?.iter().for_each(|note| eprintln!("note: {note}"));
    let summary = convert(source, output, file_type.parse()?, &mut |_, _| {})?;
    println!("{} tensors in {} bytes", summary.tensors, summary.bytes);
    Ok(())
}

fn show(source: &Path) -> Result {
    let model = preview(source, FileType::F32)?;
    model.header().metadata().for_each(|(key, value)| println!("{key} {value}"));
    model.tensors().iter().for_each(|tensor| println!("{} {:?}", tensor.name(), tensor.shape()));
    Ok(())
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let result = match &arguments[..] {
        [source] => show(Path::new(source)),
        [source, output, file_type] => write(Path::new(source), Path::new(output), file_type),
        _ => Err("usage: convert SOURCE [OUT.gguf TYPE]".into()),
    };
    result.inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
