//! One start of a machine's ranks, watched until all have ended.

use std::io;
use std::net::UdpSocket;
use std::time::{Duration, Instant};

use super::Exit;
use super::machines::Meeting;
use super::os::{self, Interrupts, Process};
use crate::notice;

pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// After a rank fails, how long the rest get to exit unasked, and then again once asked.
const FAILURE_GRACE: Duration = Duration::from_secs(2);
/// One Ctrl-C can arrive twice within this, as from `timeout`.
const ECHO: Duration = Duration::from_millis(250);
/// The status of a rank whose input is wrong.
const BAD_INPUT: u8 = 2;
/// In place of a lost rank's number, it says that the job goes on without this machine.
pub(super) const LEFT_OUT: usize = usize::MAX;

#[derive(Clone, Copy)]
pub(super) struct Ending {
    pub status: u8,
    /// Starting again would not help, or is not wanted.
    pub is_final: bool,
}

fn first_blamed(inbox: &UdpSocket) -> Option<usize> {
    let mut rank = [0; 8];
    inbox.recv(&mut rank).ok().and_then(|_| u64::from_le_bytes(rank).try_into().ok())
}

/// Dropping it kills whatever is left of the ranks.
pub(super) struct Ranks {
    running: Vec<(usize, Process)>,
    ended: Vec<Process>,
    /// In the order seen.
    failures: Vec<(usize, Exit)>,
    interrupts: Interrupts,
    blamed: Option<usize>,
}

impl Ranks {
    pub fn new(running: Vec<(usize, Process)>, interrupts: Interrupts) -> Self {
        Self { running, ended: Vec::new(), failures: Vec::new(), interrupts, blamed: None }
    }

    /// Once they have ended, whether they said that the job goes on without them.
    pub fn were_left_out(&self) -> bool {
        self.blamed == Some(LEFT_OUT)
    }

    /// `inbox` is where the ranks say who was lost first.
    pub fn supervise(&mut self, inbox: &UdpSocket, meeting: &Meeting) -> io::Result<Ending> {
        let mut first_signal: Option<(i32, Instant)> = None;
        let has_failed = |ranks: &Self| !ranks.failures.is_empty() || meeting.news().is_some();
        while let Some(signal) = self.wait(has_failed)? {
            let (_, since) = *first_signal.get_or_insert((signal, Instant::now()));
            if signal == os::INTERRUPT && since.elapsed() > ECHO {
                return Ok(Ending { status: 128 + signal as u8, is_final: true });
            }
            self.running.iter_mut().for_each(|(_, process)| process.signal(signal));
        }
        let late_signal = self.wait_for(FAILURE_GRACE)?;
        let signal = first_signal.map(|first| first.0).or(late_signal);
        if let Some(signal) = signal
            && self.failures.iter().any(|failure| failure.1 == Exit::Signal(signal))
        {
            return Ok(Ending { status: 128 + signal as u8, is_final: true });
        }
        // Settled first, so that the launcher's own signals are not taken for failures.
        self.blamed = first_blamed(inbox);
        let mut status = self.status();
        if let Some(news) = meeting.news().filter(|_| status == 0 && !self.running.is_empty()) {
            notice::failure(&format!("ending the ranks here, since {news}"));
            status = 1;
        }
        self.running.iter_mut().for_each(|(_, process)| process.terminate());
        let last_signal = self.wait_for(FAILURE_GRACE)?;
        let is_unwanted = signal.or(last_signal).is_some();
        Ok(Ending { status, is_final: status == BAD_INPUT || is_unwanted })
    }

    fn wait_for(&mut self, patience: Duration) -> io::Result<Option<i32>> {
        let start = Instant::now();
        self.wait(|_| start.elapsed() >= patience)
    }

    /// Waits until all ranks have ended, or `enough` holds, or the signal that it gives arrives.
    fn wait(&mut self, enough: impl Fn(&Self) -> bool) -> io::Result<Option<i32>> {
        loop {
            self.note_exits()?;
            let interrupt = self.interrupts.take();
            if interrupt.is_some() || self.running.is_empty() || enough(self) {
                return Ok(interrupt);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    fn note_exits(&mut self) -> io::Result<()> {
        let known = self.failures.len();
        for (rank, mut process) in std::mem::take(&mut self.running) {
            match process.exit()? {
                None => self.running.push((rank, process)),
                Some(exit) => {
                    self.failures.extend((exit != Exit::Status(0)).then_some((rank, exit)));
                    self.ended.push(process);
                }
            }
        }
        // Among exits seen together, a plain 1 is the likeliest to be a mere consequence.
        self.failures[known..].sort_by_key(|failure| failure.1 == Exit::Status(1));
        Ok(())
    }

    fn status(&self) -> u8 {
        let blamed = self.failures.iter().find(|failure| Some(failure.0) == self.blamed);
        match blamed.or(self.failures.first()) {
            None => 0,
            Some(&(_, Exit::Status(status))) => u8::try_from(status).unwrap_or(1),
            Some(&(rank, Exit::Signal(signal))) => {
                notice::failure(&format!(
                    "rank {rank} was killed by {}",
                    os::describe_signal(signal)
                ));
                1
            }
        }
    }
}
