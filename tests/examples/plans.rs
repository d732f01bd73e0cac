//! Times `plimsoll plan` on the whole header of every real shape, for a CPU and for absent GPUs: `plans PROGRAM`.
//!
//! Each figure is the median of five runs of the whole command. The program must find its CUDA and Vulkan backends.

use std::error::Error;
use std::process::Command;
use std::time::Instant;

use plimsoll_tests::{Mix, Shape};

const RUNS: usize = 5;

fn main() -> Result<(), Box<dyn Error>> {
    let program = std::env::args_os().nth(1).ok_or("usage: plans PROGRAM")?;
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("m.gguf");
    println!("| shape | CPU | CUDA | Vulkan |\n|---|--:|--:|--:|");
    for shape in Shape::all() {
        shape.whole(Mix::Q4_K_M).write_sparse(&path)?;
        print!("| `{}` |", shape.name);
        for machine in Shape::MACHINES {
            let mut times = Vec::new();
            for _ in 0..RUNS {
                let start = Instant::now();
                let output =
                    Command::new(&program).arg("plan").arg(&path).args(machine.split(' ')).output()?;
                times.push(start.elapsed());
                if !output.status.success() {
                    return Err(String::from_utf8_lossy(&output.stderr).into());
                }
            }
            times.sort();
            print!(" {} ms |", times[RUNS / 2].as_millis());
        }
        println!();
    }
    Ok(())
}
