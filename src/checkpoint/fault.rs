//! Tells a file that is damaged from one that only could not be read.

use std::error::Error as _;
use std::fmt;
use std::io::{self, ErrorKind};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::manifest::damaged;
use crate::Error;

/// What is wrong with one file of a checkpoint, in words that name the file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Fault {
    Missing(String),
    Damaged(String),
    /// The system refused or failed to read it, which says nothing of its content.
    Unreadable(String),
}

impl Fault {
    pub(super) fn of_read(name: &str, cause: &io::Error) -> Self {
        let problem = format!("{name} cannot be read: {cause}");
        if is_read_error(cause) { Self::Unreadable(problem) } else { Self::Damaged(problem) }
    }

    /// For an `error` of [`text_file`](crate::text_file), if its source is a read error.
    pub(super) fn behind(name: &str, error: &Error) -> Option<Self> {
        read_error_behind(error).map(|cause| Self::of_read(name, cause))
    }

    /// Adds whose disk it is on.
    pub(super) fn on_rank(&self, rank: usize) -> Self {
        let mut fault = self.clone();
        let (Self::Missing(text) | Self::Damaged(text) | Self::Unreadable(text)) = &mut fault;
        text.insert_str(0, &format!("on rank {rank}, "));
        fault
    }

    pub fn into_error(self, checkpoint: &Path) -> Error {
        match self {
            Self::Missing(problem) | Self::Damaged(problem) => damaged(checkpoint, problem),
            Self::Unreadable(problem) => Error::Io(format!(
                "a read error in the checkpoint {}: {problem}; check the disk and the permissions, \
                 and try again",
                checkpoint.display()
            )),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Missing(text) | Self::Damaged(text) | Self::Unreadable(text)) = self;
        f.write_str(text)
    }
}

/// False for the errors that tell what is on the disk: no such file, or a shorter one.
pub(crate) fn is_read_error(cause: &io::Error) -> bool {
    use ErrorKind::{NotADirectory, NotFound, UnexpectedEof};
    !matches!(cause.kind(), NotFound | NotADirectory | UnexpectedEof)
}

/// The source of `error`, if that is [a read error](is_read_error).
pub(crate) fn read_error_behind(error: &Error) -> Option<&io::Error> {
    error.source()?.downcast_ref().filter(|cause| is_read_error(cause))
}
