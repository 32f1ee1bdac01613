//! A `torch.distributed.Store` as the store through which a world forms.

use std::io;

use pyo3::{prelude::*, pybacked::PyBackedBytes, types::PyBytes};
use rankwise::KeyValueStore;

pub struct Store {
    store: Py<PyAny>,
    /// What the store has raised. The caller gets that, since it may be a `KeyboardInterrupt`.
    pub exception: Option<PyErr>,
}

impl Store {
    pub fn new(store: Py<PyAny>) -> Self {
        Self { store, exception: None }
    }

    fn call<T>(&mut self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> io::Result<T> {
        Python::attach(|py| call(self.store.bind(py))).map_err(|exception| {
            let error = io::Error::other(exception.to_string());
            self.exception = Some(exception);
            error
        })
    }
}

impl KeyValueStore for Store {
    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        self.call(|store| store.call_method1("set", (key, PyBytes::new(store.py(), value))).map(drop))
    }

    fn get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.call(|store| {
            // Its `get` would wait for the key.
            if !store.call_method1("check", (vec![key],))?.is_truthy()? {
                return Ok(None);
            }
            Ok(Some(store.call_method1("get", (key,))?.extract::<PyBackedBytes>()?.to_vec()))
        })
    }
}
