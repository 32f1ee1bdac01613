//! The one error type.

use std::{io, panic::AssertUnwindSafe, sync::Arc};

use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

/// The result of every rankwise call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, and which ranks are at fault.
///
/// `Debug` prints the message too, so that a `main` which returns this error ends readably.
///
/// Where the operating system has refused this process something, [`source`](std::error::Error::source) is the
/// [`io::Error`], whose text the message also has. Other ranks get the message alone.
///
/// ```
/// use std::{error::Error, io};
///
/// fn lacks_permission(error: &rankwise::Error) -> bool {
///     let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
///     cause.is_some_and(|cause| cause.kind() == io::ErrorKind::PermissionDenied)
/// }
/// ```
#[derive(Clone)]
pub struct Error(Arc<Caused>);

struct Caused {
    details: Details,
    /// An `io::Error` alone would make an `Error` unfit to cross `catch_unwind`, although nothing changes it.
    cause: AssertUnwindSafe<Option<io::Error>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Details {
    pub kind: ErrorKind,
    pub ranks: Vec<usize>,
    pub message: String,
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Ranks made different calls.
    Mismatch,
    /// A rank died, fell silent or cannot be reached.
    RankLost,
    /// A rank ended cleanly while others still needed it.
    RankLeft,
    /// A rank is alive but did not arrive in time.
    Timeout,
    /// Ranks wait for each other, and none can go on.
    Deadlock,
    /// A rank passed an argument that cannot be right.
    InvalidArgument,
    /// A rank dropped or forgot a call midway.
    Cancelled,
    /// A rank called `abort`.
    Aborted,
    /// A service's handler returned an error or panicked.
    Handler,
    /// The settings are wrong, or the job refused this process.
    Config,
    /// The system denied something: descriptors, memory, threads or a port.
    Io,
}

impl ErrorKind {
    pub(crate) fn is_recoverable(self) -> bool {
        matches!(self, Self::RankLost | Self::RankLeft | Self::Timeout)
    }
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::blaming(kind, Vec::new(), message.into())
    }

    /// An error for which `ranks`, in ascending order, are at fault.
    pub(crate) fn blaming(kind: ErrorKind, ranks: Vec<usize>, message: String) -> Self {
        Details { kind, ranks, message }.into_error()
    }

    pub(crate) fn config(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    /// The system refused `attempt`, which completes "cannot …".
    pub(crate) fn io(attempt: &str, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let message = format!("cannot {attempt}: {}", explain(&cause));
        Details { kind: ErrorKind::Io, ranks: Vec::new(), message }.caused_by(Some(cause))
    }

    /// The `errno` of the cause.
    pub(crate) fn errno(&self) -> Option<i32> {
        self.0.cause.as_ref()?.raw_os_error()
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.0.details.kind
    }

    /// Whether this is of a kind that [`shrink`](crate::World::shrink) can mend: [`RankLost`](ErrorKind::RankLost),
    /// [`RankLeft`](ErrorKind::RankLeft) or [`Timeout`](ErrorKind::Timeout).
    ///
    /// It goes by the kind alone. `shrink` still fails if too few ranks are left, or if the launcher is gone.
    pub fn is_recoverable(&self) -> bool {
        self.kind().is_recoverable()
    }

    /// The ranks at fault, ascending, in the numbers of the world that returned the error.
    ///
    /// For a mismatch these are the ranks outside the largest group that agrees, or all on a tie.
    /// The list is empty when no member is at fault.
    pub fn ranks(&self) -> &[usize] {
        &self.0.details.ranks
    }
}

impl Details {
    pub fn into_error(self) -> Error {
        self.caused_by(None)
    }

    pub fn caused_by(self, cause: Option<io::Error>) -> Error {
        Error(Arc::new(Caused { details: self, cause: AssertUnwindSafe(cause) }))
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.cause.as_ref()?)
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.details.message)
    }
}

impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// The error's text, with the limit if descriptors ran out.
pub(crate) fn explain(error: &io::Error) -> String {
    match getrlimit(Resource::Nofile).current {
        Some(limit) if is_out_of_descriptors(error) => {
            format!("{error}; the limit is {limit} file descriptors: raise it with `ulimit -n`")
        }
        _ => error.to_string(),
    }
}
