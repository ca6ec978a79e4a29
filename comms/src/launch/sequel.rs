//! What a launcher does once a job's ranks have ended: start them again, or exit.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Cluster;

/// The status of a rank whose input is wrong.
pub(super) const BAD_INPUT: u8 = 2;
/// A link that has held for this long before it broke is not the same fault again.
const LINK_MENDED_AFTER: Duration = Duration::from_secs(600);

/// How one machine's ranks have ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ending {
    pub status: u8,
    /// A signal has asked for the whole job to end.
    pub stops_job: bool,
    /// This machine exits, and the job may go on.
    pub is_leaving: bool,
    /// The machines are changing: one wants to join, or has been silent.
    pub machines_change: bool,
    /// The ranks cannot go on until a further machine is there.
    pub needs_machine: bool,
    /// A link broke while both its ends lived.
    pub has_broken_link: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Restarts {
    pub after_failures: u32,
    after_broken_links: u32,
}

/// Who joined the job at this start of its ranks, if it could go on without them.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Joined {
    #[default]
    Nobody,
    ThisMachine,
    Others,
}

/// How one start of the ranks has ended, on all machines.
#[derive(Default)]
pub(super) struct Outcome {
    pub local: Ending,
    pub others: Vec<Ending>,
    /// A machine was lost before it could tell its ending.
    pub has_lost_machine: bool,
    /// The launcher got a signal after its ranks had ended.
    pub is_interrupted: bool,
    pub joined: Joined,
    pub lasted: Duration,
}

#[derive(Debug, PartialEq)]
pub(super) enum Sequel {
    /// With a line for the user.
    Restart(String),
    /// This machine exits with the status, and the others may go on.
    Leave(u8),
    EndJob(u8),
}

impl Outcome {
    pub fn has_bad_input(&self) -> bool {
        std::iter::once(&self.local).chain(&self.others).any(|ending| ending.status == BAD_INPUT)
    }

    /// Counts any restart in `restarts`.
    pub fn sequel(&self, cluster: &Cluster, restarts: &mut Restarts) -> Sequel {
        let any = |holds: fn(&Ending) -> bool| holds(&self.local) || self.others.iter().any(holds);
        let has_failed = self.has_lost_machine || any(|ending| ending.status != 0);
        let status = self.local.status.max(has_failed.into());
        if any(|ending| ending.stops_job) {
            return Sequel::EndJob(status);
        }
        if self.local.is_leaving || self.is_interrupted {
            return Sequel::Leave(self.local.status);
        }
        let has_left = any(|ending| ending.is_leaving);
        let has_changed = self.has_lost_machine || has_left || any(|ending| ending.machines_change);
        let may_help = !self.has_bad_input() && (cluster.is_elastic() || !has_left);
        if self.lasted > LINK_MENDED_AFTER {
            restarts.after_broken_links = 0;
        }
        let restart = |reason: &str| Sequel::Restart(format!("starting the ranks again: {reason}"));
        if may_help && cluster.is_elastic() && has_changed {
            restart("the machines have changed")
        } else if may_help && cluster.is_elastic() && any(|ending| ending.needs_machine) {
            Sequel::Restart("the ranks start again when a further machine is there".into())
        } else if !has_failed {
            Sequel::EndJob(0)
        } else if may_help
            && any(|ending| ending.has_broken_link)
            && restarts.after_broken_links < cluster.link_restarts
        {
            restarts.after_broken_links += 1;
            let Restarts { after_broken_links: count, .. } = restarts;
            restart(&format!("try {count} of {} after a broken link", cluster.link_restarts))
        } else if may_help && restarts.after_failures < cluster.max_restarts {
            restarts.after_failures += 1;
            restart(&format!("restart {} of {}", restarts.after_failures, cluster.max_restarts))
        } else {
            // A machine with other data, or a broken device, must not end a job that ran without it.
            match self.joined {
                Joined::Nobody => Sequel::EndJob(status),
                Joined::ThisMachine => Sequel::Leave(status),
                Joined::Others => {
                    restart("the job has failed since machines joined, so those leave")
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FAILED: Ending = Ending {
        status: 1,
        stops_job: false,
        is_leaving: false,
        machines_change: false,
        needs_machine: false,
        has_broken_link: false,
    };

    /// The count of restarts, up to 10, if every start ends alike, and what follows them.
    fn follow(min_nodes: Option<usize>, outcome: &Outcome) -> (usize, Option<Sequel>) {
        let cluster = Cluster {
            nodes: 3,
            min_nodes,
            max_restarts: 1,
            link_restarts: 3,
            ..Cluster::default()
        };
        let mut restarts = Restarts::default();
        let mut sequels = (0..10).map(|_| outcome.sequel(&cluster, &mut restarts)).enumerate();
        let last = sequels.find(|(_, sequel)| !matches!(sequel, Sequel::Restart(_)));
        last.map_or((10, None), |(count, sequel)| (count, Some(sequel)))
    }

    #[test]
    fn only_a_change_of_machines_restarts_without_end() {
        let after = |other: Ending| Outcome { others: vec![other], ..Outcome::default() };
        let lost = Outcome { local: FAILED, has_lost_machine: true, ..Outcome::default() };
        let leaving = after(Ending { status: 0, is_leaving: true, ..FAILED });
        let over = |count, status| (count, Some(Sequel::EndJob(status)));
        assert_eq!(follow(Some(2), &lost), (10, None));
        assert_eq!(follow(None, &lost), over(1, 1));
        assert_eq!(follow(Some(2), &leaving), (10, None));
        assert_eq!(follow(None, &leaving), over(0, 0));
        assert_eq!(follow(Some(2), &after(FAILED)), over(1, 1));
        assert_eq!(follow(None, &after(Ending { has_broken_link: true, ..FAILED })), over(4, 1));
        let changing = Ending { machines_change: true, ..FAILED };
        assert_eq!(follow(Some(2), &after(Ending { stops_job: true, ..changing })), over(0, 1));
        assert_eq!(follow(Some(2), &after(Ending { status: BAD_INPUT, ..changing })), over(0, 1));
    }

    #[test]
    fn bad_input_after_a_machine_has_joined_ends_only_that_machine() {
        let local = Ending { status: BAD_INPUT, ..FAILED };
        let on = |joined| follow(Some(2), &Outcome { local, joined, ..Outcome::default() });
        assert_eq!(on(Joined::ThisMachine), (0, Some(Sequel::Leave(BAD_INPUT))));
        assert_eq!(on(Joined::Others), (10, None));
        assert_eq!(on(Joined::Nobody), (0, Some(Sequel::EndJob(BAD_INPUT))));
    }
}
