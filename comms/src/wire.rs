//! Feeds any bytes to every parser of what comes from outside, for tests and for the fuzzer.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use crate::gate::Pass;
use crate::job::launchers::{first_host, tasks_on};
use crate::job::split_address;
use crate::message::{GREETING_LIMIT, Message};
use crate::rendezvous::probe;
use crate::rendezvous::store::{Store, parse_entry};
use crate::ring::header::Header;
use crate::token::TokenSource;

/// The outcome of work on bytes that are all there.
fn at_once<T>(work: impl Future<Output = T>) -> T {
    match pin!(work).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => panic!("a parser waits past the end of its input"),
    }
}

/// What the rendezvous computes from a message, whose numbers it uses as indices.
fn act_on(message: &Message) {
    let three_machines = [1, 2, 2, 3].map(|machine| ([192, 0, 2, machine], 7).into());
    let _ = match message {
        Message::Misses(misses) => probe::explain(&three_machines, misses, "first", true),
        Message::Roster { addresses, .. } => probe::explain(addresses, &[], "first", true),
        _ => None,
    };
}

/// # Panics
///
/// If a parser does, admits a stranger, or gives what does not survive being written again.
pub fn parse_everything(bytes: &[u8]) {
    let peer = || tokio::io::join(bytes, tokio::io::sink());
    let pass = Pass { token: TokenSource::Waived.resolve().expect("it needs no file"), ticket: 0 };
    assert!(at_once(pass.check(&mut peer())).is_err());
    assert!(at_once(pass.present(&mut peer(), true)).is_err());
    let _ = at_once(async { Store::open(peer()).await?.get("key").await });

    let framed = [&(bytes.len() as u64).to_le_bytes(), bytes].concat();
    for mut frame in [bytes, &framed] {
        if let Ok(message) = at_once(Message::read(&mut frame, GREETING_LIMIT)) {
            act_on(&message);
            let mut again = Vec::new();
            at_once(message.write(&mut again)).expect("a vector takes any bytes");
            assert_eq!(at_once(Message::read(&mut &again[..], usize::MAX)).ok(), Some(message));
        }
    }
    if let Some(header) = bytes.first_chunk().and_then(|&chunk| Header::decode(chunk)) {
        assert_eq!(Header::decode(header.encode()), Some(header));
        assert!(!header.to_string().is_empty());
    }
    let text = String::from_utf8_lossy(bytes);
    let _ = (parse_entry(&text), split_address(&text), first_host(&text), tasks_on(&text, 3));
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::gate::MAGIC;
    use crate::message::{Miss, Obstacle};

    /// Pieces of which the wire's real contents are made, among any others.
    fn pieces() -> impl Strategy<Value = Vec<u8>> {
        let words = "join roster refusal accepted link note watch lost mismatch tcp quic 0 7 -1 \
                     waiting misses shared conflict launcher report 3 \
                     18446744073709551616 [::1]:7 127.0.0.1:80 a[1-2 ] 2(x3), é";
        let word =
            select(Vec::from_iter(words.split(' '))).prop_map(|word| format!("{word} ").into());
        let number = select(vec![0, 1, 2, 8, 1 << 60, u64::MAX])
            .prop_map(|number| number.to_le_bytes().into());
        prop_oneof![6 => word, 3 => number, 1 => Just(MAGIC.into()), 2 => vec(any::<u8>(), 0..40)]
    }

    fn messages() -> impl Strategy<Value = Message> {
        let (protocol, numbers) = (crate::Protocol::Tcp, any::<(u64, usize)>());
        // The text of an address leaves out IPv6's flow label.
        let address = || any::<(std::net::IpAddr, u16)>().prop_map(std::net::SocketAddr::from);
        (numbers, ".*", address(), vec(address(), 1..4), vec(any::<u64>(), 1..9)).prop_flat_map(
            move |((group, from), text, address, addresses, words)| {
                select(vec![
                    Message::Join {
                        rank: from,
                        size: 3,
                        address,
                        patience_ms: group,
                        terms: text.clone(),
                    },
                    Message::Accepted,
                    Message::Waiting(text.clone()),
                    Message::Misses(Vec::new()),
                    Message::Misses(
                        Obstacle::ALL.map(|obstacle| Miss { from, to: 1, obstacle }).into(),
                    ),
                    Message::Launcher { port: group as u16 },
                    Message::Report(text.clone()),
                    Message::Roster { job: group, addresses },
                    Message::Refusal(text.clone()),
                    Message::Link { group, from, protocol },
                    Message::SharedLink { group, from, name: group },
                    Message::Note { group, from, words },
                    Message::Conflict(text.clone()),
                    Message::Watch { from },
                    Message::RankLost { rank: from, reason: text.clone() },
                    Message::Mismatch(text),
                ])
            },
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 4000, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn no_bytes_upset_a_parser(pieces in vec(pieces(), 0..12)) {
            parse_everything(&pieces.concat());
        }

        #[test]
        fn a_message_survives_the_wire_and_no_part_of_it_is_one(message in messages(), cut in any::<usize>()) {
            let mut wire = Vec::new();
            at_once(message.write(&mut wire)).unwrap();
            let read = |mut bytes: &[u8]| at_once(Message::read(&mut bytes, GREETING_LIMIT)).ok();
            prop_assert_eq!(read(&wire), Some(message));
            prop_assert_eq!(read(&wire[..cut % wire.len()]), None);
        }
    }

    #[test]
    fn a_frame_that_claims_2_to_the_60_bytes_is_refused_unread() {
        let error = at_once(Message::read(&mut &(1u64 << 60).to_le_bytes()[..], GREETING_LIMIT));
        assert_eq!(error.unwrap_err().kind(), std::io::ErrorKind::InvalidData);
    }
}
