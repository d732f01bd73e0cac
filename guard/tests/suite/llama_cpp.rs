//! A plan as llama.cpp's flags.

use plimsoll_placement::{Bytes, Device};

use crate::models::{Model, machine};
use crate::{dense, moe, plan};

fn flags(model: &Model, machine: &[Device], line: &str) -> String {
    let args = plan(model, machine, &format!("-c 1024 {line}")).llama_cpp_args.join(" ");
    args.strip_prefix("-c 1024 ").unwrap().into()
}

#[test]
fn only_the_gpus_in_use_are_named_with_their_layers_as_shares() {
    assert_eq!(flags(&dense(), &machine(999, &[]), ""), "-ngl 0 -fit off -dev none");
    assert_eq!(flags(&dense(), &machine(999, &[0, 999]), ""), "-ngl 5 -fit off -dev CUDA1");
    assert_eq!(
        flags(&dense(), &machine(999, &[110, 0, 310]), ""),
        "-ngl 4 -fit off -dev CUDA0,CUDA2 -ts 1,3"
    );
}

#[test]
fn tensor_parallelism_keeps_its_shares() {
    let found = flags(&dense(), &machine(999, &[999, 999]), "-sm tensor -ts 3,1");
    assert_eq!(found, "-ngl 5 -fit off -dev CUDA0,CUDA1 -ts 0.7500,0.2500 -sm tensor");
}

#[test]
fn spilled_tensors_become_overrides_after_the_stated_ones() {
    let amd = [Device::host(Bytes::gib(9)), Device::describe("hip:530M", &[]).unwrap()];
    let overrides = [
        "output=ROCm0",
        r"^blk\.(1|2)\.ffn_down_exps\.weight$=CPU",
        r"^blk\.(1)\.ffn_gate_exps\.weight$=CPU",
        r"^blk\.(1)\.ffn_up_exps\.weight$=CPU",
    ];
    let found = flags(&moe(), &amd, "-ot output=HIP0");
    assert_eq!(found, format!("-ngl 5 -fit off -dev ROCm0 -ot {}", overrides.join(",")));
}

#[test]
fn a_tensors_name_cannot_add_syntax_to_a_pattern() {
    let mut model = Model::dense(1, 1).with_experts(0, 8);
    model.blocks()[0].parts.truncate(2);
    model.blocks()[0].parts[1].name = "a,b=(12'é".into();
    assert!(flags(&model, &machine(99, &[99]), "-cmoe").ends_with("-ot ^a.b..(12)..$=CPU"));
}

#[test]
fn settings_are_passed_on_where_they_are_not_the_defaults() {
    let found = flags(&dense(), &machine(999, &[]), "-ctk q8_0 -nkvo -ub 64 -np 2 --mlock");
    assert_eq!(found, "-ngl 0 -fit off -dev none -ctk q8_0 -nkvo -ub 64 -np 2 -kvu --mlock");
    let found = flags(&dense(), &machine(999, &[]), "-ctv f32 --no-mmap");
    assert_eq!(found, "-ngl 0 -fit off -dev none -ctv f32 --no-mmap");
}
