//! Where a card's kernels come from: this library, or NVRTC.

use plimsoll_backend_api::{Error, ErrorKind, Result};
use plimsoll_gpu_common::Matrices;
use plimsoll_gpu_common::kernels::{Module, Nvrtc};

use crate::system::Card;

/// A target, a module's name, and its deflated image.
type Image = (&'static str, &'static str, &'static [u8]);

/// The compiler's version, and what it made when this was built.
static EMBEDDED: ((u32, u32), &[Image]) = include!(concat!(env!("OUT_DIR"), "/embedded.rs"));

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
        let embedded = EMBEDDED.1.iter().map(|image| image.0);
        let fitting = embedded.filter(|target| loads(target, EMBEDDED.0, *architecture, *driver));
        if let Some(target) = fitting.max_by_key(|target| (architecture_of(target), *target)) {
            return Ok(Self { nvrtc: None, target: target.into() });
        }
        let compiled = Nvrtc::find().find_map(|nvrtc| {
            let target = nvrtc.target_for(*architecture)?;
            loads(&target, nvrtc.version, *architecture, *driver)
                .then_some(Self { nvrtc: Some(nvrtc), target })
        });
        compiled.ok_or_else(|| {
            Error::unsupported(format!(
                "this build has no kernels for {name} (sm_{architecture}) on a driver for CUDA {}.{}, and found no NVRTC \
                 to compile them: run `pip install nvidia-cuda-nvrtc-cu12`, or install the CUDA toolkit, and set \
                 PLIMSOLL_NVRTC to libnvrtc's folder if it is still not found",
                driver.0, driver.1
            ))
        })
    }

    /// The architecture that they are compiled for, which may be older than the card's.
    pub(crate) fn architecture(&self) -> u32 {
        architecture_of(&self.target)
    }

    pub(crate) fn matrices(&self) -> Matrices {
        match self.architecture() {
            90 if self.target.ends_with('a') => Matrices::Warpgroups,
            75.. => Matrices::Warps,
            _ => Matrices::Other,
        }
    }

    pub(crate) fn identity(&self) -> String {
        format!("{} {:?}", self.target, self.nvrtc.as_ref().map_or(EMBEDDED.0, |nvrtc| nvrtc.version))
    }

    /// Whether each is compiled when it is asked for.
    pub(crate) fn are_compiled(&self) -> bool {
        self.nvrtc.is_some()
    }

    pub(crate) fn image(&self, module: Module) -> Result<Vec<u8>> {
        if let Some(nvrtc) = &self.nvrtc {
            let image = nvrtc.compile(module, &self.target, &[]).map(|compiled| compiled.image);
            return image.map_err(|error| Error::new(ErrorKind::DEVICE, error.to_string()));
        }
        let found = EMBEDDED.1.iter().find(|image| image.0 == self.target && image.1 == module.to_string());
        let image = found.and_then(|image| miniz_oxide::inflate::decompress_to_vec(image.2).ok());
        image.ok_or_else(|| {
            Error::new(ErrorKind::DEVICE, format!("the embedded {module} kernels are damaged"))
        })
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
