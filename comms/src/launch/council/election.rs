//! How launchers agree on the machines of the next generation, from each other's reports alone.
//!
//! One proposes machines that all reach each other, each accepts, and the proposer then establishes
//! the generation. With a range of machines, it needs a majority of the generation before it, and of
//! each later one that may have been established unseen. So of two parts of a job, at most one goes on.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::report::{Generation, Id, Machine, Report, Stage};
use crate::launch::fresh_launch_id;
use crate::rendezvous::fresh_id;

/// How long a job with room for more machines waits for another before its first start.
const LAST_CALL: Duration = Duration::from_secs(10);
/// The same before a restart, when only the reports of those that are there may still be under way.
const SETTLING: Duration = Duration::from_millis(300);
/// How long the first machine of those that are there gets to propose, before any other does.
const DEFERENCE: Duration = Duration::from_secs(2);

/// How many machines a generation may have.
#[derive(Clone, Copy)]
pub(super) struct Range {
    /// `None` if every machine is needed.
    pub fewest: Option<usize>,
    pub most: usize,
}

/// One launcher's part in one agreement.
pub(super) struct Election {
    range: Range,
    /// The machines that this launcher would propose, and since when.
    candidates: (Vec<Id>, Instant),
    /// No number is proposed twice.
    last_proposed: u64,
}

impl Election {
    pub fn new(range: Range, now: Instant) -> Self {
        Self { range, candidates: (Vec::new(), now), last_proposed: 0 }
    }

    /// Changes the votes of `own`, given the compatible `peers` that it hears. Gives the generation
    /// in which it is to start its ranks, once there is one.
    pub fn step(
        &mut self,
        own: &mut Report,
        peers: &[&Report],
        now: Instant,
    ) -> Option<Generation> {
        catch_up(own, peers);
        if let Some(generation) = &own.votes.established
            && generation.has(own.id())
            && own.started < Some(generation.number)
        {
            return Some(generation.clone());
        }
        forget_withdrawn(own, peers);
        self.accept_best_proposal(own, peers);
        if own.votes.accepted.is_none() || own.proposal().is_some() {
            self.lead(own, peers, now);
        }
        None
    }

    fn accept_best_proposal(&self, own: &mut Report, peers: &[&Report]) {
        let is_acceptable = |proposer: &&&Report| {
            let is_free = own.votes.accepted.is_none()
                || own.proposal().is_some()
                    && proposer.machine.precedence() < own.machine.precedence();
            let Some(proposal) = proposer.proposal().filter(|_| is_free) else { return false };
            let mut earlier =
                own.votes.generations().filter(|&known| Some(known) != own.proposal());
            let (present, exited) = (&proposal.machines, &own.votes.exited);
            let is_full = proposal.machines.len() == self.range.most;
            proposal.has(own.id())
                && earlier.all(|known| {
                    let is_fresh_start = known.lineage != proposal.lineage && is_full;
                    known.number < proposal.number
                        && (is_fresh_start || self.range.succeeds(known, present, exited))
                })
        };
        let best = peers.iter().filter(is_acceptable).min_by_key(|peer| peer.machine.precedence());
        if let Some(proposal) = best.and_then(|proposer| proposer.proposal()) {
            withdraw(own);
            own.votes.pending.push(proposal.clone());
            own.votes.accepted = Some(proposal.number);
        }
    }

    /// Proposes, withdraws or establishes a generation.
    fn lead(&mut self, own: &mut Report, peers: &[&Report], now: Instant) {
        let before = own.clone();
        let candidates = self.range.candidates(&before, peers);
        let ids = Vec::from_iter(candidates.iter().map(|report| report.id()));
        if self.candidates.0 != ids {
            self.candidates = (ids, now);
        }
        let is_ready = now - self.candidates.1 >= self.patience(&before, &candidates)
            && !peers.iter().any(|peer| peer.stage == Stage::Working)
            && self.range.allows(&before, &candidates);
        if !is_ready {
            return withdraw(own);
        }
        let known = candidates.iter().flat_map(|report| report.votes.generations());
        let others = known.filter(|&known| Some(known) != before.proposal());
        let highest = others.map(|known| known.number).max().unwrap_or(0);
        match before.proposal() {
            Some(proposal)
                if proposal.number > highest && proposal.ids().eq(self.candidates.0.clone()) =>
            {
                if candidates.iter().all(|report| report.votes.accepted() == Some(proposal)) {
                    withdraw(own);
                    own.votes.established = Some(proposal.clone());
                }
            }
            _ => {
                withdraw(own);
                self.last_proposed = self.last_proposed.max(highest).saturating_add(1);
                own.votes.pending.push(self.range.proposal(
                    self.last_proposed,
                    &before,
                    &candidates,
                ));
                own.votes.accepted = Some(self.last_proposed);
            }
        }
    }

    /// How long `candidates` must stay the same before `own` proposes them.
    fn patience(&self, own: &Report, candidates: &[&Report]) -> Duration {
        let for_more = if candidates.len() == self.range.most {
            Duration::ZERO
        } else if candidates.iter().any(|report| report.started.is_some()) {
            SETTLING
        } else {
            LAST_CALL
        };
        if candidates[0].id() == own.id() { for_more } else { for_more + DEFERENCE }
    }
}

impl Range {
    pub fn fewest(self) -> usize {
        self.fewest.unwrap_or(self.most)
    }

    /// `own` and waiting peers that all reach each other, in the order of a generation. Machines of
    /// the last generation go before spare ones.
    pub fn candidates<'a>(self, own: &'a Report, peers: &[&'a Report]) -> Vec<&'a Report> {
        let is_claimed = |peer: &Report| {
            let proposer = peer.votes.accepted().and_then(|accepted| {
                accepted.machines.iter().find(|machine| machine.id == accepted.proposer)
            });
            proposer.is_some_and(|proposer| proposer.precedence() < own.machine.precedence())
        };
        let is_free = |peer: &&Report| peer.stage == Stage::Waiting && !is_claimed(peer);
        let is_spare = |id| !own.votes.established.as_ref().is_some_and(|last| last.has(id));
        let mut free = Vec::from_iter(peers.iter().copied().filter(is_free));
        free.sort_by_key(|peer| (is_spare(peer.id()), peer.machine.precedence()));
        let mut chosen = vec![own];
        for peer in free {
            let fits = |other: &&Report| {
                let is_double =
                    self.fewest.is_none() && other.machine.node_rank == peer.machine.node_rank;
                other.is_linked_to(peer) && !is_double
            };
            if chosen.len() < self.most && chosen.iter().all(fits) {
                chosen.push(peer);
            }
        }
        chosen.sort_by_key(|report| report.machine.precedence());
        chosen
    }

    /// Whether `candidates` may form a generation, as far as `own` knows.
    pub fn allows(self, own: &Report, candidates: &[&Report]) -> bool {
        let present = Vec::from_iter(candidates.iter().map(|report| report.machine.clone()));
        let established = own.votes.established.as_ref();
        let pending =
            candidates.iter().flat_map(|report| &report.votes.pending).filter(|pending| {
                pending.proposer != own.id()
                    && Some(pending.number) > established.map(|last| last.number)
            });
        if self.is_fresh_start(candidates) {
            return true;
        }
        // Machines that cannot reach the master must not start a job of their own.
        let has_origin =
            established.is_some() || candidates.iter().any(|report| report.machine.is_master);
        let mut earlier = established.into_iter().chain(pending);
        let is_new = |report: &&Report| established.is_none_or(|last| !last.has(report.id()));
        let lacks_newcomer =
            candidates.iter().any(|report| report.needs_newcomer) && !candidates.iter().any(is_new);
        candidates.len() >= self.fewest()
            && !lacks_newcomer
            && has_origin
            && earlier.all(|earlier| self.succeeds(earlier, &present, &own.votes.exited))
    }

    /// Whether so many machines have ended the job of `own` that the rest cannot go on with it. One
    /// that is cut off may be stopped by itself, and must then still take the job for alive.
    pub fn has_ended(self, own: &Report, peers: &[&Report]) -> bool {
        let Some(last) = &own.votes.established else { return true };
        let has_ended = |report: &&Report| {
            (report.will_end_job || matches!(report.stage, Stage::JobOver(_)))
                && report.knows_generation(last)
        };
        let ended = Vec::from_iter(peers.iter().copied().filter(has_ended).chain([own]));
        let machines = Vec::from_iter(ended.iter().map(|report| report.machine.clone()));
        let mut exited = own.votes.exited.clone();
        exited.retain(|&id| machines.iter().all(|machine| machine.id != id));
        let known = ended.iter().flat_map(|report| report.votes.generations());
        let mut open = known.filter(|known| known.number >= last.number);
        peers.iter().any(|peer| peer.ended.contains(&last.lineage))
            || open.all(|generation| self.succeeds(generation, &machines, &exited))
    }

    /// Whether the user has started every machine anew, so that nothing that one remembers holds.
    fn is_fresh_start(self, candidates: &[&Report]) -> bool {
        candidates.len() == self.most && candidates.iter().all(|report| report.started.is_none())
    }

    fn proposal(self, number: u64, own: &Report, candidates: &[&Report]) -> Generation {
        let last = own.votes.established.as_ref().filter(|_| !self.is_fresh_start(candidates));
        let living = last.filter(|_| candidates.iter().any(|report| report.started.is_some()));
        let ids = candidates.iter().map(|report| report.id());
        Generation {
            number,
            proposer: own.id(),
            machines: candidates.iter().map(|report| report.machine.clone()).collect(),
            newcomers: ids.filter(|&id| living.is_some_and(|last| !last.has(id))).collect(),
            lineage: last.map_or_else(fresh_id, |last| last.lineage),
            launch_id: living.map_or_else(fresh_launch_id, |last| last.launch_id.clone()),
            is_restart: living.is_some(),
            restarts: candidates.iter().map(|report| report.restarts).max().unwrap_or_default(),
        }
    }

    /// Whether those `present` outvote the rest of `earlier`.
    ///
    /// A launcher that has `exited` has no vote, and the first of the others breaks a tie. The next
    /// launcher on its machine has its vote only if the rest are too few to have gone on by that rule.
    fn succeeds(self, earlier: &Generation, present: &[Machine], exited: &BTreeSet<Id>) -> bool {
        let Some(fewest) = self.fewest else { return true };
        let is_here = |id: &Id| {
            present.iter().any(|machine| machine.id == *id || machine.predecessors.contains(id))
        };
        let outvotes_rest = |voters: &[Id]| {
            let here = voters.iter().filter(|id| is_here(id)).count();
            2 * here + usize::from(voters.first().is_some_and(is_here)) > voters.len()
        };
        let all = Vec::from_iter(earlier.ids());
        let living = Vec::from_iter(earlier.ids().filter(|id| !exited.contains(id)));
        let living_here = living.iter().filter(|id| is_here(id)).count();
        let absent = all.iter().filter(|id| !is_here(id)).count();
        let by_living =
            outvotes_rest(&living) && (living_here >= fewest || 2 * living_here >= all.len());
        let by_successors = 2 * absent < all.len() && absent < fewest;
        by_living || by_successors || living.is_empty() && outvotes_rest(&all)
    }
}

/// Takes on the latest generation that anyone knows of. What a launcher remembers of an earlier
/// job counts only until it hears that that has ended, or of one that lives.
fn catch_up(own: &mut Report, peers: &[&Report]) {
    let living = own.lineage().or_else(|| peers.iter().find_map(|peer| peer.lineage()));
    let ended =
        Vec::from_iter(peers.iter().flat_map(|peer| &peer.ended).chain(&own.ended).copied());
    let counts = |known: &Generation| {
        living.map_or(!ended.contains(&known.lineage), |lineage| lineage == known.lineage)
    };
    let of_peers = peers.iter().flat_map(|peer| &peer.votes.established);
    let known = of_peers.chain(&own.votes.established).filter(|known| counts(known));
    let latest = known.max_by_key(|known| known.number).cloned();
    let number = latest.as_ref().map(|latest| latest.number);
    let votes = &mut own.votes;
    votes.established = latest;
    votes.pending.retain(|pending| counts(pending) && Some(pending.number) > number);
    votes.accepted = votes.accepted().map(|accepted| accepted.number);
    votes.exited.extend(peers.iter().flat_map(|peer| &peer.votes.exited));
}

/// Takes on what a launcher that has exited had voted for, since its own vote no longer counts.
pub(super) fn inherit_votes(own: &mut Report, last: &Report) {
    catch_up(own, &[last]);
    let is_open = |pending: &&Generation| {
        ![own.id(), last.id()].contains(&pending.proposer) && !own.votes.pending.contains(pending)
    };
    let inherited = Vec::from_iter(last.votes.pending.iter().filter(is_open).cloned());
    own.votes.pending.extend(inherited);
}

/// A proposer that is heard shows whether it has withdrawn. One that is not may have established.
fn forget_withdrawn(own: &mut Report, peers: &[&Report]) {
    let id = own.id();
    let proposer = |of: &Generation| peers.iter().find(|peer| peer.id() == of.proposer);
    let votes = &mut own.votes;
    votes.pending.retain(|pending| {
        proposer(pending)
            .is_none_or(|proposer| proposer.votes.generations().any(|known| known == pending))
    });
    let is_open = |accepted: &&Generation| accepted.proposer == id || proposer(accepted).is_some();
    votes.accepted = votes.accepted().filter(is_open).map(|accepted| accepted.number);
}

fn withdraw(own: &mut Report) {
    if own.proposal().is_some() {
        let id = own.id();
        own.votes.pending.retain(|pending| pending.proposer != id);
        own.votes.accepted = None;
    }
}
