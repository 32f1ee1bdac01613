//! MPI-style collectives for distributed training, over shared memory and TCP.

#![deny(unsafe_code)]

pub use half;
