//! The library's errors as Python exceptions.

use pyo3::{create_exception, exceptions::PyRuntimeError, prelude::*};
use rankwise::ErrorKind;

create_exception!(
    rankwise,
    Error,
    PyRuntimeError,
    "A call has failed. `kind` is the class of the cause, and `ranks` are the ranks at fault."
);

/// Why a call has ended early. Making one needs no GIL.
pub enum Failure {
    Library(rankwise::Error),
    Python(PyErr),
}

impl From<rankwise::Error> for Failure {
    fn from(error: rankwise::Error) -> Self {
        Self::Library(error)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        let error = match failure {
            Failure::Library(error) => error,
            Failure::Python(error) => return error,
        };
        Python::attach(|py| {
            let hint = if error.kind() == ErrorKind::Timeout { "; the timeout has run out" } else { "" };
            let exception = Error::new_err(format!("{error}{hint}"));
            let value = exception.value(py);
            let kind = value.setattr("kind", format!("{:?}", error.kind()));
            kind.and_then(|()| value.setattr("ranks", error.ranks())).err().unwrap_or(exception)
        })
    }
}
