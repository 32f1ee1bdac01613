//! Tasks of one type.

use std::pin::Pin;

/// Hides a future's type before it is spawned.
///
/// tokio compiles its whole task machinery, thousands of lines, again for each type that it is given.
pub(crate) fn task(
    future: impl Future<Output = ()> + Send + 'static,
) -> Pin<Box<dyn Future<Output = ()> + Send>> {
    Box::pin(future)
}
