//! Transports, shares and several launchers, on loopback. tests/cluster has real hosts.

use std::net::TcpListener;
use std::process::Output;

use serde_json::Value;

use crate::child::{Running, Watched};
use crate::parity::assert_trains_as_pytorch;
use crate::support::{Desk, Outcome, assert_relatively_close};

/// Runs the same flags as each of several machines, each with its own further flags.
pub fn on_machines(desk: &Desk, host: &str, each: &[&str]) -> Option<Vec<Output>> {
    let port = TcpListener::bind(format!("{host}:0")).ok()?.local_addr().unwrap().port();
    let start = |(rank, flags)| {
        let mut command = desk.train(&format!(
            "--nnodes {} --node-rank {rank} --master-addr {host}:{port} {flags}",
            each.len()
        ));
        command.start()
    };
    let machines: Vec<_> = each.iter().enumerate().map(start).collect();
    Some(machines.into_iter().map(Running::finish).collect())
}

#[test]
fn unequal_shares_and_quic_train_as_pytorch_does() {
    let quic = cfg!(feature = "quic").then_some("--comms quic --tp 2 --fsdp 2");
    for flags in
        ["--dp 2 --shares 2,1", "--shares 0,1,3 --micro-batch-size 2"].into_iter().chain(quic)
    {
        assert_trains_as_pytorch(&format!("--device cpu {flags}"));
    }
}

#[test]
fn lists_of_the_wrong_length_are_refused() {
    let desk = Desk::new();
    desk.train("--tp 2 --fsdp 2 --shares 1,1,1,1").fails(2, &["4 shares", "2 data-parallel ranks"]);
    desk.train("--shares 0,0").fails(2, &["not all 0"]);
    desk.train("--shares 1,x").fails(2, &["such as 3,1"]);
    desk.train("--nproc 3 --device cpu,cpu").fails(2, &["lists 2 devices"]);
    desk.train("--nnodes 2").fails(2, &["--master-addr"]);
    desk.train("--node-rank 1").fails(2, &["less than --nnodes"]);
    std::fs::write(desk.path("run.toml"), "shares = [3, 1]\ndevice = ['cpu', 'cpu']").unwrap();
    assert!(desk.train("--config run.toml").succeeds().contains("2 ranks"));
}

#[test]
fn machines_with_unequal_counts_of_ranks_meet_at_an_address_with_a_port() {
    let desk = Desk::new();
    desk.train("--out alone").succeeds();
    for host in ["127.0.0.1", "[::1]"] {
        let Some(outputs) =
            on_machines(&desk, host, &["--nproc 1 --overwrite", "--nproc 2 --overwrite"])
        else {
            return eprintln!("SKIPPED {host}: this machine has no such address");
        };
        assert!(outputs.iter().all(|output| output.status.success()), "{outputs:?}");
        assert!(String::from_utf8_lossy(&outputs[0].stdout).contains("3 ranks"));
        assert_relatively_close(
            "loss",
            &desk.column("out", "loss"),
            &desk.column("alone", "loss"),
            1e-6,
        );
    }
}

#[test]
fn a_difference_between_machines_is_named_on_each_before_step_1() {
    let desk = Desk::new();
    std::fs::write(desk.path("other.txt"), "another text, of more than eight letters").unwrap();
    std::fs::create_dir(desk.path("random")).unwrap();
    std::fs::copy(desk.path("start/config.json"), desk.path("random/config.json")).unwrap();
    for (flags, words) in [
        ("--lr 0.5", "rank 1 has --lr 0.5"),
        ("--data other.txt", "differ in their data"),
        ("--model random --lr 5e-5", "differ in their model"),
        ("--liveness-seconds 9", "machine 1 has --liveness-seconds 9"),
        ("--max-restarts 1", "machine 1 has --max-restarts 1"),
    ] {
        for output in on_machines(&desk, "127.0.0.1", &["", flags]).unwrap() {
            let errors = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.code() == Some(2) && errors.contains(words), "{errors}");
        }
    }
    assert!(!desk.path("out").exists());
}

#[test]
fn bad_input_on_one_machine_restarts_none() {
    let outputs =
        on_machines(&Desk::new(), "127.0.0.1", &["--max-restarts 1 --tp 3", "--max-restarts 1"])
            .unwrap();
    let errors = String::from_utf8_lossy(&outputs[1].stderr);
    assert!(
        errors.contains("machine 0 ended with status 2") && !errors.contains("again"),
        "{errors}"
    );
}

#[test]
fn a_machine_that_never_arrives_is_named() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let flags = format!("--nnodes 3 --master-addr localhost --master-port {port}");
    let words = ["machines 1, 2 of 3 did not arrive"];
    Desk::new().train(&flags).env("GRADMESH_JOIN_TIMEOUT", "0.5").fails(1, &words);
}

#[test]
fn bench_comms_times_and_checks_each_collective() {
    let desk = Desk::new();
    for op in ["all-reduce", "all-gather", "reduce-scatter", "broadcast"] {
        let printed =
            desk.command(&format!("bench comms --nproc 3 --op {op} --bytes 20 --json")).succeeds();
        let row: Value = serde_json::from_str(&printed).unwrap();
        let keys = ["seconds", "bus_bytes_per_second", "raw_socket_bytes_per_second"];
        assert!(row["op"] == op && keys.iter().all(|key| row[key].as_f64() > Some(0.0)), "{row}");
    }
    desk.command("bench comms --bytes 6").fails(2, &["multiple of 4"]);
    desk.command("bench comms --nproc 1").fails(2, &["2 ranks or more"]);
}
