//! Ranks as threads, meeting over loopback.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::thread;

use socket2::{Domain, Socket, Type};

use super::*;
use crate::Ring;
use crate::token::TokenSource;

fn job(rank: usize, size: usize, host: &str, master_port: u16) -> Job {
    Job {
        rank,
        size,
        local_rank: rank,
        local_size: size,
        master_host: host.into(),
        master_port,
        agent_store: false,
        join_timeout: Duration::from_secs(15),
        launcher: None,
        launch_id: None,
        is_elastic: false,
        is_restarted: false,
        port: None,
        collective_timeout: Duration::from_secs(600),
        liveness: Duration::from_secs(30),
        token: TokenSource::Waived,
    }
}

/// A port that on Linux no other test is given while the socket lives.
fn reserve(ip: &str) -> io::Result<(Option<Socket>, u16)> {
    let address = SocketAddr::new(ip.parse().unwrap(), 0);
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.bind(&address.into())?;
    socket.set_reuse_address(true)?;
    let port = socket.local_addr()?.as_socket().unwrap().port();
    Ok((cfg!(target_os = "linux").then_some(socket), port))
}

/// Starts the jobs a little apart, in the order given.
fn staggered<T: Send>(jobs: &[Job], body: impl Fn(&Job) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let start = |job| {
            thread::sleep(Duration::from_millis(30));
            let body = &body;
            scope.spawn(move || body(job))
        };
        let threads: Vec<_> = jobs.iter().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn roll_call(job: &Job) {
    let ring = Ring::connect(job).unwrap();
    let name = |rank| format!("{rank} at {}", job.master_port).into_bytes();
    let names = ring.host().exchange(&name(job.rank)).unwrap();
    assert_eq!(names, (0..job.size).map(name).collect::<Vec<_>>());
}

fn assert_all_refused(jobs: &[Job], expected: &str) {
    for outcome in staggered(jobs, Ring::connect) {
        let named = matches!(&outcome, Err(Error::Rendezvous(text) | Error::Config(text)) if text.contains(expected));
        assert!(named, "{outcome:?}");
    }
}

#[test]
fn ranks_meet_in_any_order_and_again() {
    for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2]] {
        let (_held, port) = reserve("127.0.0.1").unwrap();
        let jobs = order.map(|rank| job(rank, 3, "127.0.0.1", port));
        staggered(&jobs, |job| (0..3).for_each(|_| roll_call(job)));
    }
}

#[test]
fn ranks_meet_over_ipv6() {
    let Ok((_held, port)) = reserve("::1") else { return eprintln!("skipped: no IPv6 loopback") };
    staggered(&[job(1, 2, "::1", port), job(0, 2, "::1", port)], roll_call);
}

#[test]
fn two_jobs_share_a_machine() {
    let [(_first, a), (_second, b)] = [(); 2].map(|()| reserve("127.0.0.1").unwrap());
    let jobs = [(0, a), (0, b), (1, b), (1, a)].map(|(rank, port)| job(rank, 2, "localhost", port));
    staggered(&jobs, roll_call);
}

#[test]
fn a_local_job_listens_on_loopback_only_whatever_it_calls_its_machine() {
    for host in ["127.0.0.1", "this-machine.invalid"] {
        let (_held, port) = reserve("127.0.0.1").unwrap();
        staggered(&[0, 1].map(|rank| job(rank, 2, host, port)), |job| {
            let token = job.token.resolve().unwrap();
            let applicant = Applicant { job: job.clone(), token, protocol: Protocol::Quic };
            let (_, sockets) =
                crate::worker::block_on("test", async move || applicant.meet().await).unwrap();
            let addresses = [sockets.tcp.local_addr(), sockets.udp.unwrap().local_addr()];
            assert!(addresses.into_iter().all(|address| address.unwrap().ip().is_loopback()));
        });
    }
}

fn stray(port: u16, bytes: &[u8]) -> std::net::TcpStream {
    loop {
        if let Ok(mut stream) = std::net::TcpStream::connect(("127.0.0.1", port)) {
            stream.set_read_timeout(Some(Duration::from_secs(15))).unwrap();
            stream.write_all(bytes).unwrap();
            return stream;
        }
        thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
fn assert_dropped(mut stream: std::net::TcpStream) {
    let outcome = stream.read_to_end(&mut Vec::new());
    assert!(outcome.as_ref().map_or_else(tcp::is_departure, |&count| count < 32), "{outcome:?}");
}

/// Gives the silent ones, which are still connected.
fn pester(port: u16, pass: Pass) -> Vec<std::net::TcpStream> {
    let huge = (1u64 << 60).to_le_bytes();
    for junk in
        [&b"GET / HTTP/1.1\r\n\r\n"[..], &huge, &[&crate::gate::MAGIC[..], &[0xff; 99]].concat()]
    {
        assert_dropped(stray(port, junk));
    }
    let misbehave = async move || {
        let address = ([127, 0, 0, 1], port).into();
        let stranger = Pass { token: Token::fresh()?, ticket: pass.ticket };
        let lie = Message::RankLost { rank: 0, reason: "it never was".into() };
        assert!(is_wrong_token(&stranger.greet(address, &lie).await.unwrap_err()));
        // Even a holder of the token cannot claim such a frame.
        let mut stream = tcp::dial(address).await.unwrap();
        pass.present(&mut stream, false).await.unwrap();
        let stream = stream.into_std().unwrap();
        stream.set_nonblocking(false).unwrap();
        (&stream).write_all(&huge).unwrap();
        assert_dropped(stream);
        Ok(())
    };
    crate::worker::block_on("test", misbehave).unwrap();
    let mut silent: Vec<_> = (0..150).map(|_| stray(port, b"")).collect();
    assert_dropped(silent.remove(0));
    silent
}

#[test]
fn strays_and_wrong_tokens_are_dropped_and_the_ranks_still_meet() {
    let (_held, port) = reserve("127.0.0.1").unwrap();
    let (token, second) = (TokenSource::Waived.resolve().unwrap(), job(1, 2, "127.0.0.1", port));
    let first = thread::spawn(move || roll_call(&job(0, 2, "127.0.0.1", port)));
    let _silent = pester(port, Pass { token, ticket: 0 });
    let stranger = Job { token: TokenSource::Given(Token::fresh().unwrap()), ..second.clone() };
    assert!(Ring::connect(&stranger).unwrap_err().to_string().contains("has another token"));
    roll_call(&second);
    first.join().unwrap();
}

#[test]
fn strays_do_a_running_job_no_harm() {
    use crate::node::{Membership, Node};
    for protocol in [Protocol::Tcp, Protocol::Quic]
        .into_iter()
        .filter(|protocol| protocol.check_is_built().is_ok())
    {
        let sockets =
            [(); 2].map(|()| Sockets::open(([127, 0, 0, 1], 0).into(), protocol).unwrap());
        let roster =
            Roster::new(sockets.iter().map(|bound| bound.tcp.local_addr().unwrap()).collect());
        let token = Token::fresh().unwrap();
        let start = |(rank, sockets)| {
            let (roster, token, liveness) =
                (roster.clone(), token.clone(), Duration::from_secs(30));
            let (node, mailbox) = Node::start(
                Membership {
                    rank,
                    roster,
                    token,
                    liveness,
                    launcher: None,
                    protocol: Protocol::Tcp,
                },
                sockets,
            )
            .unwrap();
            Ring::world(node, mailbox, 2).unwrap()
        };
        let rings: Vec<_> = sockets.into_iter().enumerate().map(start).collect();
        let _silent = pester(roster.addresses[0].port(), Pass { token, ticket: roster.job });
        let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        (0..=255).for_each(|byte| _ = socket.send_to(&[byte; 1300], roster.addresses[0]).unwrap());
        thread::scope(|scope| {
            rings.iter().for_each(|ring| drop(scope.spawn(|| ring.host().barrier().unwrap())))
        });
    }
}

#[test]
#[cfg(feature = "quic")]
fn a_different_protocol_is_named() {
    let (_held, port) = reserve("127.0.0.1").unwrap();
    let connect = |job: &Job| Ring::connect_over([Protocol::Tcp, Protocol::Quic][job.rank], job);
    for outcome in staggered(&[0, 1].map(|rank| job(rank, 2, "127.0.0.1", port)), connect) {
        assert!(outcome.unwrap_err().to_string().contains("rank 1 has --comms quic, but"));
    }
}

#[test]
fn absent_ranks_are_named() {
    let (_held, port) = reserve("127.0.0.1").unwrap();
    let hasty =
        |rank| Job { join_timeout: Duration::from_secs(1), ..job(rank, 4, "127.0.0.1", port) };
    assert_all_refused(&[hasty(2), job(0, 4, "127.0.0.1", port)], "ranks 1, 3 of 4 did not arrive");
    assert_all_refused(&[hasty(1)], "did not reach rank 0");
}

#[test]
fn a_duplicate_rank_is_named() {
    let (_held, port) = reserve("127.0.0.1").unwrap();
    let jobs = [0, 1, 1].map(|rank| job(rank, 3, "127.0.0.1", port));
    assert_all_refused(&jobs, "two processes claim to be rank 1");
}

#[test]
fn a_different_world_size_is_named() {
    let (_held, port) = reserve("127.0.0.1").unwrap();
    let jobs = [job(0, 2, "127.0.0.1", port), job(1, 3, "127.0.0.1", port)];
    assert_all_refused(&jobs, "rank 1 has WORLD_SIZE=3, but rank 0 has WORLD_SIZE=2");
}

#[test]
fn a_port_in_use_is_named() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = holder.local_addr().unwrap().port();
    assert_all_refused(&[job(0, 2, "127.0.0.1", port)], &format!("cannot listen on port {port}"));
}

/// Answers one client as torchrun's store does.
fn serve_store(
    mut client: std::net::TcpStream,
    entries: &Mutex<HashMap<Vec<u8>, Vec<u8>>>,
) -> io::Result<()> {
    fn take<const N: usize>(client: &mut impl Read) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        client.read_exact(&mut bytes).map(|()| bytes)
    }
    fn blob(client: &mut impl Read) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; u64::from_le_bytes(take(client)?) as usize];
        client.read_exact(&mut bytes).map(|()| bytes)
    }
    assert_eq!(take(&mut client)?, [0, 0xCE, 0xF7, 0x85, 0x3C]);
    loop {
        match take(&mut client)? {
            [1] => {
                let (key, value) = (blob(&mut client)?, blob(&mut client)?);
                entries.lock().unwrap().insert(key, value);
            }
            [3] => {
                let key = blob(&mut client)?;
                let value = entries.lock().unwrap()[&key].clone();
                client.write_all(&[&(value.len() as u64).to_le_bytes(), &value[..]].concat())?;
            }
            [5] => {
                assert_eq!(u64::from_le_bytes(take(&mut client)?), 1);
                let key = blob(&mut client)?;
                client.write_all(&[u8::from(!entries.lock().unwrap().contains_key(&key))])?;
            }
            [other] => panic!("unexpected opcode {other}"),
        }
    }
}

#[test]
fn ranks_meet_through_a_store_that_keeps_old_keys() {
    let store = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = store.local_addr().unwrap().port();
    thread::spawn(move || {
        let entries = Arc::new(Mutex::default());
        for client in store.incoming().flatten() {
            let entries = entries.clone();
            thread::spawn(move || serve_store(client, &entries));
        }
    });
    let jobs = [2, 1, 0].map(|rank| Job { agent_store: true, ..job(rank, 3, "127.0.0.1", port) });
    staggered(&jobs, roll_call);
    staggered(&jobs, roll_call);
}

/// A first port whose next `ranks` are free, below those that the system hands out by itself.
fn free_ports(ranks: u16) -> u16 {
    let is_free = |port| Sockets::open(([127, 0, 0, 1], port).into(), Protocol::Quic).is_ok();
    let candidates = (0..100).map(|_| 10_000 + (fresh_id() % 10_000) as u16);
    candidates.into_iter().find(|&first| (first..=first + ranks).all(is_free)).unwrap()
}

#[test]
fn fixed_ports_serve_one_ring_after_another_and_name_a_second_at_once() {
    let protocol = if cfg!(feature = "quic") { Protocol::Quic } else { Protocol::Tcp };
    let first = free_ports(2);
    // The rendezvous has a port of its own, and then shares rank 0's.
    let other = if cfg!(target_os = "linux") { "127.0.0.2" } else { "127.0.0.1" };
    for (host, master_port) in [("127.0.0.1", first), ("127.0.0.1", first + 1), (other, first + 1)]
    {
        let jobs = [1, 0].map(|rank| Job { port: Some(first), ..job(rank, 2, host, master_port) });
        staggered(&jobs, |job| {
            for _ in 0..2 {
                let ring = Ring::connect_over(protocol, job).unwrap();
                let own =
                    (if job.rank == 0 { host } else { "127.0.0.1" }, first + 1 + job.rank as u16);
                assert!(TcpListener::bind(own).is_err());
                assert_eq!(std::net::UdpSocket::bind(own).is_err(), protocol == Protocol::Quic);
                ring.host().barrier().unwrap();
            }
        });
    }
    let jobs = [1, 0].map(|rank| Job { port: Some(first), ..job(rank, 2, "127.0.0.1", first + 1) });
    let rings = staggered(&jobs, |job| Ring::connect(job).unwrap());
    assert_all_refused(&jobs, "or a Ring that the rank still holds");
    drop(rings);
}

#[test]
fn a_fixed_port_that_is_taken_or_too_high_is_named_to_all() {
    let first = free_ports(2);
    let jobs =
        |port| [1, 0].map(|rank| Job { port: Some(port), ..job(rank, 2, "127.0.0.1", first) });
    let _holder = TcpListener::bind(("127.0.0.1", first + 2)).unwrap();
    assert_all_refused(&jobs(first), &format!("rank 1 cannot listen on port {}", first + 2));
    assert_all_refused(&jobs(65_534), "last rank on port 65536, past 65535");
}
