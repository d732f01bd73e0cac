//! The `plimsoll` command, built again here because cargo gives tests only their own package's programs.

fn main() -> std::process::ExitCode {
    plimsoll::main()
}
