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
}
