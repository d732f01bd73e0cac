//! The `plimsoll` command.

fn main() -> std::process::ExitCode {
    plimsoll::main()
}
