//! The `plimsoll` command and the engine, as users call them.

mod bad_input;
mod commands;
mod engine;
mod holds;
mod hub;
mod logits;
mod offload;
mod planning;
mod plugins;
mod sandbox;
