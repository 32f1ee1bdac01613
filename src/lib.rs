//! MPI-style collectives for distributed training, over shared memory and TCP.

#![deny(unsafe_code)]

mod reduce;

pub use half;
pub use reduce::{Element, Op};
