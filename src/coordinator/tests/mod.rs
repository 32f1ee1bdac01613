//! The coordinator in virtual time.

mod admission;
mod collectives;
mod elastic;
mod messages;
mod scale;
mod sim;
mod subgroups;
mod worlds;
