//! One connection's heartbeats, between two ranks.
//!
//! Each side sends beats, and echoes the other's. A beat tells how much its sender has put on its
//! links to the other. The connection also passes on a failure, which so reaches a rank that cannot
//! be dialled.

use std::collections::HashMap;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::io::ReadHalf;
use tokio::time::sleep;

use super::State;
use super::failure::announced;
use super::ledger::End;
use super::watch::Contact;
use crate::beats::{SILENT_SHARE, ticks};
use crate::control::Control;
use crate::message::{Message, nonsense};

/// How long a rank that leaves waits for its goodbye to be heard.
const PARTING: Duration = Duration::from_millis(500);
const BEAT_LIMIT: usize = 1 << 20;

/// It owns `reader`, so that it can outlive a turn of the loop that waits for it.
async fn read(mut reader: ReadHalf<Control>) -> io::Result<(Message, ReadHalf<Control>)> {
    Ok((Message::read(&mut reader, BEAT_LIMIT).await?, reader))
}

impl State {
    /// Takes a connection on which one of the two has just answered the other.
    pub(super) fn keep_heartbeats(self: &Arc<Self>, peer: usize, stream: Control) {
        let (state, contact) = (self.clone(), self.watch(peer));
        contact.send_modify(|signs| {
            (signs.connections, signs.missed, signs.is_absent) = (signs.connections + 1, 0, false);
        });
        self.spawn_duty(async move {
            tokio::select! {
                // What its end means is for the watch to find out.
                _ = state.converse(peer, &contact, stream) => {}
                () = async { state.leaving.wait().await; sleep(PARTING).await } => {}
            }
            contact.send_modify(|signs| signs.connections -= 1);
        });
    }

    async fn converse(&self, peer: usize, contact: &Contact, stream: Control) -> io::Result<()> {
        let (reader, mut writer) = tokio::io::split(stream);
        let (mut next, mut beats) = (pin!(read(reader)), ticks(self.beat()));
        let (mut told, mut unanswered) = (HashMap::new(), 0);
        let (mut has_passed_failure, mut has_said_goodbye) = (false, false);
        // By then it has been replaced, or the job has failed.
        while unanswered < self.beats_in(2.0 * SILENT_SHARE) {
            let message = tokio::select! {
                biased;
                failure = self.failure.wait(), if !has_passed_failure => {
                    has_passed_failure = true;
                    self.notice_of(failure)
                }
                // It reads on, as closing with beats unread would reset the connection.
                _ = self.leaving.wait(), if !has_said_goodbye => {
                    has_said_goodbye = true;
                    Message::Goodbye
                }
                heard = &mut next => {
                    let (message, reader) = heard?;
                    next.set(read(reader));
                    match message {
                        Message::Goodbye => {
                            contact.send_modify(|signs| signs.has_left = true);
                            return Ok(());
                        }
                        Message::Report(beat) => take_beat(contact, &beat)?,
                        Message::Accepted => {
                            unanswered = 0;
                            contact.send_modify(|signs| {
                                (signs.echoes, signs.missed) = (signs.echoes + 1, 0);
                            });
                            continue;
                        }
                        notice => {
                            self.overhear(announced(notice).ok_or_else(nonsense)?);
                            continue;
                        }
                    }
                    Message::Accepted
                }
                _ = beats.tick() => {
                    unanswered += 1;
                    self.next_beat(peer, &mut told)
                }
            };
            if !has_said_goodbye || message == Message::Goodbye {
                // A broken connection shows itself to the reader, after whatever came before.
                let _ = message.write(&mut writer).await;
            }
        }
        Ok(())
    }

    /// It has only the counts that differ from those `told`, and so stays one small packet.
    fn next_beat(&self, peer: usize, told: &mut HashMap<u64, u64>) -> Message {
        let sent = self.gauges(End::Outlet, peer).into_iter();
        let sent = sent.map(|(group, gauge)| (group, gauge.bytes()));
        let news = sent.filter(|&(group, bytes)| told.insert(group, bytes) != Some(bytes));
        Message::Report(json!(Vec::from_iter(news)).to_string())
    }
}

fn take_beat(contact: &Contact, beat: &str) -> io::Result<()> {
    let news: Vec<(u64, u64)> = serde_json::from_str(beat).map_err(|_| nonsense())?;
    contact.send_modify(|signs| {
        signs.owes_a_goodbye = true;
        for (group, bytes) in news {
            // Another connection may have brought a later count.
            let known = signs.sent.entry(group).or_default();
            *known = bytes.max(*known);
        }
    });
    Ok(())
}
