/// A result whose error is this crate's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

/// Why a group could not be formed or a collective failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A launcher's variables, or the command to launch, are wrong.
    #[error("{0}")]
    Config(String),
    /// The arguments of a call contradict each other.
    #[error("{0}")]
    InvalidCall(String),
    /// A device could not hand its buffer to the transport, or take it back.
    #[error("{0}")]
    Staging(String),
    /// The ranks did not all meet, or disagree about the job.
    #[error("{0}")]
    Rendezvous(String),
    /// Two ranks made different calls, or ranks wait for each other in a cycle. The message names
    /// the calls.
    #[error("{0}")]
    Mismatch(String),
    /// A rank died or fell silent, or it failed or left while another still needed it.
    #[error("lost rank {rank}: {reason}")]
    RankLost {
        /// Its number in the whole job, whichever group reports it.
        rank: usize,
        /// What was seen of it last.
        reason: String,
    },
    /// A link failed though both its ranks live. The message names them, and the likely cause.
    #[error("{0}")]
    BrokenLink(String),
    /// No rank has made progress within the job's collective time-out.
    #[error("{0}")]
    Stalled(String),
    /// The operating system refused this process a socket, a thread or memory.
    #[error("{0}")]
    System(String),
}

impl Error {
    pub(crate) fn system(action: &str, cause: impl std::fmt::Display) -> Self {
        Self::System(format!("cannot {action}: {cause}"))
    }
}
