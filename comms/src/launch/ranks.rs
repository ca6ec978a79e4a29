//! One start of a machine's ranks, watched until all have ended.

use std::io;
use std::time::{Duration, Instant};

use super::council::Council;
use super::inbox::Inbox;
use super::os::{self, Interrupts, Process};
use super::sequel::Ending;
use super::{Exit, POLL_INTERVAL};
use crate::notice;

/// After a rank fails, how long the rest get to exit unasked, and then again once asked.
const FAILURE_GRACE: Duration = Duration::from_secs(2);
/// The same for ranks that have said that they are saving their work.
pub(super) const LONGEST_LAST_SAVE: Duration = Duration::from_secs(600);
/// One Ctrl-C can arrive twice within this, as from `timeout`.
const ECHO: Duration = Duration::from_millis(250);

/// Dropping it kills whatever is left of the ranks.
pub(super) struct Ranks<'a> {
    running: Vec<(usize, Process)>,
    ended: Vec<Process>,
    /// In the order seen.
    failures: Vec<(usize, Exit)>,
    interrupts: &'a mut Interrupts,
    pub inbox: Inbox,
    /// Present if there are other machines.
    council: Option<&'a mut Council>,
    /// Whether the ranks are stopped, because those of another machine are.
    is_paused: bool,
    /// Whether they have been asked to end, so that a machine can join.
    is_making_room: bool,
}

impl<'a> Ranks<'a> {
    pub fn new(
        running: Vec<(usize, Process)>,
        interrupts: &'a mut Interrupts,
        inbox: Inbox,
        council: Option<&'a mut Council>,
    ) -> Self {
        let (ended, failures) = (Vec::new(), Vec::new());
        Self {
            running,
            ended,
            failures,
            interrupts,
            inbox,
            council,
            is_paused: false,
            is_making_room: false,
        }
    }

    pub fn supervise(&mut self) -> io::Result<Ending> {
        let mut first_signal: Option<(i32, Instant)> = None;
        let has_failed = |ranks: &Self| !ranks.failures.is_empty() || ranks.news().is_some();
        let (mut late_signal, early_news) = loop {
            let mut signal = self.wait(has_failed)?;
            if signal.is_none() {
                signal = self.wait_for(FAILURE_GRACE)?;
                // A silent machine may be heard again within the grace, and then nothing has failed.
                if self.running.is_empty() || has_failed(self) {
                    break (signal, self.news());
                }
            }
            let Some(signal) = signal else { continue };
            let (_, since) = *first_signal.get_or_insert((signal, Instant::now()));
            if signal == os::INTERRUPT && since.elapsed() > ECHO {
                return Ok(self.ending(128 + signal as u8, Some(signal)));
            }
            self.each(|process| process.signal(signal));
        };
        if self.inbox.is_saving && late_signal.is_none() {
            late_signal = self.wait_for(LONGEST_LAST_SAVE)?;
        }
        let signal = first_signal.map(|first| first.0).or(late_signal);
        if let Some(signal) = signal
            && self.failures.iter().any(|failure| failure.1 == Exit::Signal(signal))
        {
            return Ok(self.ending(128 + signal as u8, Some(signal)));
        }
        // Settled first, so that the launcher's own signals are not taken for failures.
        let mut status = self.status();
        let news = self.news().or(early_news);
        if let Some(news) = news.filter(|_| status == 0 && !self.running.is_empty()) {
            notice::failure(&format!("ending the ranks here, since {news}"));
            status = 1;
        }
        self.each(Process::terminate);
        let mut last_signal = self.wait_for(FAILURE_GRACE)?;
        if self.inbox.is_saving && last_signal.or(late_signal).is_none() {
            last_signal = self.wait_for(LONGEST_LAST_SAVE)?;
        }
        Ok(self.ending(status, signal.or(last_signal)))
    }

    /// `signal` is the first that the launcher got.
    fn ending(&self, status: u8, signal: Option<i32>) -> Ending {
        let council = self.council.as_deref();
        let may_leave = council.is_some_and(Council::is_elastic);
        let is_leaving = may_leave && signal.is_some_and(os::is_for_this_machine);
        Ending {
            status,
            stops_job: signal.is_some() && !is_leaving,
            is_leaving,
            machines_change: self.is_making_room
                || status != 0 && council.is_some_and(Council::has_doubted_a_machine),
            needs_machine: self.inbox.needs_machine,
            has_broken_link: self.inbox.has_broken_link,
        }
    }

    fn news(&self) -> Option<String> {
        self.council.as_deref()?.news()
    }

    fn each(&mut self, act: impl Fn(&mut Process)) {
        self.running.iter_mut().for_each(|(_, process)| act(process));
    }

    fn wait_for(&mut self, patience: Duration) -> io::Result<Option<i32>> {
        let start = Instant::now();
        self.wait(|_| start.elapsed() >= patience)
    }

    /// Waits until all ranks have ended, or `enough` holds, or the signal that it gives arrives.
    fn wait(&mut self, enough: impl Fn(&Self) -> bool) -> io::Result<Option<i32>> {
        loop {
            self.note_exits()?;
            self.inbox.read();
            if self.interrupts.take_suspension() {
                self.suspend();
            }
            self.heed_other_machines();
            let interrupt = self.interrupts.take();
            if interrupt.is_some() || self.running.is_empty() || enough(self) {
                return Ok(interrupt);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// Ctrl-Z. It returns when the launcher is continued.
    fn suspend(&mut self) {
        self.each(|process| process.pause(true));
        self.council.iter_mut().for_each(|council| council.announce_suspension(true));
        os::suspend();
        self.council.iter_mut().for_each(|council| council.announce_suspension(false));
        self.each(|process| process.pause(false));
        self.is_paused = false;
    }

    fn heed_other_machines(&mut self) {
        let Some(council) = &mut self.council else { return };
        council.refresh();
        let (suspended, joining) = (council.suspended_machine(), council.joining_machine());
        let is_paused = suspended.is_some();
        if std::mem::replace(&mut self.is_paused, is_paused) != is_paused {
            self.each(|process| process.pause(is_paused));
            if let Some(machine) = suspended {
                notice::note(&format!("{machine} is suspended; the job waits for its `fg`"));
            }
        }
        if let Some(machine) = joining.filter(|_| !self.is_making_room && self.failures.is_empty())
        {
            notice::note(&format!("{machine} joins the job, so the ranks stop and start again"));
            self.is_making_room = true;
            self.each(Process::terminate);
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
        let blamed = self.failures.iter().find(|failure| Some(failure.0) == self.inbox.blamed);
        match blamed.or(self.failures.first()) {
            None => 0,
            Some(&(_, Exit::Status(status))) => u8::try_from(status).unwrap_or(1),
            Some(&(_, Exit::Signal(_))) if self.is_making_room => 1,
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
