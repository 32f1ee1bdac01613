//! `rankwise._native`: a world's calls on arrays that arrive as DLPack capsules. `rankwise/_native.pyi` describes it.

#![deny(unsafe_code)]

mod buffer;
mod call;
mod dlpack;
mod element;
mod error;
mod fork;
mod group;
mod request;
mod store;
mod wait;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    fork::watch();
    module.add("Error", module.py().get_type::<error::Error>())?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<group::Group>()?;
    module.add_class::<request::Request>()
}
