//! Runs the self-check's trials for a model on the CPU backend, and prints each one's time and its largest error.
//!
//! ```sh
//! cargo run --release -p plimsoll-tests --example self_check -- MODEL.gguf
//! ```
//!
//! Only the header is read. The CPU rounds as much as any GPU, so this shows how much of the tolerance is to spare.

use std::env;
use std::error::Error;
use std::time::Instant;

use plimsoll_backend_api::host::Plugin;
use plimsoll_gguf::Gguf;
use plimsoll_model::{Options, describe};

const THREADS: u32 = 2;

fn main() -> Result<(), Box<dyn Error>> {
    let model = describe(&Gguf::open(env::args().nth(1).ok_or("name a model")?)?, &Options::default())?;
    let cpu = Plugin::built_in(plimsoll_cpu::table());
    let profile = cpu.devices()?.remove(0).profile;
    let mut device = cpu.open("CPU", &profile, THREADS)?;
    for trial in plimsoll_self_check::trials(model.stages.iter().map(|stage| &stage.graph))? {
        let start = Instant::now();
        let error = trial.run(&cpu, &profile, THREADS, &mut device)?;
        println!("{:.2} s, {:.0}% of the allowed error", start.elapsed().as_secs_f64(), 100.0 * error);
    }
    Ok(())
}
