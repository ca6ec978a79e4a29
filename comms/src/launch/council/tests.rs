//! Elections on a simulated network, whose links fail and whose reports come late.

use std::collections::{BTreeMap, VecDeque};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::election::{Election, Range, inherit_votes};
use super::record::Memory;
use super::report::{Generation, Id, Machine, Report, Stage};

const TICK: Duration = Duration::from_millis(250);

struct Launcher {
    own: Report,
    election: Election,
    running: Option<Generation>,
    last_reports: Vec<Report>,
    /// By machine, the latest report that has arrived, and those that are under way.
    heard: BTreeMap<usize, Report>,
    under_way: BTreeMap<usize, VecDeque<Report>>,
}

struct Network {
    range: Range,
    launchers: Vec<Launcher>,
    /// Whether the first machine hears the second.
    links: Vec<Vec<bool>>,
    now: Instant,
    next_id: Id,
    random: TestRng,
}

impl Network {
    fn new(fewest: usize, most: usize, seed: u8) -> Self {
        let mut network = Self {
            range: Range { fewest: Some(fewest), most },
            launchers: Vec::new(),
            links: vec![vec![true; most]; most],
            now: Instant::now(),
            next_id: 0,
            random: TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]),
        };
        network.launchers = (0..most).map(|place| network.fresh_launcher(place)).collect();
        network
    }

    fn fresh_launcher(&mut self, place: usize) -> Launcher {
        self.next_id += 1;
        let machine = Machine { id: self.next_id, is_master: place == 0, ..Machine::default() };
        Launcher {
            own: Report { machine, ..Report::default() },
            election: Election::new(self.range, self.now),
            running: None,
            last_reports: Vec::new(),
            heard: BTreeMap::new(),
            under_way: BTreeMap::new(),
        }
    }

    /// The new launcher has its machine's record. Those that heard the old one hear it hang up.
    fn restart(&mut self, place: usize) {
        let fresh = self.fresh_launcher(place);
        let old = std::mem::replace(&mut self.launchers[place], fresh).own;
        Memory::of(&old, BTreeMap::new()).pass_on(&mut self.launchers[place].own);
        for launcher in &mut self.launchers {
            launcher.under_way.remove(&place);
            if launcher.heard.remove(&place).is_some() {
                launcher.own.votes.exited.insert(old.id());
                launcher.last_reports.push(old.clone());
            }
        }
    }

    fn split(&mut self, side_of: &[usize]) {
        self.links = side_of.iter().map(|a| side_of.iter().map(|b| a == b).collect()).collect();
    }

    /// Each launcher that is not frozen for now takes in some reports, and acts.
    fn tick(&mut self) {
        self.now += TICK;
        for place in 0..self.launchers.len() {
            let reports = Vec::from_iter(self.launchers.iter().map(|other| other.own.clone()));
            let launcher = &mut self.launchers[place];
            for (from, report) in reports.into_iter().enumerate().filter(|(from, _)| *from != place)
            {
                if !self.links[place][from] {
                    launcher.heard.remove(&from);
                    launcher.under_way.remove(&from);
                    continue;
                }
                let queue = launcher.under_way.entry(from).or_default();
                queue.push_back(report);
                let mut arrived = queue.drain(..self.random.random_range(0..=queue.len()));
                launcher.heard.extend(arrived.next_back().map(|report| (from, report)));
            }
            if self.random.random_bool(0.8) {
                launcher.act(self.range, self.now);
            }
        }
    }

    /// The generations that run on all of their machines.
    fn training(&self) -> Vec<&Generation> {
        let running = || self.launchers.iter().filter_map(|launcher| launcher.running.as_ref());
        let is_whole = |generation: &&Generation| {
            running().filter(|other| other == generation).count() == generation.machines.len()
        };
        let mut whole = Vec::from_iter(running().filter(is_whole));
        whole.sort_by_key(|generation| (generation.number, generation.proposer));
        whole.dedup();
        whole
    }

    /// The count of machines that train once all is quiet.
    fn settle(&mut self) -> usize {
        (0..100).for_each(|_| self.tick());
        self.training().iter().map(|generation| generation.machines.len()).sum()
    }
}

impl Launcher {
    fn act(&mut self, range: Range, now: Instant) {
        let anywhere = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        self.own.hears = self.heard.values().map(|report| (report.id(), anywhere)).collect();
        let own = &mut self.own;
        let peers = Vec::from_iter(self.heard.values().filter(|peer| own.is_compatible_with(peer)));
        let Some(generation) = &self.running else {
            self.last_reports.drain(..).for_each(|last| inherit_votes(own, &last));
            self.running = self.election.step(own, &peers, now);
            if let Some(generation) = &self.running {
                (own.stage, own.started) = (Stage::Working, Some(generation.number));
            }
            return;
        };
        let fellows = Vec::from_iter(peers.iter().filter(|peer| generation.has(peer.id())));
        let has_ended = |peer: &&&Report| {
            peer.started > own.started
                || peer.started == own.started && peer.stage == Stage::Waiting
        };
        let may_join = |peer: &&Report| {
            let is_linked =
                fellows.iter().all(|fellow| fellow.is_linked_to(peer)) && own.is_linked_to(peer);
            !generation.has(peer.id()) && peer.stage == Stage::Waiting && is_linked
        };
        if fellows.len() + 1 < generation.machines.len()
            || fellows.iter().any(has_ended)
            || peers.iter().any(may_join)
        {
            (self.running, self.election, own.stage) =
                (None, Election::new(range, now), Stage::Waiting);
        }
    }
}

#[test]
fn most_of_the_machines_go_on_and_the_first_breaks_a_tie() {
    for (sides, going_on) in [
        (&[1, 0, 0][..], 2),
        (&[0, 1, 0], 2),
        (&[0, 1, 2], 0),
        (&[0, 1], 1),
        (&[0, 1, 1, 0], 2),
        (&[0, 1, 1, 2], 0),
    ] {
        let mut network = Network::new(1, sides.len(), 0);
        assert_eq!(network.settle(), sides.len());
        network.split(sides);
        assert_eq!(network.settle(), going_on, "{sides:?}");
        network.split(&vec![0; sides.len()]);
        assert_eq!(network.settle(), sides.len(), "{sides:?}");
    }
}

#[test]
fn a_master_that_comes_back_out_of_reach_does_not_start_alone() {
    let mut network = Network::new(1, 3, 0);
    network.settle();
    network.split(&[1, 0, 0]);
    network.restart(0);
    assert_eq!(network.settle(), 2);
}

#[test]
fn after_a_power_cut_most_machines_go_on_if_the_rest_are_too_few_to() {
    for (fewest, going_on) in [(2, 2), (1, 0)] {
        let mut network = Network::new(fewest, 3, 0);
        network.settle();
        network.split(&[0, 1, 2]);
        network.tick();
        (0..3).for_each(|place| network.restart(place));
        network.split(&[0, 1, 1]);
        assert_eq!(network.settle(), going_on);
    }
}

#[test]
fn a_machine_that_missed_the_end_of_a_job_does_not_block_the_next() {
    let mut network = Network::new(2, 3, 0);
    network.settle();
    network.range.most = 4;
    network.restart(0);
    for place in [1, 2] {
        let end = Memory::of_end(&network.launchers[place].own);
        network.launchers[place] = network.fresh_launcher(place);
        end.pass_on(&mut network.launchers[place].own);
    }
    assert_eq!(network.settle(), 3);
}

#[test]
fn a_job_has_ended_only_once_most_of_its_machines_say_so() {
    let mut network = Network::new(1, 3, 0);
    network.settle();
    let has_ended_with = |network: &Network, other: usize, stage: Stage| {
        let other = Report { stage, ..network.launchers[other].own.clone() };
        network.range.has_ended(&network.launchers[0].own, &[&other])
    };
    assert!(!has_ended_with(&network, 1, Stage::Working));
    assert!(has_ended_with(&network, 1, Stage::JobOver(0)));
    // The other two go on, so one of them that stops later is not most of the job.
    network.split(&[0, 1, 1]);
    assert_eq!(network.settle(), 2);
    let machines = &network.launchers[1].running.as_ref().unwrap().machines;
    let second = (1..3).find(|&place| network.launchers[place].own.id() == machines[1].id);
    assert!(!has_ended_with(&network, second.unwrap(), Stage::JobOver(0)));
}

#[test]
fn no_faults_make_two_jobs_of_one_and_all_meet_again_after_them() {
    for seed in 0..40 {
        let count = 2 + usize::from(seed % 4);
        let mut network = Network::new(1 + usize::from(seed / 4) % 2, count, seed);
        assert_eq!(network.settle(), count, "seed {seed}");
        for _ in 0..600 {
            let [fault, a, b] = [40, count, count].map(|end| network.random.random_range(0..end));
            match fault {
                0 => network.restart(a),
                1 | 2 => network.links[a][b] ^= true,
                3 | 4 => {
                    let sides = Vec::from_iter(
                        (0..count).map(|_| network.random.random_range(0..=b.min(2))),
                    );
                    network.split(&sides);
                }
                _ => {}
            }
            network.tick();
            assert!(network.training().len() <= 1, "seed {seed}: {:#?}", network.training());
        }
        network.split(&vec![0; count]);
        network.settle();
        assert_eq!(network.settle(), count, "seed {seed}");
    }
}
