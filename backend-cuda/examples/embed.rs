//! Compiles every kernel to PTX with NVRTC 12.0, and compares that with what the library embeds.
//!
//! With the argument `write`, it replaces the files in `ptx/` that differ. `.ci/ptx` installs the compiler and runs it.

use std::error::Error;
use std::io::Write;
use std::path::Path;
use std::sync::Mutex;
use std::{env, fs, iter, thread};

use plimsoll_cuda::ptx::{self, COMPILER, TARGETS};
use plimsoll_gpu_common::kernels::{Module, Nvrtc, fingerprint};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// The window holds a whole target's text, which the next one mostly repeats.
const QUALITY: u32 = 11;
const WINDOW_BITS: u32 = 22;

fn embed(nvrtc: &Nvrtc, module: Module, folder: Option<&Path>) -> Result<()> {
    let compile = |target: &&str| Ok(nvrtc.compile(module, target, &[])?.image);
    let texts = TARGETS.iter().map(compile).collect::<Result<Vec<_>>>()?;
    let same = |(target, text): (&&str, &Vec<u8>)| ptx::text(module, target).is_ok_and(|old| old == *text);
    if TARGETS.iter().zip(&texts).all(same) {
        return Ok(());
    }
    let folder = folder.ok_or(format!("the embedded {module} kernels are not those of the sources"))?;
    let mut stream = brotli::CompressorWriter::new(Vec::new(), 1 << 16, QUALITY, WINDOW_BITS);
    stream.write_all(&texts.concat())?;
    Ok(fs::write(folder.join(format!("{module}.br")), stream.into_inner())?)
}

fn main() -> Result<()> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("ptx");
    let folder = (env::args().nth(1).as_deref() == Some("write")).then_some(folder.as_path());
    let nvrtc = Nvrtc::find().find(|nvrtc| nvrtc.version == COMPILER).ok_or("there is no NVRTC 12.0")?;
    let modules = Mutex::new(Module::all().into_iter());
    let work =
        || iter::from_fn(|| modules.lock().ok()?.next()).try_for_each(|module| embed(&nvrtc, module, folder));
    thread::scope(|scope| {
        let threads = thread::available_parallelism().map_or(1, usize::from);
        let workers = Vec::from_iter((0..threads).map(|_| scope.spawn(work)));
        workers.into_iter().try_for_each(|worker| worker.join().map_err(|_| "a worker panicked")?)
    })?;
    folder
        .map(|folder| fs::write(folder.join("fingerprint"), format!("{:016x}\n", fingerprint())))
        .transpose()?;
    println!("{} modules for {} targets are those of the sources", Module::all().len(), TARGETS.len());
    Ok(())
}
