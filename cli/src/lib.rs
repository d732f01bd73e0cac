#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod args;
mod chart;
mod commands;
mod failure;
mod input;
mod model;
mod output;
mod spelling;

use std::process::ExitCode;
use std::sync::Arc;

use clap::{CommandFactory, Parser};

use commands::Cli;
use failure::{Failure, Status};

type Result<T = ()> = std::result::Result<T, Failure>;

/// Runs the command that this process was started with.
pub fn main() -> ExitCode {
    // With a handler, passing the limit on file sizes is an error that can be reported, and not the end.
    let _ = signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::default());
    let arguments = spelling::rewrite(&Cli::command(), std::env::args_os());
    match Cli::parse_from(arguments).run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}
