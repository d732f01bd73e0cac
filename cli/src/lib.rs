#![doc = include_str!("../README.md")]
#![deny(unsafe_code)]

mod args;
mod chart;
mod commands;
mod failure;
mod input;
mod model;
mod output;
mod signals;
mod spelling;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use commands::Cli;
use failure::{Failure, Status};

type Result<T = ()> = std::result::Result<T, Failure>;

/// Runs the command that this process was started with.
pub fn main() -> ExitCode {
    signals::handle();
    let arguments = spelling::rewrite(&Cli::command(), std::env::args_os());
    match Cli::parse_from(arguments).run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}
