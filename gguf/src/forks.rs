//! The tensor types of llama.cpp's forks, which are refused by name.
//!
//! Some have a number that llama.cpp has given to another type, and no key says which is meant. Read as llama.cpp's
//! type, such a tensor may well lie inside the file and give nonsense. Only the bytes that it spans tell them apart.

use crate::{Encoding, Error, Tensor};

/// Those whose numbers forks use too.
const CONTESTED: [Encoding; 3] = [Encoding::Q1_0, Encoding::Q2_0, Encoding::F8_E4M3];

const STANDARD: &str = "use a file that was made for llama.cpp itself";
const GROUPS_OF_64: &str = "use the model's Q2_0 file with groups of 64, which may have `g64` in its name";

/// A fork's type that has the number of `encoding`, and blocks of `values` in `bytes`.
struct Rival {
    encoding: Encoding,
    values: u64,
    bytes: u64,
    name: &'static str,
    remedy: &'static str,
}

const RIVALS: [Rival; 2] = [
    Rival {
        encoding: Encoding::Q2_0,
        values: 128,
        bytes: 34,
        name: "Prism's Q2_0 with groups of 128",
        remedy: GROUPS_OF_64,
    },
    Rival {
        encoding: Encoding::F8_E4M3,
        values: 32,
        bytes: 33,
        name: "FP8 with block scales, such as Unsloth's MXFP8",
        remedy: "use a file that has this tensor in another type, such as Q8_0",
    },
];

/// The error for a type number that llama.cpp does not have.
pub(crate) fn unknown_type(tensor: String, id: u32) -> Error {
    let (name, remedy) = match id {
        142 => ("Prism's PQ2_0", GROUPS_OF_64),
        143 => ("Prism's PTQ1_0", GROUPS_OF_64),
        // The forks number these differently, even among themselves.
        44..=47 => ("one of TurboQuant's, such as TQ3_1S or TQ4_1S", STANDARD),
        133..=141 | 144..=158 => ("one of ik_llama.cpp's, such as IQ4_K or IQ4_KS", STANDARD),
        _ => return Error::UnknownEncoding { tensor, id },
    };
    Error::ForkEncoding { tensor, id, name, remedy }
}

/// Checks that each tensor of a contested type spans the bytes of that type. `tensors` are in the order of their
/// offsets, which count from the start of the data, and the file has `data_bytes` from there on.
pub(crate) fn check_spans(tensors: &[&mut Tensor], data_bytes: u64, alignment: u64) -> Result<(), Error> {
    let mut confirmed = [false; CONTESTED.len()];
    for (index, tensor) in tensors.iter().enumerate() {
        let encoding = tensor.encoding();
        let Some(kind) = CONTESTED.iter().position(|&own| own == encoding) else { continue };
        let next = tensors.get(index + 1);
        let span = next.map_or(data_bytes, |next| next.offset).saturating_sub(tensor.offset);
        let is_filled_by = |bytes: u64| span.checked_sub(bytes).is_some_and(|padding| padding < alignment);
        let rival = RIVALS.iter().find(|rival| {
            rival.encoding == encoding
                && tensor.shape().first().is_some_and(|row| row.is_multiple_of(rival.values))
                && (tensor.values() / rival.values).checked_mul(rival.bytes).is_some_and(is_filled_by)
        });
        if is_filled_by(tensor.bytes()) {
            // A tiny tensor may fill its span either way.
            confirmed[kind] |= rival.is_none();
            continue;
        }
        // A file may be cut short, which the caller reports, or have something appended.
        let is_excused = next.is_none() && (confirmed[kind] || (rival.is_none() && span < tensor.bytes()));
        if is_excused {
            continue;
        }
        let expected = tensor.bytes();
        let tensor = tensor.name().into();
        return Err(match rival {
            Some(&Rival { name, remedy, .. }) => {
                Error::ForkEncoding { tensor, id: encoding.id(), name, remedy }
            }
            None => Error::Span { tensor, encoding, expected, found: span },
        });
    }
    Ok(())
}
