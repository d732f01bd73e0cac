//! The PTX in `ptx/`, which the example `embed` makes from the kernels' sources.
//!
//! It is for the instruction set of CUDA 12.0, which every driver from 525 on compiles for its own cards. A module's
//! file is one Brotli stream of its PTX for each target, with a zero after each.

use std::io::{self, BufRead, BufReader};

use plimsoll_gpu_common::kernels::Module;

/// The version of NVRTC that makes it.
pub const COMPILER: (u32, u32) = (12, 0);

/// Where the kernels' text changes, in the files' order. A card runs the newest that it can; the last is Hopper's alone.
pub const TARGETS: [&str; 5] = ["compute_70", "compute_75", "compute_80", "compute_90", "compute_90a"];

macro_rules! files {
    ($($name:ident)*) => {
        &[$((stringify!($name), include_bytes!(concat!("../ptx/", stringify!($name), ".br")))),*]
    };
}

static FILES: &[(&str, &[u8])] = files!(
    core head64 head128 head256 F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ3_S
    IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_S IQ1_M TQ1_0 TQ2_0 MXFP4 NVFP4 Q1_0 Q2_0 F8_E4M3
);

/// One module's PTX for one of the targets.
pub fn text(module: Module, target: &str) -> io::Result<Vec<u8>> {
    let file = FILES.iter().find(|(name, _)| *name == module.to_string()).ok_or(io::ErrorKind::NotFound)?.1;
    let index = TARGETS.iter().position(|&known| known == target).ok_or(io::ErrorKind::NotFound)?;
    let mut texts = BufReader::new(brotli_decompressor::Decompressor::new(file, 1 << 16));
    (0..index).try_for_each(|_| texts.skip_until(0).map(drop))?;
    let mut text = Vec::new();
    texts.read_until(0, &mut text).map(|_| text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_was_made_from_todays_sources() {
        let today = format!("{:016x}", plimsoll_gpu_common::kernels::fingerprint());
        assert_eq!(include_str!("../ptx/fingerprint").trim(), today, "run `.ci/ptx write`");
    }

    #[test]
    fn every_kernel_is_there_for_a_driver_of_cuda_12_0() {
        for module in Module::all() {
            for target in [TARGETS[0], TARGETS[4]] {
                let text = String::from_utf8(text(module, target).unwrap()).unwrap();
                let head = format!(".version 8.0\n.target {}\n", target.replace("compute", "sm"));
                assert!(text.contains(&head) && text.ends_with('\0'), "{module} for {target}");
                for kernel in module.kernels() {
                    assert!(text.contains(&format!(".entry {}(", kernel.name())), "{kernel:?} for {target}");
                }
            }
        }
    }
}
