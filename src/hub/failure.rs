//! Why a request failed, whether to repeat it, and what to tell the user.

use std::time::Duration;

use ureq::Body;
use ureq::http::Response;

use super::repo::Repo;
use crate::Error;
use crate::messages::harmless;
use crate::text_file::Problem;

const MESSAGE_LIMIT_CHARS: usize = 500;

pub(super) type Attempt<T> = Result<T, Failure>;

/// Why one attempt failed.
pub(super) enum Failure {
    /// The network or the server misbehaved, so another attempt may work.
    Network(Problem),
    /// The server named the time to wait before another attempt.
    Busy(String, Duration),
    /// The Hub will not serve this request, though a cached copy is still good.
    Refused(Refusal),
    /// Neither another attempt nor the cache can help.
    Final(Error),
}

pub(super) struct Refusal {
    pub(super) status: u16,
    /// The Hub's name for the reason, or empty.
    code: String,
    /// The status and the server's own words.
    pub(super) answer: String,
}

impl Failure {
    /// The server answered, but not as it should.
    pub(super) fn bad_answer(problem: impl Into<Problem>) -> Self {
        Self::Network(problem.into())
    }

    pub(super) fn network(cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self::Network(Problem::caused_by(cause.to_string(), cause))
    }

    /// Classifies an error status. A status from another host than the Hub says nothing of the repository.
    pub(super) fn from_response(response: &Response<Body>, is_hub: bool, repo: &Repo) -> Self {
        let (status, answer) = (response.status().as_u16(), answer_in(response));
        let code = header(response, "x-error-code").unwrap_or_default().to_string();
        if !is_hub || matches!(status, 408 | 429 | 500 | 502..) {
            let cause = format!("the server answered {answer}");
            match requested_wait(response) {
                Some(wait) => Self::Busy(cause, wait),
                None => Self::bad_answer(cause),
            }
        } else if code == "RevisionNotFound" {
            Self::Final(Error::Input(format!(
                "the {} {} has no revision {:?}: the Hub answered {answer}; name a branch, tag \
                 or commit",
                repo.kind, repo.id, repo.revision
            )))
        } else {
            Self::Refused(Refusal { status, code, answer })
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl Refusal {
    /// Whether the answer holds for every address of the repository.
    pub(super) fn is_about_the_repo(&self) -> bool {
        matches!(self.code.as_str(), "RepoNotFound" | "GatedRepo")
    }

    pub(super) fn explain(&self, repo: &Repo, has_token: bool) -> Error {
        let (answer, kind) = (&self.answer, repo.kind);
        let token_hint = match has_token {
            true => "check that your token (HF_TOKEN) is valid and has access",
            false => "set HF_TOKEN to a token that has access",
        };
        match (self.code.as_str(), self.status) {
            ("GatedRepo", _) => Error::Input(format!(
                "the {kind} {} is gated: the Hub answered {answer}; accept its terms on its Hub \
                 page, and {token_hint}",
                repo.id
            )),
            (_, 401 | 403 | 404 | 410) => Error::Input(format!(
                "the {kind} {repo} is not a folder here, and the Hub answered {answer}; check the \
                 spelling, or if it is private or gated, {token_hint}"
            )),
            _ => Error::Io(format!("cannot download {repo}: the Hub answered {answer}")),
        }
    }
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn answer_in(response: &Response<Body>) -> String {
    let status = response.status();
    let Some(message) = response.headers().get("x-error-message") else {
        return status.to_string();
    };
    let message = harmless(&String::from_utf8_lossy(message.as_bytes()));
    format!("{status} ({})", String::from_iter(message.chars().take(MESSAGE_LIMIT_CHARS)))
}

/// As in huggingface_hub, a spent `RateLimit` comes first, and a date in `Retry-After` is ignored.
fn requested_wait(response: &Response<Body>) -> Option<Duration> {
    // Such as `"api";r=0;t=55`: no requests remain for the next 55 seconds.
    let limit = |key: &str| {
        let mut parts = header(response, "ratelimit")?.split([';', ',']);
        parts.find_map(|part| part.trim().strip_prefix(key)?.parse::<u64>().ok())
    };
    let reset = limit("t=").filter(|_| response.status() == 429 && limit("r=") == Some(0));
    let seconds = reset.or_else(|| header(response, "retry-after")?.parse().ok())?;
    // The server may have rounded down.
    Some(Duration::from_secs(seconds.saturating_add(1)))
}
