//! Jobs from the variables of each launcher.

use super::*;

const TORCHRUN: &str = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=[::1] MASTER_PORT=80";
const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 \
                      OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=77";
const SRUN: &str = "SLURM_PROCID=6 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=0 SLURM_NODEID=3 \
                    SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_STEP_NODELIST=gpu[08-10,12] \
                    SLURM_JOB_ID=5 SLURM_STEP_ID=0";

/// The first setting of a name counts.
fn parse_with(cluster: &Cluster, settings: &str) -> Result<Option<Job>> {
    let pairs = || settings.split(' ').filter_map(|setting| setting.split_once('='));
    cluster.job_from(Variables(&|name| Some(pairs().find(|pair| pair.0 == name)?.1.to_owned())))
}

fn parse(settings: &str) -> Job {
    parse_with(&Cluster::default(), settings).unwrap().unwrap()
}

fn place(job: &Job) -> [usize; 4] {
    [job.rank, job.size, job.local_rank, job.local_size]
}

#[test]
fn no_launcher_gives_none() {
    let shell = format!("SLURM_STEP_NUM_TASKS=1 {SRUN}");
    for settings in ["MASTER_ADDR=localhost", "SLURM_PROCID=0 SLURM_NTASKS=8", &shell] {
        assert!(parse_with(&Cluster::default(), settings).unwrap().is_none());
    }
    let one_of_two = Cluster { nodes: 2, ..Cluster::default() };
    assert!(parse_with(&one_of_two, SRUN).unwrap().is_none());
}

#[test]
fn each_launchers_variables_are_read_and_the_innermost_wins() {
    let job = parse(&format!("LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 {TORCHRUN} {MPIRUN} {SRUN}"));
    assert_eq!((place(&job), &*job.master_host, job.master_port), ([1, 4, 1, 2], "::1", 80));
    let job = parse(&format!("MASTER_ADDR=first {MPIRUN} {SRUN}"));
    assert_eq!((place(&job), &*job.master_host), ([3, 4, 1, 2], "first"));
    let job = parse(SRUN);
    assert_eq!((place(&job), &*job.master_host), ([6, 7, 0, 1], "gpu08"));
    let other_rank = parse(&format!("SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NODEID=2 {SRUN}"));
    assert_eq!((place(&other_rank), other_rank.master_port), ([5, 7, 1, 2], job.master_port));
    assert_ne!(parse(&format!("SLURM_STEP_ID=1 {SRUN}")).master_port, job.master_port);
    assert_eq!(parse(&format!("GRADMESH_PORT=7000 {SRUN}")).master_port, 7000);
}

#[test]
fn compressed_host_lists_give_their_first() {
    for (list, first) in [
        ("alone", Some("alone")),
        ("a,b[1-2]", Some("a")),
        ("node[003-005,009],other", Some("node003")),
        ("rack[2,4]-n[01-16].lan", Some("rack2-n01.lan")),
        ("node[1-2", None),
        ("node[]", None),
        (",a", None),
    ] {
        assert_eq!(launchers::first_host(list).as_deref(), first);
    }
}

#[test]
fn an_address_may_hold_the_port_and_a_flag_wins() {
    for (address, host, port) in [
        ("[::1]:9", "::1", 9),
        ("::1", "::1", 80),
        ("box:9", "box", 9),
        ("fe80::1%lo", "fe80::1%lo", 80),
    ] {
        let cluster = Cluster { master_addr: Some(address.into()), ..Cluster::default() };
        let job = parse_with(&cluster, TORCHRUN).unwrap().unwrap();
        assert_eq!((&*job.master_host, job.master_port), (host, port));
    }
}

#[test]
fn only_a_job_beyond_loopback_needs_a_token() {
    let token = |settings: &str| parse(&format!("{settings} {TORCHRUN}")).token;
    assert!(matches!(token(""), TokenSource::OfUser));
    assert!(matches!(
        token("MASTER_ADDR=box LOCAL_RANK=1 LOCAL_WORLD_SIZE=4"),
        TokenSource::OfUser
    ));
    assert!(token("MASTER_ADDR=box").resolve().unwrap_err().to_string().contains("--no-token"));
    assert!(token("MASTER_ADDR=box GRADMESH_NO_TOKEN=1").resolve().is_ok());
    assert!(token("MASTER_ADDR=box GRADMESH_NO_TOKEN=0").resolve().is_err());
    let job = parse(&format!("GRADMESH_TOKEN=a-secret-of-some-length {TORCHRUN}"));
    assert!(matches!(job.token, TokenSource::Given(_)) && !format!("{job:?}").contains("secret"));
}

#[test]
fn a_wrong_variable_is_named() {
    for (settings, base, named) in [
        ("RANK=4", TORCHRUN, "RANK=4"),
        ("RANK=-1", TORCHRUN, "RANK=-1"),
        ("WORLD_SIZE=", TORCHRUN, "WORLD_SIZE is not set"),
        ("MASTER_ADDR=", TORCHRUN, "MASTER_ADDR"),
        ("MASTER_ADDR=localhost:http", TORCHRUN, "localhost:http"),
        ("MASTER_PORT=0", TORCHRUN, "MASTER_PORT=0"),
        ("MASTER_PORT=", TORCHRUN, "MASTER_PORT is not set"),
        ("LOCAL_RANK=0", TORCHRUN, "LOCAL_WORLD_SIZE is not set"),
        ("LOCAL_RANK=0 LOCAL_WORLD_SIZE=5", TORCHRUN, "LOCAL_WORLD_SIZE=5"),
        ("GRADMESH_JOIN_TIMEOUT=NaN", TORCHRUN, "GRADMESH_JOIN_TIMEOUT"),
        ("GRADMESH_LIVENESS_SECONDS=0.001", TORCHRUN, "liveness"),
        ("GRADMESH_TOKEN=short", TORCHRUN, "GRADMESH_TOKEN"),
        ("", MPIRUN, "--master-addr"),
        ("SLURM_NODEID=4", SRUN, "SLURM_STEP_TASKS_PER_NODE"),
        ("SLURM_STEP_NODELIST=a[", SRUN, "SLURM_STEP_NODELIST=a["),
    ] {
        let outcome = parse_with(&Cluster::default(), &format!("{settings} {base}"));
        assert!(
            matches!(&outcome, Err(Error::Config(text)) if text.contains(named)),
            "{outcome:?}"
        );
    }
}
