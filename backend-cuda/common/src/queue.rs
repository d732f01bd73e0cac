//! Sends launches to the card: one by one for a prompt, and as a captured graph for a few tokens.

use std::collections::HashMap;
use std::env;
use std::ffi::CString;
use std::sync::Arc;

use plimsoll_backend_api::{Error, Result};
use plimsoll_gpu_kernels::{Kernel, Module};

use crate::owned::Owned;
use crate::run::FEW_ROWS;
use crate::step::Size;
use crate::vendor::explained;
use crate::{Driver, Handle, Kind, Launch, Matrices, Stored, Traits};

/// The launches in all graphs that are kept. It bounds their memory, which is part of the reserve.
const MOST_CAPTURED: usize = 8192;

/// The most blocks along the second and third sides of a grid. Along the first, HIP counts threads in 32 bits.
const MOST_BLOCKS: [u32; 3] = [(1 << 24) - 1, 65_535, 65_535];

struct Captured {
    graph: Owned,
    launches: usize,
    last_used: u64,
}

pub(crate) struct Queue {
    driver: Arc<dyn Driver>,
    /// The card's, less what is switched off.
    pub(crate) traits: Traits,
    functions: HashMap<Kernel, Handle>,
    /// By the programs' numbers and the step's size.
    graphs: HashMap<(Vec<u64>, Size), Captured>,
    /// Each with its image, which ROCm goes on reading. They come after the graphs, which use them.
    modules: Vec<(Owned, Vec<u64>)>,
    clock: u64,
}

impl Queue {
    pub(crate) fn new(driver: &Arc<dyn Driver>) -> Result<Self> {
        let mut traits = driver.traits().clone();
        for word in env::var("PLIMSOLL_GPU_WITHOUT").unwrap_or_default().split(',').map(str::trim) {
            match word {
                "" => {}
                "graphs" => traits.captures = false,
                "overlap" => traits.overlaps = false,
                "wgmma" => traits.matrices = traits.matrices.min(Matrices::Warps),
                "heads" => traits.matrices = Matrices::Other,
                _ => {
                    return Err(Error::invalid(format!(
                        "PLIMSOLL_GPU_WITHOUT takes graphs, overlap, wgmma and heads, not {word:?}"
                    )));
                }
            }
        }
        let (functions, graphs, modules) = Default::default();
        Ok(Self { driver: Arc::clone(driver), traits, functions, graphs, modules, clock: 0 })
    }

    /// A module's code, from an earlier run if it would have to be compiled.
    fn image(&self, module: Module) -> Result<Vec<u8>> {
        let Some(compiler) = &self.traits.compiler else { return self.driver.image(module) };
        let stored = Stored::about(module, compiler, "image");
        stored.read().map_or_else(|| self.driver.image(module).inspect(|image| stored.write(image)), Ok)
    }

    pub(crate) fn load(&mut self, module: Module) -> Result<()> {
        let kernels = module.kernels();
        if self.functions.contains_key(&kernels[0]) {
            return Ok(());
        }
        // Machine code is an ELF file that drivers read in place, so it is aligned. Text needs a zero at its end.
        let bytes = self.image(module)?;
        let mut image = vec![0u64; bytes.len() / 8 + 1];
        bytemuck::cast_slice_mut(&mut image)[..bytes.len()].copy_from_slice(&bytes);
        // SAFETY: it is this driver's image, and is dropped after the module.
        let loaded = unsafe { self.driver.load(&image) };
        let loaded =
            loaded.map_err(|error| explained(format!("the {module} kernels do not load"), &error))?;
        self.modules.push((Owned::new(&self.driver, Kind::Module, loaded), image));
        let function = |kernel: Kernel| {
            let name = CString::new(kernel.name()).expect("a name has no zero");
            Ok((kernel, self.driver.function(loaded, &name)?))
        };
        let functions = kernels.into_iter().map(function).collect::<Result<Vec<_>>>()?;
        self.functions.extend(functions);
        Ok(())
    }

    /// Launches kernels that are loaded. The first follows a copy or nothing, so it overlaps nothing.
    pub(crate) fn launch(&self, launches: &[Launch], overlap: bool) -> Result<()> {
        launches.iter().enumerate().try_for_each(|(index, launch)| {
            if launch.grid.iter().zip(MOST_BLOCKS).any(|(&blocks, most)| blocks > most) {
                return Err(Error::invalid(format!(
                    "{:?} needs a grid of {:?}, past {MOST_BLOCKS:?}",
                    launch.kernel, launch.grid
                )));
            }
            let launched = self.driver.launch(self.functions[&launch.kernel], launch, overlap && index > 0);
            launched.map_err(|error| explained(format!("{:?}", launch.kernel), &error))
        })
    }

    /// Runs what `build` makes for these programs and this size, which is asked for only if no graph has it.
    pub(crate) fn run(
        &mut self,
        programs: Vec<u64>,
        size: Size,
        build: impl FnOnce(&Traits) -> Vec<Launch>,
    ) -> Result<()> {
        let (key, few) = ((programs, size), size.tokens <= FEW_ROWS);
        self.clock += 1;
        if let Some(captured) = self.graphs.get_mut(&key) {
            captured.last_used = self.clock;
            return self.driver.replay(captured.graph.handle);
        }
        let launches = build(&self.traits);
        while few && self.traits.captures && (2..=MOST_CAPTURED).contains(&launches.len()) {
            self.keep_at_most(MOST_CAPTURED - launches.len())?;
            match self.capture(&launches) {
                Ok(graph) => {
                    let handle = graph.handle;
                    self.graphs
                        .insert(key, Captured { graph, launches: launches.len(), last_used: self.clock });
                    return self.driver.replay(handle);
                }
                // Only a driver's refusal has a code. If the fault is not the capture's, it comes again below.
                Err(error) if error.native() == 0 => return Err(error),
                Err(error) => {
                    let dropped = if self.traits.overlaps { "overlapping kernels" } else { "graphs" };
                    eprintln!("note: a step cannot be captured ({error}), so it runs without {dropped}");
                    self.traits.captures = std::mem::take(&mut self.traits.overlaps);
                }
            }
        }
        self.launch(&launches, few && self.traits.overlaps)
    }

    fn capture(&self, launches: &[Launch]) -> Result<Owned> {
        self.driver.begin_capture()?;
        let (launched, graph) = (self.launch(launches, self.traits.overlaps), self.driver.end_capture());
        launched.and(graph.map(|graph| Owned::new(&self.driver, Kind::Graph, graph)))
    }

    /// Frees the graphs that were used longest ago, among them those of programs that have ended.
    fn keep_at_most(&mut self, launches: usize) -> Result<()> {
        while self.graphs.values().map(|captured| captured.launches).sum::<usize>() > launches {
            self.driver.wait()?;
            let oldest = self.graphs.values().map(|captured| captured.last_used).min();
            self.graphs.retain(|_, captured| Some(captured.last_used) != oldest);
        }
        Ok(())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // A stream that has failed runs nothing more.
        let _ = self.driver.wait();
    }
}
