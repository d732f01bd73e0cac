//! Compiles the kernels for the host, if there is a C++ compiler.

use std::path::PathBuf;
use std::{env, fs};

use plimsoll_gpu_kernels::{Module, source};

fn compiler() -> cc::Build {
    let mut build = cc::Build::new();
    // Nothing of the C++ library is used. Kernels read the same memory as several types.
    build.cpp(true).cpp_link_stdlib(None).std("c++17").opt_level(1).debug(false).include("machine");
    build.flags([
        "-fno-exceptions",
        "-fno-rtti",
        "-fno-strict-aliasing",
        "-ffp-contract=off",
        "-U_FORTIFY_SOURCE",
    ]);
    build
}

fn main() {
    println!("cargo::rerun-if-changed=machine");
    println!("cargo::rustc-check-cfg=cfg(emulator)");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    let write = |name: &str, text: &str| {
        fs::write(out.join(name), text).expect("the build folder is writable");
        out.join(name)
    };
    let probe = write("probe.cpp", "#include <ucontext.h>\ntemplate <auto N> constexpr auto same = N;\n");
    if compiler().file(probe).cargo_warnings(false).try_compile_intermediates().is_err() {
        return;
    }
    let platform = "#include \"platform.h\"\n";
    let kernels = source(platform, &Module::all()) + "#include \"faults.h\"\n";
    let machine = compiler()
        .opt_level(3)
        .files(["machine/machine.cpp", "machine/instructions.cpp"])
        .compile_intermediates();
    // Nothing names the kernels: they list themselves as the library loads.
    compiler()
        .file(write("kernels.cpp", &kernels))
        .objects(machine)
        .link_lib_modifier("+whole-archive")
        .compile("machine");
    println!("cargo::rustc-cfg=emulator");
}
