//! The library's one error type.

use std::fmt::Display;
use std::path::Path;

/// A result whose error is gradmesh's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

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
    /// Forming a group, or a collective, failed.
    #[error(transparent)]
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

    /// 2 if the user's input was wrong, else 1.
    pub(crate) fn exit_status(&self) -> u8 {
        match self {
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
