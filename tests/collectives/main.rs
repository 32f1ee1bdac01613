//! The results of every call, in real processes, on both transports.

#[path = "../command/mod.rs"]
mod command;
mod everyone;
mod job;
mod messages;
mod model;
mod numbers;
mod world;
