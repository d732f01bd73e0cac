//! clang as the compiler for AMD cards. ROCm brings one, and a distribution's own will do.

use std::env;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::source::hip;
use crate::{CompileError, Compiled, Module, source};

/// One clang that runs.
#[derive(Clone, Debug)]
pub struct Clang {
    program: PathBuf,
    /// The first line of its `--version`.
    pub version: String,
}

impl Clang {
    /// The ones that run, as they are found: `PLIMSOLL_CLANG` alone, or else ROCm's and then those on the path.
    pub fn find() -> impl Iterator<Item = Self> {
        let candidates =
            env::var_os("PLIMSOLL_CLANG").map(|chosen| vec![chosen.into()]).unwrap_or_else(|| {
                let roots = ["ROCM_PATH", "HIP_PATH"].into_iter().filter_map(env::var_os).map(PathBuf::from);
                let own = roots.filter(|root| root.is_absolute()).chain(["/opt/rocm".into()]);
                let numbered = (17..=24).rev().map(|version| format!("clang-{version}").into());
                own.map(|root| root.join("llvm/bin/clang")).chain(numbered).chain(["clang".into()]).collect()
            });
        candidates.into_iter().filter_map(|program: PathBuf| {
            let output = Command::new(&program).arg("--version").output().ok()?;
            let version = String::from_utf8_lossy(&output.stdout).lines().next()?.to_owned();
            Some(Self { program, version })
        })
    }

    /// Compiles a code object for a target such as `gfx942`.
    pub fn compile(&self, module: Module, target: &str, options: &[&str]) -> Result<Compiled, CompileError> {
        let failed =
            |log: String| CompileError { compiler: self.version.clone(), module, target: target.into(), log };
        let output = self.run(module, target, options).map_err(|error| failed(error.to_string()))?;
        let log = String::from_utf8_lossy(&output.stderr).trim().to_owned();
        if output.status.success() { Ok(Compiled { image: output.stdout, log }) } else { Err(failed(log)) }
    }

    fn run(&self, module: Module, target: &str, options: &[&str]) -> io::Result<std::process::Output> {
        let mut child = Command::new(&self.program)
            .args(["-x", "hip", "-std=c++17", "-O3", "--cuda-device-only", "--no-gpu-bundle-output"])
            // Every ROCm since 4.1 loads the fourth version.
            .args(["-nogpulib", "-nogpuinc", "-mcode-object-version=4"])
            .arg(format!("--offload-arch={target}"))
            .args(options)
            .args(["-", "-o", "-"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        // clang reads all of its input before it writes much. If it stops early, its own words say why.
        let _ = child.stdin.take().map(|mut input| input.write_all(source(&hip(), &[module]).as_bytes()));
        child.wait_with_output()
    }
}
