//! Embeds the kernels if NVIDIA's compiler is here, so that the backend then needs only the driver.

use std::error::Error;
use std::path::PathBuf;
use std::sync::Mutex;
use std::{env, fs, thread};

use plimsoll_gpu_kernels::{Module, Nvrtc};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// The architectures at which the kernels' text changes. A newer card runs the newest one's PTX, but for that
/// with the suffix, which is Hopper's alone.
const USUAL: [(u32, &str); 5] = [(70, ""), (75, ""), (80, ""), (90, ""), (90, "a")];

/// The compiler and the targets. Compiling takes minutes, so a debug build does it only when asked.
fn choose() -> Result<Option<(Nvrtc, Vec<String>)>> {
    match env::var("PLIMSOLL_CUDA_TARGETS") {
        Ok(list) if list.is_empty() || list == "none" => Ok(None),
        Ok(list) => {
            let nvrtc = Nvrtc::find().next().ok_or("PLIMSOLL_CUDA_TARGETS is set, and there is no NVRTC")?;
            Ok(Some((nvrtc, list.split(',').map(|target| target.trim().into()).collect())))
        }
        Err(_) if env::var("PROFILE")? != "release" => Ok(None),
        // The oldest compiler's PTX loads on the most drivers.
        Err(_) => Ok(Nvrtc::find().min_by_key(|nvrtc| nvrtc.version).map(|nvrtc| {
            let known = USUAL.iter().filter(|(usual, _)| nvrtc.architectures.contains(usual));
            let targets =
                known.map(|(architecture, suffix)| format!("compute_{architecture}{suffix}")).collect();
            (nvrtc, targets)
        })),
    }
}

fn main() -> Result<()> {
    println!("cargo::rerun-if-env-changed=PLIMSOLL_CUDA_TARGETS");
    println!("cargo::rerun-if-env-changed=PLIMSOLL_NVRTC");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let (mut version, mut rows) = ((0, 0), Vec::new());
    if let Some((nvrtc, targets)) = choose()? {
        version = nvrtc.version;
        let jobs =
            targets.iter().flat_map(|target| Module::all().into_iter().map(move |module| (target, module)));
        let jobs = Mutex::new(jobs);
        let embed = |(target, module): (&String, Module)| -> Result<String> {
            let image = nvrtc.compile(module, target, &[]).map_err(|error| error.to_string())?.image;
            let path = out.join(format!("{module}.{target}"));
            fs::write(&path, miniz_oxide::deflate::compress_to_vec(&image, 6))?;
            Ok(format!("({target:?}, \"{module}\", include_bytes!({path:?})),\n"))
        };
        let work = || std::iter::from_fn(|| jobs.lock().ok()?.next()).map(embed).collect::<Result<Vec<_>>>();
        let threads: usize = env::var("NUM_JOBS")?.parse()?;
        let done = thread::scope(|scope| {
            let workers = Vec::from_iter((0..threads).map(|_| scope.spawn(work)));
            workers
                .into_iter()
                .map(|worker| worker.join().map_err(|_| "a worker panicked")?)
                .collect::<Result<Vec<_>>>()
        });
        match done {
            Ok(done) => rows = done.concat(),
            Err(error) if env::var_os("PLIMSOLL_CUDA_TARGETS").is_some() => return Err(error),
            // A broken compiler that was merely found is no reason to fail the whole build.
            Err(error) => {
                println!("cargo::warning=no kernels are embedded: {}", error.to_string().replace('\n', " "))
            }
        }
        rows.sort();
    }
    Ok(fs::write(out.join("embedded.rs"), format!("({version:?}, &[\n{}])", rows.concat()))?)
}
