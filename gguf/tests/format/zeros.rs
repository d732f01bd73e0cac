//! The zeros of an unfinished download, and those of a sound model.

use plimsoll_gguf::{Encoding, Error, Header, Metadata, TensorSpec, Writer, check_tail};

const ROW: usize = 256 * 4;
const MATRIX: usize = 64 * ROW;

/// Tensors with no zero byte. A name that ends in `s` has eight experts, and a norm or a bias is one row.
fn file(names: &[&str]) -> Vec<u8> {
    let spec = |&name: &&str| {
        let shape: &[u64] = match name {
            _ if name.contains("norm") || name.contains("bias") => &[256],
            _ if name.ends_with('s') => &[256, 8, 8],
            _ => &[256, 64],
        };
        TensorSpec::new(name, shape, Encoding::F32).unwrap()
    };
    let specs = Vec::from_iter(names.iter().map(spec));
    let mut writer = Writer::new(Vec::new(), &Metadata::new(), &specs).unwrap();
    specs.iter().for_each(|spec| writer.write_data(&vec![1; spec.bytes() as usize]).unwrap());
    writer.finish().unwrap()
}

/// The tensor that is blamed once the last `zeros` bytes are zeros.
fn blamed(mut file: Vec<u8>, zeros: usize) -> Option<String> {
    let start = file.len() - zeros;
    file[start..].fill(0);
    let header = Header::read(file.clone()).unwrap();
    let tensors =
        header.tensors().iter().map(|tensor| (&**tensor, tensor.range(), tensor.name() != "unused"));
    match check_tail(&file, tensors) {
        Err(Error::ZeroTail { tensor }) => Some(tensor),
        outcome => outcome.map(|()| None).unwrap(),
    }
}

#[test]
fn a_tail_of_zeros_is_blamed_on_the_tensor_in_which_it_starts() {
    for (names, zeros, expected) in [
        (&["a", "b", "c"][..], 2 * MATRIX + 5000, "a"),
        (&["a", "b", "c"], MATRIX, "c"),
        (&["a", "ffn_down"], 4 * ROW, "ffn_down"),
        (&["a", "b"], 100, "b"),
        (&["a", "norm.weight"], 200, "norm.weight"),
        (&["a", "norm.weight"], ROW, "norm.weight"),
        (&["a", "b.bias", "unused"], MATRIX + ROW + 500, "a"),
        (&["a", "output.weight"], 8 * ROW + 500, "output.weight"),
        (&["a", "output.weight"], 40 * ROW, "output.weight"),
        (&["a", "ffn_down_exps"], 9 * ROW, "ffn_down_exps"),
    ] {
        assert_eq!(blamed(file(names), zeros).as_deref(), Some(expected), "{names:?}, {zeros}");
    }
}

#[test]
fn the_zeros_of_sound_models_pass() {
    for (names, zeros) in [
        (&["a", "b"][..], 0),
        (&["a", "b"], 12),
        (&["a", "b"], ROW),
        (&["a", "k.bias", "v.bias"], 2 * ROW + 2),
        (&["a", "unused"], MATRIX),
        (&["a", "output.weight"], 24 * ROW + 2),
        (&["a", "token_embd.weight", "output.bias"], 9 * ROW),
        (&["a", "ffn_up"], 8 * ROW),
        (&["a", "ffn_down_exps"], 8 * ROW),
    ] {
        assert_eq!(blamed(file(names), zeros), None, "{names:?}, {zeros}");
    }
    let mut padded_columns = file(&["ffn_down"]);
    padded_columns.rchunks_mut(ROW).take(64).for_each(|row| row[ROW - 300..].fill(0));
    assert_eq!(blamed(padded_columns, 300), None);
}

#[test]
fn a_gap_that_takes_in_a_norm_is_found_and_zero_gains_alone_pass() {
    let mut file = file(&["a", "norm.weight", "b"]);
    let norm = Header::read(file.clone()).unwrap().tensors()[1].clone();
    let range = norm.range().start as usize..norm.range().end as usize;
    file[range.clone()].fill(0);
    norm.check_values(&file[range.clone()], &file).unwrap();
    file[range.start - 5000..range.end + 5000].fill(0);
    assert!(matches!(norm.check_values(&file[range], &file), Err(Error::ZeroGap { .. })));
}
