//! Element types, operators, and the kernels that combine buffers.
//!
//! [`Reducer::fold`] is the only arithmetic in the library. It walks the tree (`reducer`), eight
//! inputs to a node, and runs a loop (`kernel`) that computes each a few values at a step (`node`).
//! A step is generic over how values are stored (`format`, `convert`), how two combine (`combine`)
//! and the CPU's instructions (`isa`); `table` lists the instances.

mod combine;
mod convert;
mod datatype;
mod element;
mod float_mode;
mod format;
mod isa;
mod kernel;
mod node;
mod op;
mod reducer;
mod table;
#[cfg(test)]
mod tests;
pub(crate) mod walk;

pub use datatype::Datatype;
pub(crate) use datatype::WireType;
pub use element::{Element, HalfFloat};
pub(crate) use element::{ElementType, bytes_of, bytes_of_mut, identity, type_of};
pub use op::Op;
pub(crate) use reducer::{Reducer, Stage};
