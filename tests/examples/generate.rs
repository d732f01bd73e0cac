//! Writes the seeded models of the tests into a folder: `generate FOLDER`.

use std::path::PathBuf;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = PathBuf::from(std::env::args_os().nth(1).ok_or("usage: generate FOLDER")?);
    for (name, spec) in plimsoll_tests::Spec::gallery() {
        spec.contents().write(&folder.join(format!("{name}.gguf")))?;
    }
    Ok(())
}
