//! The CUDA and HIP backends without a card: their kernels on the emulator, and their driver code on its stand-ins.

mod conformance;
mod cuda;
mod launches;
mod op_by_op;
mod planning;
mod quantized;
#[path = "../end_to_end/sandbox.rs"]
#[allow(dead_code, reason = "the end-to-end tests use the rest")]
mod sandbox;
mod self_check;

use std::os::unix::fs::symlink;
use std::{env, fs, thread};

use plimsoll_backend_api::host::Plugin;
use plimsoll_gguf::Encoding;
use plimsoll_tests::Spec;
use sandbox::{Outcome, Sandbox, plugin_file};

fn load(backend: &str) -> Plugin {
    Plugin::load(&plugin_file(backend)).unwrap()
}

fn small() -> Spec {
    Spec { blocks: 2, encoding: Encoding::Q8_0, ..Spec::llama() }
}

/// A model that the CPU runs without rounding its activations, which alone moves logits by over 2%.
fn unrounded() -> Spec {
    Spec { encoding: Encoding::F16, ..small() }
}

impl Sandbox {
    fn install(&mut self, backend: &str) -> &mut Self {
        symlink(plugin_file(backend), self.path(format!("plugins/libplimsoll_backend_{backend}.so")))
            .unwrap();
        self
    }

    /// With a model and the emulator's plugin, unless that was built without its kernels.
    fn emulated(spec: &Spec, cards: &str) -> Option<Self> {
        let mut sandbox = Self::ready(spec, cards)?;
        sandbox.install("emulated");
        Some(sandbox)
    }

    /// With a model and the real CUDA plugin, over the stand-ins for NVIDIA's libraries.
    fn cuda(spec: &Spec, cards: &str) -> Option<Self> {
        let mut sandbox = Self::ready(spec, cards)?;
        let (folder, library) = (sandbox.path("."), sandbox.path("libcuda.so"));
        symlink(plugin_file("emulated"), &library).unwrap();
        sandbox.install("cuda").set("LD_LIBRARY_PATH", folder.to_str().unwrap());
        Some(sandbox)
    }

    /// Adds the stand-in for NVIDIA's management library.
    fn with_nvml(self) -> Self {
        symlink(plugin_file("emulated"), self.path("libnvidia-ml.so.1")).unwrap();
        self
    }

    fn ready(spec: &Spec, cards: &str) -> Option<Self> {
        if let Err(error) = load("emulated").devices() {
            assert!(error.to_string().contains("without a C++ compiler"), "{error}");
            plimsoll_tests::skip_without_device(error);
            return None;
        }
        let mut sandbox = Self::new(spec);
        // The self-check takes longer than most of these tests, and has its own.
        sandbox.cards(cards).set("PLIMSOLL_EMULATED_LOG", "events").set("PLIMSOLL_SELF_CHECK", "off");
        Some(sandbox)
    }

    /// Changes the cards, and forgets what the last ones were asked.
    fn cards(&mut self, list: &str) -> &mut Self {
        let _ = fs::remove_file(self.path("events"));
        self.set("PLIMSOLL_EMULATED", list)
    }

    /// How many events so far have this text in them.
    fn count(&self, text: &str) -> usize {
        self.events().iter().filter(|event| event.contains(text)).count()
    }
}

/// Whether the calling test is running inside its sandbox. If not, it has been run there now.
fn inside(sandbox: impl FnOnce() -> Option<Sandbox>) -> bool {
    let inside = env::var_os("PLIMSOLL_INSIDE").is_some();
    if let Some(sandbox) = (!inside).then(sandbox).flatten() {
        let mut test = sandbox.prepare(env::current_exe().unwrap().to_str().unwrap());
        test.args(["--include-ignored", "--exact", thread::current().name().unwrap()]);
        let report = Outcome::of(test.env("PLIMSOLL_INSIDE", "1").env_remove("PLIMSOLL_EMULATED_LOG"), "");
        assert!(report.stdout.contains("ok. 1 passed"), "{}{}", report.stdout, report.stderr);
    }
    inside
}
