//! The library's one error type.

use std::fmt::Display;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;

/// A result whose error is gradmesh's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

/// A cause of any type. The wrappers keep [`Error`] `Clone` and unwind-safe.
type SharedSource = Arc<AssertUnwindSafe<Box<dyn std::error::Error + Send + Sync>>>;

/// Why a call failed. Each message names its cause.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A flag, configuration, model or data file is wrong. The message says what to change.
    #[error("{0}")]
    Input(String),
    /// An operation got arguments that it cannot take, or was called at the wrong time.
    #[error("{operation}: {problem}")]
    Invalid {
        /// The operation's name.
        operation: &'static str,
        /// What was wrong, with the shapes or names involved.
        problem: String,
    },
    /// A device has no room for a buffer.
    #[error("{device} is out of memory: {requested} more bytes are needed, with {in_use} in use")]
    OutOfMemory {
        /// The device's name.
        device: String,
        /// The size of the buffer that did not fit.
        requested: usize,
        /// The bytes that were allocated at that moment.
        in_use: usize,
    },
    /// A device or its driver failed.
    #[error("{0}")]
    Device(String),
    /// Writing a file or a download failed.
    #[error("{0}")]
    Io(String),
    /// A checkpoint is incomplete, or fails its checksums. An older one may still be whole.
    #[error("{0}")]
    Damaged(String),
    /// Forming a group, or a collective, failed. The inner error is also the `source()`.
    #[error("{0}")]
    Comms(#[from] gradmesh_comms::Error),
    /// A back end lacks a kernel that is newer than it, and has done nothing. Tensor operations
    /// then compose the result from older kernels.
    #[error("{device} has no kernel `{kernel}`")]
    #[non_exhaustive]
    Unsupported {
        /// The device's name.
        device: String,
        /// The method of [`Accelerator`](crate::accel::Accelerator).
        kernel: &'static str,
    },
    /// A trainer skipped many steps in a row, since their gradients were not finite.
    /// The weights are those from before these steps.
    #[error(
        "no gradient was finite in steps {first_step} to {last_step}; lower the learning rate, or \
         check the weights"
    )]
    #[non_exhaustive]
    Diverged {
        /// The first of the skipped steps.
        first_step: u64,
        /// The last step taken.
        last_step: u64,
    },
    /// Another error, whose message it has, with a cause that `source()` returns.
    /// [`Error::with_source`] makes one.
    #[error("{error}")]
    #[non_exhaustive]
    WithSource {
        /// The failure itself.
        error: Box<Error>,
        #[doc(hidden)]
        source: SharedSource,
    },
}

impl Error {
    /// How a collective reports a buffer that its back end could not lend.
    pub(crate) fn into_staging(self) -> gradmesh_comms::Error {
        gradmesh_comms::Error::Staging(self.to_string())
    }

    /// An [`Error::Invalid`].
    pub fn invalid(operation: &'static str, problem: impl Into<String>) -> Self {
        Self::Invalid { operation, problem: problem.into() }
    }

    /// An [`Error::Unsupported`].
    pub fn unsupported(device: String, kernel: &'static str) -> Self {
        Self::Unsupported { device, kernel }
    }

    /// Attaches the cause that `source()` returns, in place of any earlier one. The message and the
    /// exit status stay the same.
    ///
    /// ```
    /// use std::error::Error as _;
    /// use gradmesh::Error;
    ///
    /// let cause = "ten".parse::<u32>().unwrap_err();
    /// let error = Error::Input(format!("the label is not a number: {cause}")).with_source(cause);
    /// assert!(error.source().unwrap().is::<std::num::ParseIntError>());
    /// assert!(matches!(error.without_source(), Error::Input(_)));
    /// ```
    #[must_use]
    pub fn with_source(self, source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        let error = match self {
            Self::WithSource { error, .. } => error,
            bare => Box::new(bare),
        };
        Self::WithSource { error, source: Arc::new(AssertUnwindSafe(source.into())) }
    }

    /// The error to `match` on: the one inside an [`Error::WithSource`], or else this one.
    pub fn without_source(&self) -> &Self {
        match self {
            Self::WithSource { error, .. } => error,
            bare => bare,
        }
    }

    /// 2 if the user's input was wrong, else 1.
    pub(crate) fn exit_status(&self) -> u8 {
        match self.without_source() {
            Self::Input(_) | Self::Damaged(_) | Self::Comms(gradmesh_comms::Error::Config(_)) => 2,
            _ => 1,
        }
    }

    /// A failure to `action` (a verb) one of our own output files.
    pub(crate) fn io(action: &str, path: &Path, cause: impl Display) -> Self {
        Self::Io(format!("cannot {action} {}: {cause}", path.display()))
    }
}

/// Returns [`Error::Invalid`] for `operation` unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $operation:expr, $($problem:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::invalid($operation, format!($($problem)+)));
        }
    };
}
pub(crate) use ensure;

#[cfg(test)]
mod tests {
    use std::error::Error as _;
    use std::io;
    use std::panic::{RefUnwindSafe, UnwindSafe};

    use super::*;

    /// Programs may rely on each of these traits.
    fn cloned<E: Clone + Send + Sync + UnwindSafe + RefUnwindSafe>(error: &E) -> E {
        error.clone()
    }

    #[test]
    fn a_source_changes_neither_the_message_nor_the_exit_status() {
        let error = Error::Input("cannot read a.txt".into()).with_source("an earlier cause");
        let error = cloned(&error.with_source(io::Error::from(io::ErrorKind::NotFound)));
        assert_eq!((error.to_string().as_str(), error.exit_status()), ("cannot read a.txt", 2));
        let source = error.source().unwrap().downcast_ref::<io::Error>().unwrap();
        assert_eq!(source.kind(), io::ErrorKind::NotFound);
    }

    #[test]
    fn a_failed_collective_keeps_its_message_and_is_the_source() {
        let error = Error::from(gradmesh_comms::Error::RankLost { rank: 3, reason: "gone".into() });
        assert_eq!(error.to_string(), "lost rank 3: gone");
        assert!(error.source().unwrap().is::<gradmesh_comms::Error>());
    }
}
