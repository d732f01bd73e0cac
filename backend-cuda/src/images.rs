//! Where a card's kernels come from: the embedded PTX, or NVRTC if that is asked for.

use std::env;

use plimsoll_backend_api::{Error, ErrorKind, Result};
use plimsoll_gpu_common::Feature::{self, Heads, Int8, TensorCores, Wgmma};
use plimsoll_gpu_common::kernels::{Module, NO_TENSOR_CORES, Nvrtc, edited_sources};

use crate::ptx;
use crate::system::Card;

/// Names the embedded target to use in place of the newest that a card runs.
const TARGET_VARIABLE: &str = "PLIMSOLL_CUDA_PTX";

const OLDEST: u32 = 70;

pub(crate) struct Images {
    /// Absent if they are embedded.
    nvrtc: Option<Nvrtc>,
    target: String,
}

fn architecture_of(target: &str) -> u32 {
    target.rsplit('_').next().and_then(|number| number.trim_end_matches('a').parse().ok()).unwrap_or(u32::MAX)
}

/// Whether a driver loads what a compiler made for `target` on a card. PTX needs a driver as new as its compiler,
/// and machine code one of the same major version. A target that ends in `a` has instructions that later cards lack.
fn loads(target: &str, compiler: (u32, u32), card: u32, driver: (u32, u32)) -> bool {
    if target.starts_with("sm") {
        architecture_of(target) == card && compiler.0 <= driver.0
    } else if target.ends_with('a') {
        architecture_of(target) == card && compiler <= driver
    } else {
        architecture_of(target) <= card && compiler <= driver
    }
}

impl Images {
    pub(crate) fn for_card(card: &Card) -> Result<Self> {
        let Card { name, architecture, driver, .. } = card;
        if *architecture < OLDEST {
            let advice = "--backend vulkan may run it";
            return Err(Error::unsupported(format!(
                "{name} is sm_{architecture}, and CUDA needs sm_{OLDEST}; {advice}"
            )));
        }
        if edited_sources().is_some() || env::var_os("PLIMSOLL_NVRTC").is_some() {
            let compiled = Nvrtc::find().find_map(|nvrtc| {
                let target = nvrtc.target_for(*architecture)?;
                loads(&target, nvrtc.version, *architecture, *driver)
                    .then_some(Self { nvrtc: Some(nvrtc), target })
            });
            if compiled.is_some() || edited_sources().is_some() {
                return compiled.ok_or_else(|| {
                    Error::unsupported(format!(
                        "PLIMSOLL_KERNEL_SOURCES needs an NVRTC for sm_{architecture} and CUDA {}.{}: run `pip install \
                         nvidia-cuda-nvrtc-cu12`, and set PLIMSOLL_NVRTC to its folder if it is still not found",
                        driver.0, driver.1
                    ))
                });
            }
        }
        let runs = |target: &&str| loads(target, ptx::COMPILER, *architecture, *driver);
        let targets = Vec::from_iter(ptx::TARGETS.into_iter().filter(runs));
        let target = env::var(TARGET_VARIABLE).unwrap_or_else(|_| targets[targets.len() - 1].into());
        if !targets.contains(&target.as_str()) {
            return Err(Error::invalid(format!(
                "{TARGET_VARIABLE} takes {} on {name}, not {target:?}",
                targets.join(", ")
            )));
        }
        Ok(Self { nvrtc: None, target })
    }

    /// The architecture that they are compiled for, which may be older than the card's.
    pub(crate) fn architecture(&self) -> u32 {
        architecture_of(&self.target)
    }

    /// The kernels that they have for tensor cores.
    pub(crate) fn tensor_cores(&self) -> &'static [Feature] {
        match self.architecture() {
            90 if self.target.ends_with('a') => &[Wgmma, Int8, Heads, TensorCores],
            75.. => &[Int8, Heads, TensorCores],
            _ => &[],
        }
    }

    pub(crate) fn identity(&self) -> String {
        let (major, minor) = self.nvrtc.as_ref().map_or(ptx::COMPILER, |nvrtc| nvrtc.version);
        format!("{} from NVRTC {major}.{minor}", self.target)
    }

    /// Whether each is compiled when it is asked for.
    pub(crate) fn are_compiled(&self) -> bool {
        self.nvrtc.is_some()
    }

    pub(crate) fn image(&self, module: Module, without: &[Feature]) -> Result<Vec<u8>> {
        let target = if without.contains(&Wgmma) { self.target.trim_end_matches('a') } else { &self.target };
        let plain = without.contains(&TensorCores);
        let failed = |message: String| Error::new(ErrorKind::DEVICE, message);
        let Some(nvrtc) = &self.nvrtc else {
            let text = ptx::text(module, if plain { ptx::TARGETS[0] } else { target });
            return text
                .map_err(|error| failed(format!("the embedded {module} kernels are damaged: {error}")));
        };
        let compiled = nvrtc.compile(module, target, plain.then_some(NO_TENSOR_CORES).as_slice());
        compiled.map(|compiled| compiled.image).map_err(|error| failed(error.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ptx_needs_a_driver_as_new_as_its_compiler_and_machine_code_its_own_card() {
        assert!(loads("compute_90", (12, 9), 120, (12, 9)));
        assert!(!loads("compute_90", (12, 9), 90, (12, 8)));
        assert!(!loads("compute_90", (12, 9), 89, (13, 0)));
        assert!(loads("compute_90a", (12, 9), 90, (12, 9)));
        assert!(!loads("compute_90a", (12, 9), 120, (12, 9)));
        assert!(loads("sm_90", (13, 5), 90, (13, 0)));
        assert!(!loads("sm_90", (13, 0), 90, (12, 9)));
        assert!(!loads("sm_90", (12, 9), 100, (13, 0)));
    }
}
