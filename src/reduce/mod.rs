//! Element types, operators, and the kernels that combine buffers.
//!
//! [`Reducer::fold`] is the only arithmetic in the library. It walks the tree (`reducer`), four
//! inputs to a node, and runs one loop (`kernel`) at each node. That loop is generic over how values
//! are stored (`format`), how two combine (`combine`) and the CPU's instructions (`isa`); `table`
//! lists its instances.

mod combine;
mod element;
mod float_mode;
mod format;
mod isa;
mod kernel;
mod op;
mod reducer;
mod table;
#[cfg(test)]
mod tests;

pub use element::Element;
pub(crate) use element::{ElementType, bytes_of, bytes_of_mut, type_of};
pub use op::Op;
pub(crate) use reducer::{Reducer, Stage};
