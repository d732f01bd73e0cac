//! The kernels that real cards select. Their subgroups and matrices are emulated in lavapipe's workgroup memory.

use crate::conformance::check;

pub const NVIDIA: &str = "emulated,software=0,dot=1,subgroup=32,matrix=16,shared=49152";
pub const AMD: &str = "emulated,software=0,dot=1,subgroup=64,matrix=16,shared=65536";
pub const INTEL: &str = "emulated,software=0,dot=1,subgroup=32,matrix=16,matrix_rows=8,shared=49152";

/// Each kernel that has teams or matrices.
const KERNELS: &[&str] = &[
    "Norm/",
    "Route/s",
    "DeltaRule/heads",
    "Attention/",
    "extension/argmax",
    "/fused",
    "/tall-",
    "MatMul/F16/",
    "MatMul/Q4_K/",
    "MatMul/Q6_K/",
];

#[test]
fn subgroups_of_32_conform() {
    check(NVIDIA, &["MatMul/Q4_K/one-few", "Attention/heads-2-on-1-size-256"]);
}

#[test]
fn subgroups_of_64_conform() {
    check(AMD, &["MatMul/Q4_K/one-few", "Attention/heads-2-on-1-size-256"]);
}

#[test]
fn matrices_of_8_rows_conform() {
    check(INTEL, &["MatMul/Q4_K/many-tokens", "Attention/heads-8-on-1-size-128"]);
}

#[test]
#[ignore = "slow"]
fn the_kernels_conform_as_on_nvidia() {
    check(NVIDIA, KERNELS);
}

#[test]
#[ignore = "slow"]
fn the_kernels_conform_as_on_amd() {
    check(AMD, KERNELS);
}

#[test]
#[ignore = "slow"]
fn the_kernels_conform_as_on_intel() {
    check(INTEL, KERNELS);
}
