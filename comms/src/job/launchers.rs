//! What torchrun, mpirun and srun each tell a process.

use super::variables::{Variables, unset};
use crate::{Error, Result};

/// Below the ports that systems hand out by themselves.
const DERIVED_PORTS: std::ops::Range<u16> = 20_000..29_000;

pub(super) struct Place {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    pub local_size: usize,
    /// Where the ranks meet, unless the user says.
    pub host: Option<String>,
    pub port: Option<u16>,
}

/// torchrun's, which ours and Kubeflow's set too.
pub(super) fn torchrun(variables: Variables) -> Result<Option<Place>> {
    let is_local_set = variables.has("LOCAL_RANK") || variables.has("LOCAL_WORLD_SIZE");
    if !(is_local_set || variables.has("RANK") || variables.has("WORLD_SIZE")) {
        return Ok(None);
    }
    let (rank, size) = variables.place("RANK", "WORLD_SIZE")?;
    let (local_rank, local_size) =
        if is_local_set { variables.place("LOCAL_RANK", "LOCAL_WORLD_SIZE")? } else { (0, 1) };
    if local_size > size {
        return Err(Error::Config(format!(
            "LOCAL_WORLD_SIZE={local_size} exceeds WORLD_SIZE={size}"
        )));
    }
    Ok(Some(Place { rank, size, local_rank, local_size, host: None, port: None }))
}

pub(super) fn mpirun(variables: Variables) -> Result<Option<Place>> {
    if !variables.has("OMPI_COMM_WORLD_RANK") {
        return Ok(None);
    }
    let (rank, size) = variables.place("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")?;
    let (local_rank, local_size) =
        variables.place("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE")?;
    let host = (local_size == size).then(|| "127.0.0.1".into());
    let port = Some(port_for(variables, &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"]));
    Ok(Some(Place { rank, size, local_rank, local_size, host, port }))
}

pub(super) fn srun(variables: Variables) -> Result<Option<Place>> {
    const TASKS: &str = "SLURM_STEP_TASKS_PER_NODE";
    const NODES: &str = "SLURM_STEP_NODELIST";
    // A batch script is in no step, and a step of one task is often a shell.
    if variables.get("SLURM_STEP_NUM_TASKS").is_none_or(|tasks| tasks == "1") {
        return Ok(None);
    }
    let (rank, size) = variables.place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")?;
    let local_rank: usize = variables.required("SLURM_LOCALID", "a rank's number")?;
    let node = variables.optional("SLURM_NODEID", "a node's number")?.unwrap_or(0);
    let local_size = variables
        .parsed(TASKS, "a list of counts, such as 2(x3),1", |list| tasks_on(list, node))?;
    let local_size = local_size.unwrap_or(1).max(local_rank.saturating_add(1));
    let host = variables.parsed(NODES, "a list of hosts, such as gpu[01-04]", first_host)?;
    let host = Some(host.ok_or_else(|| unset(NODES, "a list of hosts"))?);
    let port = Some(port_for(variables, &["SLURM_JOB_ID", "SLURM_STEP_ID"]));
    Ok(Some(Place { rank, size, local_rank, local_size, host, port }))
}

/// A port that all of a job's ranks derive alike, and that another job most likely does not.
fn port_for(variables: Variables, ids: &[&str]) -> u16 {
    let id: Vec<String> = ids.iter().map(|name| variables.get(name).unwrap_or_default()).collect();
    let fnv = |hash: u32, byte: u8| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    DERIVED_PORTS.start
        + (id.join(".").bytes().fold(0x811c_9dc5, fnv) % DERIVED_PORTS.len() as u32) as u16
}

/// The first name of one of Slurm's compressed lists: `a03-b1` of `a[03-05,07]-b[1-2],c`.
pub(crate) fn first_host(mut list: &str) -> Option<String> {
    let mut host = String::new();
    loop {
        let (plain, rest) = list.split_at(list.find([',', '[']).unwrap_or(list.len()));
        host.push_str(plain);
        let Some(rest) = rest.strip_prefix('[') else {
            return (!host.is_empty() && !host.contains(']')).then_some(host);
        };
        let (ranges, rest) = rest.split_once(']')?;
        let first = ranges.split([',', '-']).next()?;
        host.push_str(first.parse::<u64>().map(|_| first).ok()?);
        list = rest;
    }
}

/// The count at index `node` of a list such as `2(x3),1`, which stands for 2, 2, 2, 1.
pub(crate) fn tasks_on(list: &str, mut node: usize) -> Option<usize> {
    for entry in list.split(',') {
        let (count, nodes) = match entry.split_once("(x") {
            Some((count, nodes)) => (count, nodes.strip_suffix(')')?.parse().ok()?),
            None => (entry, 1),
        };
        match node.checked_sub(nodes) {
            Some(later) => node = later,
            None => return count.parse().ok(),
        }
    }
    None
}
