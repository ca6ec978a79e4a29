//! Heartbeats between two ranks, on a connection and a thread that no computation holds up.
//!
//! A rank watches the next one and each that it has a link to, and they watch it. One that leaves
//! says goodbye, so a connection that ends without that tells of a death at once.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Interval, MissedTickBehavior, interval, timeout};

use super::{State, lock};
use crate::Error;
use crate::control::Control;
use crate::link::tcp;
use crate::message::Message;

const BEAT: u8 = 0;
const GOODBYE: u8 = 1;
const LONGEST_BEAT: Duration = Duration::from_secs(1);
/// The share of the liveness limit after which a silent rank is lost. The rest is for telling all.
const SILENT_SHARE: f64 = 0.7;
/// How long a rank that leaves waits for its goodbye to be heard.
const PARTING: Duration = Duration::from_millis(500);

/// Counts beats and not time, so a job that is suspended as a whole wakes up unharmed.
struct Silence {
    beats: Interval,
    missed: u64,
    limit: u64,
}

impl Silence {
    fn new(liveness: Duration) -> Self {
        let period = (liveness / 20).min(LONGEST_BEAT);
        let mut beats = interval(period);
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let limit = (SILENT_SHARE * liveness.div_duration_f64(period)) as u64;
        Self { beats, missed: 0, limit }
    }

    /// Waits for the next beat, and tells whether the silence is still short.
    async fn is_bearable(&mut self) -> bool {
        self.beats.tick().await;
        self.missed += 1;
        self.missed <= self.limit
    }
}

/// When this process was last seen to run, and when it last came back from a long stop.
pub(super) struct Pulse {
    last: Instant,
    woke: Option<Instant>,
}

impl Pulse {
    pub fn new() -> Self {
        Self { last: Instant::now(), woke: None }
    }
}

impl State {
    /// Whether this process has just been stopped for so long that its peers will have given it up.
    pub(super) fn has_just_woken(&self) -> bool {
        let (mut pulse, now) = (lock(&self.pulse), Instant::now());
        if now - std::mem::replace(&mut pulse.last, now) > self.liveness.mul_f64(SILENT_SHARE) {
            pulse.woke = Some(now);
        }
        pulse.woke.is_some_and(|woke| now - woke < LONGEST_BEAT)
    }

    /// Starts watching `peer`, unless it is watched already.
    pub(super) fn watch(self: &Arc<Self>, peer: usize) {
        if lock(&self.watched).insert(peer) {
            let state = self.clone();
            self.spawn_duty(async move { state.open_watch(peer).await });
        }
    }

    async fn open_watch(&self, peer: usize) {
        let mut silence = Silence::new(self.liveness);
        let connecting = async {
            loop {
                match self.greet(peer, Message::Watch { from: self.rank }).await {
                    // A route that is gone may come back within the limit.
                    Err(error) if tcp::is_remote(&error) && !tcp::is_departure(&error) => {
                        tokio::time::sleep(LONGEST_BEAT / 10).await;
                    }
                    outcome => return outcome,
                }
            }
        };
        let outcome: io::Result<Control> = tokio::select! {
            outcome = connecting => outcome,
            () = async { while silence.is_bearable().await {} } => return self.fail_by_silence(peer),
            _ = self.leaving.wait() => return,
        };
        match outcome {
            Ok(stream) => self.keep_watch(peer, stream).await,
            // It has left, and is missed if a call needs it.
            Err(error) if tcp::is_departure(&error) => {}
            Err(error) => self.fail(Error::system(&format!("watch rank {peer}"), error)),
        }
    }

    pub(super) async fn keep_pulse(self: Arc<Self>) {
        let mut beats = Silence::new(self.liveness).beats;
        loop {
            beats.tick().await;
            self.has_just_woken();
        }
    }

    pub(super) async fn keep_watch(&self, peer: usize, mut stream: Control) {
        lock(&self.watched).insert(peer);
        let (mut silence, mut heard) = (Silence::new(self.liveness), [0; 256]);
        // Until its first beat, the peer may have left before it knew of this connection.
        let mut owes_a_goodbye = false;
        loop {
            tokio::select! {
                biased;
                _ = self.leaving.wait() => break,
                read = stream.read(&mut heard) => match read {
                    Ok(count) if heard[..count].contains(&GOODBYE) => return,
                    Ok(1..) => (silence.missed, owes_a_goodbye) = (0, true),
                    Err(error) if !tcp::is_departure(&error) => return self.fail_by_silence(peer),
                    // Where a process cannot act as it exits, an exit looks like a death.
                    _ if !owes_a_goodbye || cfg!(not(unix)) => return,
                    _ => return self.fail(Error::RankLost { rank: peer, reason: "it died".into() }),
                },
                is_bearable = silence.is_bearable() => {
                    if !is_bearable {
                        return self.fail_by_silence(peer);
                    }
                    // A connection that is full or broken shows itself to the reader.
                    let _ = stream.try_write(&[BEAT]);
                }
            }
        }
        let parting = async {
            stream.write_u8(GOODBYE).await?;
            stream.flush().await?;
            // Closing with beats unread would reset the connection, goodbye and all.
            while stream
                .read(&mut heard)
                .await
                .map(|count| count > 0 && !heard[..count].contains(&GOODBYE))?
            {}
            io::Result::Ok(())
        };
        let _ = timeout(PARTING, parting).await;
    }

    fn fail_by_silence(&self, peer: usize) {
        let (rank, address) = (self.rank, self.roster.addresses[peer].ip());
        let reason = format!(
            "it is frozen or cut off: rank {rank} heard nothing from it, at {address}, within the \
             liveness limit of {:?}",
            self.liveness
        );
        self.fail_for(Error::RankLost { rank: peer, reason }, true);
    }
}
