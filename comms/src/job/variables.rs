//! Environment variables, read with errors that name them.

use std::str::FromStr;
use std::time::Duration;

use crate::{Error, Result};

/// As good as for ever, and small enough to add to any clock.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);

/// A variable that is empty counts as unset.
#[derive(Clone, Copy)]
pub(crate) struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    pub const OF_PROCESS: Variables<'static> =
        Variables(&|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()));

    pub fn get(self, name: &str) -> Option<String> {
        (self.0)(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    pub fn has(self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn optional<T: FromStr>(self, name: &str, expected: &str) -> Result<Option<T>> {
        self.parsed(name, expected, |value| value.parse().ok())
    }

    pub fn parsed<T>(
        self,
        name: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let malformed = |value: &str| Error::Config(format!("{name}={value} is not {expected}"));
        self.get(name).map(|value| parse(&value).ok_or_else(|| malformed(&value))).transpose()
    }

    pub fn required<T: FromStr>(self, name: &str, expected: &str) -> Result<T> {
        self.optional(name, expected)?.ok_or_else(|| unset(name, expected))
    }

    /// A rank's number, and the count that it is below.
    pub fn place(self, rank_name: &str, size_name: &str) -> Result<(usize, usize)> {
        let rank = self.required(rank_name, "a rank's number")?;
        let size = self.required(size_name, "a count of ranks")?;
        if rank >= size {
            let problem = format!("{rank_name}={rank} must be less than {size_name}={size}");
            return Err(Error::Config(problem));
        }
        Ok((rank, size))
    }

    pub fn seconds(self, name: &str) -> Result<Option<Duration>> {
        self.parsed(name, "a positive number of seconds", |value| {
            let seconds = value.parse::<f64>().ok().filter(|&seconds| seconds > 0.0)?;
            Some(Duration::from_secs_f64(seconds.min(LONGEST_WAIT.as_secs_f64())))
        })
    }
}

pub(super) fn unset(name: &str, expected: &str) -> Error {
    Error::Config(format!(
        "{name} is not set, though other launcher variables are; set it to {expected}, or unset \
         those to run alone"
    ))
}
