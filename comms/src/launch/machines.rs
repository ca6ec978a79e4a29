//! The launchers of a job's machines, which agree on the ranks' numbers and fail together.

use std::net::Ipv4Addr;

use socket2::Socket;

use super::reserve_port;
use crate::link::Protocol;
use crate::token::{Token, TokenSource};
use crate::{Cluster, Error, Result, Ring};

/// What one start of the ranks needs.
pub(super) struct Meeting {
    /// The number of this machine's first rank, and the count of all.
    pub first_rank: usize,
    pub size: usize,
    pub master: (String, u16),
    pub token: Token,
    pub launch_id: String,
    /// The other machines' launchers.
    others: Ring,
    _reservation: Option<Socket>,
}

/// How another machine's ranks ended.
pub(super) struct News {
    pub text: String,
    /// Starting again would not help, or is not wanted.
    pub is_final: bool,
}

impl Meeting {
    /// `token` is that of the meeting before, since a pipe can be read only once.
    pub fn hold(
        cluster: &Cluster,
        ranks: usize,
        launch_id: &str,
        token: Option<Token>,
    ) -> Result<Self> {
        if cluster.nodes == 1 {
            let (_reservation, port) =
                reserve_port().map_err(|cause| Error::system("open a loopback socket", cause))?;
            return Ok(Self {
                first_rank: 0,
                size: ranks,
                master: (Ipv4Addr::LOCALHOST.to_string(), port),
                token: Token::fresh()?,
                launch_id: launch_id.into(),
                others: Ring::single(),
                _reservation,
            });
        }
        let mut job = cluster.job_of_launchers()?;
        let token = token.map_or_else(|| job.token.resolve(), Ok)?;
        job.token = TokenSource::Given(token.clone());
        let others = Ring::connect_over(Protocol::Tcp, &job)?;
        let told = others
            .host()
            .exchange(format!("{ranks} {} {launch_id}", cluster.max_restarts).as_bytes())?;
        let told: Vec<String> =
            told.iter().map(|own| String::from_utf8_lossy(own).into()).collect();
        let word = |node: usize, index: usize| told[node].split(' ').nth(index).unwrap_or_default();
        if let Some(node) = (0..told.len()).find(|&node| word(node, 1) != word(0, 1)) {
            let problem =
                format!("machines 0 and {node} differ in --max-restarts; give each the same");
            return Err(Error::Config(problem));
        }
        let before = |end: usize| {
            (0..end).map(|node| word(node, 0).parse().unwrap_or(0)).fold(0, usize::saturating_add)
        };
        Ok(Self {
            first_rank: before(cluster.node_rank),
            size: before(cluster.nodes),
            master: (job.master_host, job.master_port),
            token,
            launch_id: word(0, 2).into(),
            others,
            _reservation: None,
        })
    }

    /// Ends the other machines' ranks, which may be waiting for ours to arrive.
    pub fn tell_failure(&self, status: u8, is_final: bool) {
        let (Some(node), rank) = (self.others.node(), self.others.rank()) else { return };
        let reason = format!("its ranks ended with status {status}");
        // Of the two kinds of failure that travel between ranks, this one is no passing mishap.
        let lasting = || Error::Mismatch(format!("machine {rank}: {reason}"));
        node.fail(if is_final { lasting() } else { Error::RankLost { rank, reason } });
    }

    pub fn news(&self) -> Option<News> {
        Some(match self.others.node()?.failure()? {
            Error::RankLost { rank, reason } => {
                News { text: format!("machine {rank}: {reason}"), is_final: false }
            }
            other => News { text: other.to_string(), is_final: true },
        })
    }
}
