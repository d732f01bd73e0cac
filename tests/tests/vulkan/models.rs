//! Seeded models against the CPU: the logits, allocated equal to planned, and no op left to the CPU.

use plimsoll_gguf::Encoding;
use plimsoll_tests::{AdapterSpec, Agreement, Mode};

use crate::with_devices;

fn agreement(modes: &[Mode], only: &[&str]) -> Option<Agreement> {
    let count = if modes.contains(&Mode::Layer) { 2 } else { 1 };
    let mut check = Agreement::new(&with_devices(count)?.0, &["Vulkan0", "Vulkan1"][..count]);
    check.modes = modes.into();
    check.singly = 4;
    check.only = only.iter().map(|&name| name.into()).collect();
    Some(check)
}

fn diverge_little(only: &[&str]) {
    let Some(mut check) = agreement(&[Mode::Full], only) else { return };
    check.encoding = Encoding::Q8_0;
    check.singly = 8;
    check.assert();
}

#[test]
fn a_model_with_experts_agrees_at_full_and_partial_offload() {
    agreement(&[Mode::Full, Mode::Partial], &["granitemoe-moe-extras"]).inspect(|check| check.assert());
}

#[test]
fn a_model_agrees_on_two_devices() {
    agreement(&[Mode::Layer, Mode::Tensor], &["granitemoe-moe-extras"]).inspect(|check| check.assert());
}

#[test]
#[ignore = "slow"]
fn every_draft_head_agrees_with_the_cpu() {
    with_devices(1).inspect(|(plugin, device)| plimsoll_tests::assert_heads_agree(plugin, &device.id));
}

#[test]
fn every_projector_agrees_with_the_cpu() {
    with_devices(1).inspect(|(plugin, device)| plimsoll_tests::assert_projectors_agree(plugin, &device.id));
}

#[test]
fn a_quantized_model_diverges_from_exact_arithmetic_no_more_than_on_the_cpu() {
    diverge_little(&["qwen3moe-moe-extras"]);
}

#[test]
fn an_adapter_of_an_odd_rank_agrees_on_a_quantized_model() {
    let Some(mut check) = agreement(&[Mode::Full], &["granitemoe-moe-extras"]) else { return };
    check.encoding = Encoding::Q8_0;
    check.adapter = Some(AdapterSpec { encoding: Encoding::F16, ..AdapterSpec::ODD });
    check.assert();
}

#[test]
#[ignore = "slow"]
fn every_architecture_agrees_in_every_mode() {
    agreement(&Mode::ALL, &[]).inspect(|check| check.assert());
}

#[test]
#[ignore = "slow"]
fn every_quantized_architecture_diverges_no_more_than_on_the_cpu() {
    diverge_little(&[]);
}
