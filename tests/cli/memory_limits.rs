//! Runs under `ulimit -v` and `ulimit -d`.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::child::Watched;
use crate::support::{Desk, Outcome};

const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, Debug)]
enum Limit {
    AddressSpace,
    Data,
}

fn limited(mut command: Command, kind: Limit, bytes: u64) -> Command {
    let resource = match kind {
        Limit::AddressSpace => libc::RLIMIT_AS,
        Limit::Data => libc::RLIMIT_DATA,
    };
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
    // SAFETY: `setrlimit` is one system call, whose pointer is to a live `rlimit`.
    unsafe {
        command.pre_exec(move || match libc::setrlimit(resource, &limit) {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        });
    }
    command
}

/// Which limit a large reservation just fits under differs by machine, so this looks at what is
/// reserved.
#[test]
fn a_higher_limit_is_not_taken_up_by_reservations() {
    let reserved_under = |kind, bytes| {
        let desk = Desk::new();
        let mut run = limited(desk.train("--threads 8 --steps 1000000000"), kind, bytes).start();
        run.wait_for_text("step 1/");
        let status = fs::read_to_string(format!("/proc/{}/status", run.id())).unwrap();
        let size = status.lines().find_map(|line| line.strip_prefix("VmSize:")).unwrap();
        size.trim().trim_end_matches(" kB").parse::<u64>().unwrap() << 10
    };
    let needed = reserved_under(Limit::AddressSpace, 400 * MIB);
    for kind in [Limit::AddressSpace, Limit::Data] {
        let reserved = reserved_under(kind, 1_300_000 << 10);
        assert!(reserved < needed + 64 * MIB, "{kind:?}: {reserved} bytes, where {needed} do");
    }
}

#[test]
fn a_template_that_keeps_growing_is_refused_before_it_takes_256_mib() {
    let grown = |start: &str, step: &str, end: &str| {
        let turn = format!("{{% set ns.v = {step} %}}");
        format!(
            "{{% set ns = namespace(v={start}) %}}{{% for _ in range(999) %}}{turn}{{% endfor %}}{end}"
        )
    };
    let templates = [
        grown("'a'", "ns.v ~ ns.v", ""),
        grown("'a'", "ns.v * 30", ""),
        grown("'a'", "ns.v | replace('a', 'aaaaaaaa')", ""),
        grown("'a'", "''.join([ns.v] * 1000)", ""),
        grown("[1]", "ns.v + ns.v", ""),
        grown("[1]", "ns.v | chain(ns.v)", ""),
        grown("[1]", "[ns.v]", ""),
        "{% macro twice(v) %}{{ twice(v + v) }}{% endmacro %}{{ twice('a') }}".into(),
        "{% macro twice(v) %}{{ twice(v + v) }}{% endmacro %}{{ twice([1]) }}".into(),
        "{{ ['a' * 9999] * 999999 }}".into(),
        "{{ ['a' * 9999] * 999999 ~ '' }}".into(),
        "{{ (['a' * 9999] * 999999) | tojson }}".into(),
        "{{ (['a' * 9999] * 999999) | trim }}".into(),
        "{{ raise_exception(['a' * 9999] * 999999) }}".into(),
        "{{ (',' * 12000000).split(',') | length }}".into(),
        "{{ '{:999999999}'.format(1) }}".into(),
        "{{ 'a' * 9999999 }}".into(),
    ];
    let desk = Desk::new();
    fs::write(desk.path("chats.jsonl"), r#"{"instruction": "Tide?", "output": "Six."}"#).unwrap();
    for (index, template) in templates.iter().enumerate() {
        fs::write(desk.path(&format!("{index}.jinja")), template).unwrap();
        let words = "data preview --model start --data chats.jsonl --chat-template";
        limited(desk.command(&format!("{words} {index}.jinja")), Limit::Data, 256 * MIB)
            .fails(2, &["chat template", "too much memory"]);
    }
}
