//! Quantized models, against the same weights as floats. The CPU rounds activations too, so it is no yardstick here.

use std::fs::File;

use plimsoll_gguf::{Encoding, TensorSpec, Writer};
use plimsoll_tests::{Spec, encode, relative_error};

use crate::sandbox::Sandbox;

/// Replaces the model with one whose weights are the decoded ones.
fn decode_model(sandbox: &Sandbox, spec: &Spec) {
    let contents = spec.contents();
    let widen = |tensor: &TensorSpec| TensorSpec::new(tensor.name(), tensor.shape(), Encoding::F32).unwrap();
    let (file, tensors) =
        (File::create(sandbox.path("m.gguf")), Vec::from_iter(contents.tensors.iter().map(widen)));
    let mut writer = Writer::new(file.unwrap(), &contents.metadata, &tensors).unwrap();
    for tensor in &contents.tensors {
        let mut values = contents.values(tensor);
        tensor.encoding().decoder().unwrap().decode(&encode(tensor.encoding(), &values), &mut values);
        writer.write_data(&encode(Encoding::F32, &values)).unwrap();
    }
    writer.finish().unwrap();
}

#[test]
fn prompts_are_within_half_a_percent_and_single_tokens_are_as_near_as_the_cpus() {
    // The second has rows that are staged in several panels.
    for (encoding, blocks, hidden) in [(Encoding::Q8_0, 2, 256), (Encoding::Q4_K, 1, 40 * 256)] {
        let spec = Spec { encoding, blocks, width: 256, hidden, ..Spec::llama() };
        let Some(sandbox) = Sandbox::emulated(&spec, "mfma") else { return };
        let runs = [(18, "-dev Emulated0"), (5, "-dev Emulated0 -ub 4"), (5, "--backend cpu")];
        let found = runs.map(|(tokens, flags)| sandbox.logits(tokens, flags).0);
        decode_model(&sandbox, &spec);
        let exact = sandbox.logits(18, "--backend cpu").0;
        let [prompt, few, cpu] = found.map(|found| relative_error(&found, &exact[..found.len()]));
        println!("{encoding}: {prompt:.4} as a prompt, {few:.4} a few at a time, {cpu:.4} on the CPU");
        assert!(prompt < 0.005 && few < 1.25 * cpu, "{encoding}: {prompt}, {few}, {cpu}");
    }
}
