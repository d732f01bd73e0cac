//! Writes models in the shapes of real ones.
//!
//! `cargo run --release -p plimsoll-tests --example shapes -- [--whole] FOLDER SHAPE-ENCODING...`
//!
//! A model for timing has random weights, and is cut to a few layers. With `--whole` it has every layer and no weights,
//! takes no disk, and is for `plimsoll plan`. All its matrices have the encoding, as in `4b-iq3_s`, which may also be
//! `q4_k_m`. With no arguments, it lists the shapes.

use std::error::Error;
use std::path::PathBuf;

use plimsoll_tests::{Mix, Shape};

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1).peekable();
    let is_whole = arguments.next_if(|argument| argument == "--whole").is_some();
    let Some(folder) = arguments.next().map(PathBuf::from) else {
        Shape::all().for_each(|shape| println!("{}", shape.name));
        return Ok(());
    };
    std::fs::create_dir_all(&folder)?;
    for name in arguments {
        let (shape, encoding) = name.rsplit_once('-').ok_or("a name is SHAPE-ENCODING")?;
        let shape = Shape::all().find(|own| own.name == shape).ok_or(format!("no shape is {shape}"))?;
        let mix = Mix::named(encoding).ok_or(format!("no encoding is {encoding}"))?;
        let path = folder.join(format!("{name}.gguf"));
        if is_whole {
            shape.whole(mix).write_sparse(&path)?
        } else {
            shape.write_cut(mix, &path)?
        }
        println!("{}", path.display());
    }
    Ok(())
}
