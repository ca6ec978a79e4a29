//! Explains a long wait, and fails the job if it cannot end.
//!
//! A rank that has waited long asks all others where they stand. A wait that leads to a rank which
//! computes is only slow, however long it lasts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::chain::{Awaited, Chain, Standing, Survey};
use super::questions::Question;
use super::{Node, State, lock};
use crate::beats::ticks;
use crate::link::tcp;
use crate::patience::Patience;
use crate::{Error, device_watch, notice};

/// The surveys in the time-out. A wait fails if so many in a row find it stuck in the same way.
const SURVEYS: u32 = 4;
/// The ranks whose waits an error spells out.
const MOST_NAMED: usize = 8;

/// The waits of this rank's threads, in the order in which they began.
#[derive(Default)]
pub(super) struct Waits {
    begun: u64,
    open: BTreeMap<u64, Awaited>,
}

/// Until it is dropped, this rank counts as held up.
pub(crate) struct Wait {
    state: Arc<State>,
    number: u64,
}

impl Drop for Wait {
    fn drop(&mut self) {
        lock(&self.state.waits).open.remove(&self.number);
    }
}

/// What a survey shows that cannot go on by itself.
#[derive(PartialEq)]
enum Impasse {
    Cycle(Chain),
    /// Every rank waits for others.
    Standstill(Survey),
}

impl Node {
    /// For a wait that has lasted a while. Short ones are not worth the lock.
    pub fn begin_wait(&self, awaited: Awaited) -> Wait {
        let mut waits = lock(&self.state.waits);
        let number = waits.begun;
        waits.begun += 1;
        waits.open.insert(number, awaited);
        Wait { state: self.state.clone(), number }
    }

    /// Starts explaining long waits, and failing those that have been stuck for `limit`.
    pub fn limit_waits(&self, limit: Duration) {
        let state = self.state.clone();
        self.state.runtime.spawn(async move {
            tokio::select! {
                error = state.await_impasse(limit) => state.fail(error),
                _ = state.failure.wait() => {}
            }
        });
    }
}

impl State {
    pub(super) fn standing(&self) -> Standing {
        let awaited = lock(&self.waits).open.values().next().cloned();
        let awaited = match (awaited, device_watch::awaited_device()) {
            (Some(Awaited::Ring(_)) | None, Some(device)) => Some(Awaited::Device(device)),
            (awaited, _) => awaited,
        };
        let ledgers = self.open_ledgers();
        let groups = ledgers.iter().map(|ledger| (ledger.group, ledger.progress())).collect();
        Standing { awaited, groups }
    }

    fn oldest_wait(&self) -> Option<u64> {
        lock(&self.waits).open.keys().next().copied()
    }

    async fn await_impasse(&self, limit: Duration) -> Error {
        let mut ticks = ticks(Patience::new(limit).tick());
        loop {
            let (wait, mut patience) = (self.oldest_wait(), Patience::new(limit));
            let (mut surveys, mut impasse, mut repeats) = (0, None, 0);
            ticks.tick().await;
            while wait.is_some() && self.oldest_wait() == wait {
                let is_note_due = patience.count_tick();
                let is_survey_due = patience.waited() >= limit / SURVEYS * (surveys + 1);
                surveys += u32::from(is_survey_due);
                let survey = if is_note_due || is_survey_due { self.survey().await } else { None };
                if let Some(survey) = survey.filter(|_| self.oldest_wait() == wait) {
                    let chain = Chain::follow(&survey, self.rank);
                    if is_note_due {
                        let (waited, chain) = (patience.waited(), chain.describe(&survey));
                        notice::note(&format!("note: after {waited:.0?}, {chain}"));
                    }
                    let found = Impasse::find(&chain, &survey);
                    repeats = if found == impasse { repeats } else { 0 } + u32::from(is_survey_due);
                    impasse = found;
                    if let Some(impasse) = impasse.as_ref().filter(|_| repeats >= SURVEYS) {
                        return impasse.error(&survey, limit);
                    }
                }
                ticks.tick().await;
            }
        }
    }

    /// `None` if a rank does not answer, or if the rank before this one, on the same machine and in
    /// the same call, will speak for both.
    async fn survey(&self) -> Option<Survey> {
        let own = self.standing();
        let neighbour =
            self.rank.checked_sub(1).filter(|&rank| self.share_a_machine(rank, self.rank));
        let rest = (0..self.roster.addresses.len())
            .filter(|&rank| rank != self.rank && Some(rank) != neighbour);
        let mut survey = Survey::new();
        for rank in neighbour.into_iter().chain(rest) {
            match timeout(self.liveness, self.ask::<Standing>(rank, Question::Standing))
                .await
                .ok()?
            {
                Ok(theirs) if Some(rank) == neighbour && theirs.waits_like(&own) => return None,
                Ok(theirs) => _ = survey.insert(rank, theirs),
                Err(error) if tcp::is_departure(&error) => {}
                Err(_) => return None,
            }
        }
        survey.insert(self.rank, own);
        Some(survey)
    }
}

impl Impasse {
    fn find(chain: &Chain, survey: &Survey) -> Option<Self> {
        let is_standstill = survey.values().all(Standing::waits_for_ranks);
        chain.cycle().map(Self::Cycle).or(is_standstill.then(|| Self::Standstill(survey.clone())))
    }

    fn error(&self, survey: &Survey, limit: Duration) -> Error {
        match self {
            Self::Cycle(cycle) => Error::Mismatch(format!(
                "ranks wait for each other in a cycle, past the --collective-timeout of {limit:?}: \
                 {}. Make the calls in an order that fits on every rank",
                cycle.describe(survey)
            )),
            Self::Standstill(_) => {
                let describe = |&rank| Chain::follow(survey, rank).describe(survey);
                let waits = Vec::from_iter(survey.keys().take(MOST_NAMED).map(describe));
                Error::Stalled(format!(
                    "every rank waits, and none has made progress within the --collective-timeout \
                     of {limit:?}, so a GPU or NCCL's network hangs, or the calls form a cycle: {}",
                    waits.join("; ")
                ))
            }
        }
    }
}
