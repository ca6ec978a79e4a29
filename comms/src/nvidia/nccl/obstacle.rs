//! Whether a group's ranks can use NCCL.

use std::collections::HashMap;
use std::env;

use super::api::Api;
use crate::nvidia::ComputeStream;
use crate::{Error, Result, Ring};

/// The first byte of a rank's report. Its GPU's UUID, NCCL's version and any host id follow, or
/// else its problem.
const READY: u8 = 0;
const UNFIT: u8 = 1;

/// NCCL takes processes that differ in this for different machines, even if they share a GPU.
const HOST_ID: &str = "NCCL_HOSTID";
/// It overrides what a communicator asks for.
const BLOCKING: &str = "NCCL_COMM_BLOCKING";

/// To be called once NCCL has started, as only then are its files' settings in the environment.
pub(super) fn check_files(rank: usize) -> Result<()> {
    if !is_blocking() {
        return Ok(());
    }
    Err(Error::Config(format!(
        "cannot use NCCL: rank {rank} has {BLOCKING}=1, under which a lost rank hangs the rest: \
         remove it from NCCL_CONF_FILE, ~/.nccl.conf or /etc/nccl.conf"
    )))
}

fn is_blocking() -> bool {
    env::var_os(BLOCKING).is_some_and(|value| value == "1")
}

pub(super) fn find(world: &Ring, stream: Option<&ComputeStream>) -> Result<Option<String>> {
    let report = match stream.map(|stream| (stream, Api::get())) {
        Some(_) if is_blocking() => {
            let problem =
                format!("has {BLOCKING}=1, under which a lost rank hangs the rest: unset it");
            [&[UNFIT], problem.as_bytes()].concat()
        }
        Some((stream, Ok(api))) => {
            let host = env::var_os(HOST_ID).map(|id| format!(" {}", id.display()));
            let text = format!("{}{}", api.version, host.unwrap_or_default());
            [&[READY], &stream.uuid[..], text.as_bytes()].concat()
        }
        Some((_, Err(problem))) => [&[UNFIT], &b"has no NCCL: "[..], problem.as_bytes()].concat(),
        None => [&[UNFIT], &b"is not on a CUDA device"[..]].concat(),
    };
    Ok(judge(&world.host().exchange(&report)?))
}

fn judge(reports: &[Vec<u8>]) -> Option<String> {
    let (mut users, mut first_version) = (HashMap::new(), None);
    for (rank, report) in reports.iter().enumerate() {
        let (tag, body) = report.split_first().unwrap_or((&UNFIT, &[]));
        let Some((uuid, text)) = body.split_first_chunk().filter(|_| *tag == READY) else {
            return Some(format!("rank {rank} {}", String::from_utf8_lossy(body)));
        };
        let mut words = text.splitn(2, |&byte| byte == b' ');
        let (version, host) = (words.next().unwrap_or_default(), words.next());
        if let Some(first) = users.insert((uuid, host), rank) {
            return Some(format!(
                "ranks {first} and {rank} are on the same GPU ({}), and NCCL needs one for each rank",
                gpu_name(uuid)
            ));
        }
        let version = String::from_utf8_lossy(version);
        let expected = first_version.get_or_insert(version.clone());
        if version != *expected {
            return Some(format!(
                "rank 0 has NCCL {expected} and rank {rank} has {version}: install one version on \
                 every machine"
            ));
        }
    }
    None
}

/// As `nvidia-smi -L` prints it.
fn gpu_name(uuid: &[u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(*uuid));
    ["GPU", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}
