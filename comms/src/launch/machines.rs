//! The launchers of a job's machines, which agree on the ranks' numbers and on each restart.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use socket2::Socket;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::ranks::{Ending, POLL_INTERVAL};
use super::reserve_port;
use crate::node::{Mailbox, Node};
use crate::token::{Token, TokenSource};
use crate::{Cluster, Error, Job, Result, Ring, notice, worker};

/// Where the launchers tell each other how their ranks have ended.
const ENDINGS: u64 = u64::MAX;
const SILENT_WAITING: Duration = Duration::from_secs(5);
const NOTE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the other machines get to end after a failure.
const PATIENCE_AFTER_FAILURE: Duration = Duration::from_secs(6);

/// What lasts from one start of the ranks to the next.
#[derive(Clone)]
pub(super) struct History {
    pub launch_id: String,
    pub restarts: u32,
    /// Kept, since a pipe can be read only once.
    pub token: Option<Token>,
}

/// What one start of the ranks needs.
pub(super) struct Meeting {
    /// The number of this machine's first rank, and the count of all.
    pub first_rank: usize,
    pub size: usize,
    pub master: (String, u16),
    pub token: Token,
    others: Option<Others>,
    _reservation: Option<Socket>,
}

/// The other machines' launchers.
struct Others {
    node: Arc<Node>,
    count: usize,
    heard: RefCell<(Mailbox, BTreeMap<usize, Ending>)>,
}

impl Meeting {
    /// A machine that has come back takes on the others' `history`.
    pub fn hold(cluster: &Cluster, ranks: usize, history: &mut History) -> Result<Self> {
        if cluster.nodes == 1 {
            let (_reservation, port) =
                reserve_port().map_err(|cause| Error::system("open a loopback socket", cause))?;
            let (master, token) = ((Ipv4Addr::LOCALHOST.to_string(), port), Token::fresh()?);
            return Ok(Self {
                first_rank: 0,
                size: ranks,
                master,
                token,
                others: None,
                _reservation,
            });
        }
        let mut job = cluster.job_of_launchers()?;
        let token = history.token.take().map_or_else(|| job.token.resolve(), Ok)?;
        (job.token, history.token) = (TokenSource::Given(token.clone()), Some(token.clone()));
        let introduction =
            format!("{ranks} {} {} {}", cluster.max_restarts, history.restarts, history.launch_id);
        let (others, told) = saying_if_slow(&job, || {
            loop {
                match Others::meet(&job, &introduction) {
                    // It was stopped while it waited, and may be started again.
                    Err(Error::RankLost { rank, .. }) => {
                        notice::note(&format!("machine {rank} has left; waiting for it"))
                    }
                    outcome => return outcome,
                }
            }
        })?;

        let word = |node: usize, index: usize| told[node].split(' ').nth(index).unwrap_or_default();
        let number = |node: usize, index: usize| word(node, index).parse::<u32>().unwrap_or(0);
        if let Some(node) = (0..told.len()).find(|&node| number(node, 1) != number(0, 1)) {
            let problem =
                format!("machines 0 and {node} differ in --max-restarts; give each the same");
            return Err(Error::Config(problem));
        }
        let eldest = (0..told.len()).rev().max_by_key(|&node| number(node, 2)).unwrap_or(0);
        (history.restarts, history.launch_id) = (number(eldest, 2), word(eldest, 3).into());
        let before = |end: usize| (0..end).map(|node| number(node, 0) as usize).sum();
        Ok(Self {
            first_rank: before(cluster.node_rank),
            size: before(cluster.nodes),
            master: (job.master_host, job.master_port),
            token,
            others: Some(others),
            _reservation: None,
        })
    }

    /// In words, a failure on another machine.
    pub fn news(&self) -> Option<String> {
        let others = self.others.as_ref()?;
        let endings = others.endings();
        let failed = endings.iter().find(|(_, ending)| ending.status != 0);
        let failed = failed.map(|(node, ending)| {
            format!("the ranks of machine {node} ended with status {}", ending.status)
        });
        failed.or_else(|| match others.node.failure()? {
            Error::RankLost { rank, .. } if endings.contains_key(&rank) => None,
            Error::RankLost { rank, .. } => Some(format!("the launcher of machine {rank} died")),
            other => Some(other.to_string()),
        })
    }

    /// Ends the part of a machine that the job goes on without. Every machine comes to the meeting
    /// of a restart, so if the job `may_restart`, this one waits for its end.
    pub fn stand_aside(&self, local: Ending, may_restart: bool) -> Ending {
        if may_restart {
            notice::note("waiting for the job to end, since a restart needs every machine");
            return self.conclude(local, Duration::MAX);
        }
        self.others.iter().for_each(|others| others.tell(local));
        local
    }

    /// How the whole job has ended, given how it has here. With no failure, the other machines get
    /// `patience` to end.
    pub fn conclude(&self, local: Ending, patience: Duration) -> Ending {
        let Some(others) = &self.others else { return local };
        others.tell(local);
        let (started, mut first_failure) = (Instant::now(), None);
        while others.endings().len() < others.count
            && started.elapsed() < patience
            && !(local.is_final && local.status != 0)
        {
            if local.status != 0 || self.news().is_some() {
                first_failure.get_or_insert_with(Instant::now);
            }
            if first_failure.is_some_and(|since| since.elapsed() > PATIENCE_AFTER_FAILURE) {
                break;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        let is_final = local.is_final || others.endings().values().any(|theirs| theirs.is_final);
        let news = self.news();
        if let Some(news) = &news
            && (local.status == 0 || is_final)
        {
            notice::failure(news);
        }
        Ending { status: local.status.max(news.is_some().into()), is_final }
    }
}

impl Others {
    /// Also gives what each machine has told.
    fn meet(job: &Job, introduction: &str) -> Result<(Self, Vec<String>)> {
        let ring = Ring::connect(job)?;
        let node = ring
            .node()
            .cloned()
            .ok_or_else(|| Error::Config("there is only one machine".into()))?;
        let heard = RefCell::new((node.open_mailbox(ENDINGS), BTreeMap::new()));
        let told = ring.host().exchange(introduction.as_bytes())?;
        let told = told.iter().map(|bytes| String::from_utf8_lossy(bytes).into()).collect();
        Ok((Self { node, count: job.size - 1, heard }, told))
    }

    fn endings(&self) -> BTreeMap<usize, Ending> {
        let (mailbox, endings) = &mut *self.heard.borrow_mut();
        while let Ok((node, words)) = mailbox.notes.try_recv() {
            if let [status, is_final] = words[..] {
                endings.insert(node, Ending { status: status as u8, is_final: is_final != 0 });
            }
        }
        endings.clone()
    }

    /// One that cannot be told has failed, or will miss this one.
    fn tell(&self, Ending { status, is_final }: Ending) {
        let (node, count) = (self.node.clone(), self.count);
        let _ = worker::block_on("gradmesh-notes", async move || {
            let tell = |other: usize| {
                let (node, words) = (node.clone(), vec![status.into(), is_final.into()]);
                timeout(NOTE_TIMEOUT, async move { node.send_note(ENDINGS, other, words).await })
            };
            JoinSet::from_iter((0..=count).filter(|&other| other != node.rank()).map(tell))
                .join_all()
                .await;
            Ok(())
        });
    }
}

fn saying_if_slow<T>(job: &Job, meet: impl FnOnce() -> T) -> T {
    let (_meeting, over) = channel::<()>();
    let reach = if job.is_local() { ", which only this machine can reach" } else { "" };
    let line = format!(
        "waiting for all {} machines at port {} of {}{reach}",
        job.size, job.master_port, job.master_host
    );
    let say = move || {
        if over.recv_timeout(SILENT_WAITING) == Err(RecvTimeoutError::Timeout) {
            notice::note(&line);
        }
    };
    let _ = std::thread::Builder::new().spawn(say);
    meet()
}
