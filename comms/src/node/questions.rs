//! What a rank asks another, on a new connection, when a link fails or a wait is long.

use std::io;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{State, lock};
use crate::control::Control;
use crate::message::{Message, nonsense};

const ANSWER_LIMIT: usize = 1 << 20;
/// More than a jumbo frame holds.
const BULK_BYTES: usize = 10_000;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Question {
    /// Answered with `true`.
    Alive,
    /// Answered with a text that needs packets of the largest size.
    Bulk,
    /// Answered with whether the rank is still a member.
    InGroup(u64),
    /// Answered with `true` once that third rank has given a sign of life, and else perhaps never.
    Hears(usize),
    /// Answered with the rank's [`Standing`](super::chain::Standing).
    Standing,
}

impl State {
    /// It has no time limit.
    pub(super) async fn ask<T: DeserializeOwned>(
        &self,
        rank: usize,
        question: Question,
    ) -> io::Result<T> {
        let mut stream = self.greet(rank, Message::Question(json!(question).to_string())).await?;
        match Message::read(&mut stream, ANSWER_LIMIT).await? {
            Message::Report(answer) => serde_json::from_str(&answer).map_err(|_| nonsense()),
            _ => Err(nonsense()),
        }
    }

    pub(super) async fn reply(
        self: &Arc<Self>,
        question: &str,
        mut asker: Control,
    ) -> io::Result<()> {
        let question = serde_json::from_str(question).map_err(|_| nonsense())?;
        Message::Accepted.write(&mut asker).await?;
        let answer = match question {
            Question::Alive => json!(true),
            Question::Bulk => json!(" ".repeat(BULK_BYTES)),
            Question::InGroup(group) => {
                // A failing rank's links end too, and the asker must hear the cause of that first.
                if self.cause.get().is_some() {
                    std::future::pending::<()>().await;
                }
                let slots = lock(&self.mailboxes);
                let is_open = slots.get(&group).is_some_and(|slot| !slot.links.is_closed());
                json!(is_open && !self.leaving.initialized())
            }
            Question::Hears(rank) if rank < self.roster.addresses.len() => {
                json!(tokio::time::timeout(self.liveness, self.hears(rank)).await == Ok(true))
            }
            Question::Hears(_) => return Err(nonsense()),
            Question::Standing => json!(self.standing()),
        };
        Message::Report(answer.to_string()).write(&mut asker).await
    }
}
