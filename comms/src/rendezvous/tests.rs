//! Ranks as threads, meeting over loopback.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::sync::{Arc, Mutex};
use std::thread;

use socket2::{Domain, Socket, Type};

use super::*;
use crate::{Access, Collective, HostBuffer, Ring, Staged};

struct NoBuffer;

impl HostBuffer for NoBuffer {
    fn stage(&self, _: std::ops::Range<usize>, _: Access) -> Result<Box<dyn Staged>> {
        unreachable!("these tests move no buffers")
    }
}

pub(super) fn job(rank: usize, size: usize, host: &str, master_port: u16) -> Job {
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
    let names = Collective::<NoBuffer>::exchange(&ring, &name(job.rank)).unwrap();
    assert_eq!(names, (0..job.size).map(name).collect::<Vec<_>>());
}

fn assert_all_refused(jobs: &[Job], expected: &str) {
    for outcome in staggered(jobs, Ring::connect) {
        let named = matches!(&outcome, Err(Error::Rendezvous(text)) if text.contains(expected));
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
fn a_loopback_job_listens_on_loopback_only() {
    let (_held, port) = reserve("127.0.0.1").unwrap();
    staggered(&[0, 1].map(|rank| job(rank, 2, "127.0.0.1", port)), |job| {
        let job = job.clone();
        let (_, listener) =
            crate::worker::block_on("test", async move || meet(&job).await).unwrap();
        assert!(listener.local_addr().unwrap().ip().is_loopback());
    });
}

#[test]
fn strays_are_ignored() {
    let (_held, port) = reserve("127.0.0.1").unwrap();
    let first = thread::spawn(move || roll_call(&job(0, 2, "127.0.0.1", port)));
    let stray = |bytes: &[u8]| loop {
        if let Ok(mut stream) = std::net::TcpStream::connect(("127.0.0.1", port)) {
            stream.write_all(bytes).unwrap();
            return stream;
        }
        thread::sleep(Duration::from_millis(5));
    };
    let nonsense = [
        &b""[..],
        b"GET / HTTP/1.1\r\n\r\n",
        b"gradmsh1\xff\xff\xff\xff",
        b"gradmsh1\x04\0\0\0join",
    ];
    let _strays = nonsense.map(stray);
    roll_call(&job(1, 2, "127.0.0.1", port));
    first.join().unwrap();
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
