//! Ranks as real processes. Each test runs again in its own children, which take another branch.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio, exit};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};
use std::{env, fs};

use gradmesh_comms::{Cluster, Collective, Error, Job, ReduceOp, Result, Ring};
use tempfile::{TempDir, tempdir};

use crate::buffer::{barrier, split, zeros};

/// The folder through which children report. Only they have it set.
const FOLDER: &str = "GRADMESH_TEST_FOLDER";

/// Of [`crate::PROTOCOLS`], the index of the one that children use.
const PROTOCOL: &str = "GRADMESH_TEST_PROTOCOL";

const PATIENCE: Duration = Duration::from_secs(30);

pub fn launch(ranks: usize, command: impl Fn() -> Command) -> Result<u8> {
    Cluster::default().launch(ranks, command)
}

/// Runs the test as `ranks` processes over each protocol, and gives their folders.
fn launch_over_each_protocol(cluster: &Cluster, ranks: usize, status: u8) -> Vec<TempDir> {
    let over = |index: usize| {
        let folder = tempdir().unwrap();
        let command = || {
            let mut command = this_test(&folder);
            command.env(PROTOCOL, index.to_string());
            command
        };
        assert_eq!(cluster.launch(ranks, command).unwrap(), status);
        assert_all_gone(&folder, ranks);
        folder
    };
    (0..crate::PROTOCOLS.len()).map(over).collect()
}

fn with_liveness(seconds: u64) -> Cluster {
    let mut cluster = Cluster::default();
    cluster.liveness = Some(Duration::from_secs(seconds));
    cluster
}

pub fn folder() -> Option<PathBuf> {
    env::var_os(FOLDER).map(PathBuf::from)
}

/// The running test, as a command.
pub fn this_test(folder: &TempDir) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
    command.env(FOLDER, folder.path()).stdout(Stdio::null());
    let set_signals = || {
        // SAFETY: none of these calls takes a pointer.
        unsafe {
            // A shell may have this process ignore them.
            libc::signal(libc::SIGTERM, libc::SIG_DFL);
            libc::signal(libc::SIGTSTP, libc::SIG_DFL);
            // No wait for this child can then last for ever.
            libc::alarm(4 * PATIENCE.as_secs() as u32);
        }
        Ok(())
    };
    // SAFETY: `signal` and `alarm` may be called between `fork` and `exec`.
    unsafe { command.pre_exec(set_signals) };
    command
}

/// In a rank, records its process id and joins the job.
pub fn join() -> Option<Ring> {
    let (folder, job) = (folder()?, Job::from_env().unwrap()?);
    fs::write(folder.join(format!("pid{}", job.rank)), format!("{}\n", std::process::id()))
        .unwrap();
    let protocol = crate::PROTOCOLS[env::var(PROTOCOL).map_or(0, |index| index.parse().unwrap())];
    Some(Ring::connect_over(protocol, &job).unwrap())
}

fn shell(script: &str, folder: &TempDir) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]).current_dir(folder);
    command
}

#[track_caller]
fn eventually<T>(attempt: impl Fn() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        match attempt() {
            Some(value) => return value,
            None => assert!(start.elapsed() < PATIENCE, "it never happened"),
        }
        sleep(Duration::from_millis(10));
    }
}

fn pid(folder: &Path, rank: usize) -> i32 {
    let path = folder.join(format!("pid{rank}"));
    eventually(|| fs::read_to_string(&path).ok()?.strip_suffix('\n')?.parse().ok())
}

pub fn signal(pid: i32, signal: i32) -> bool {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(pid, signal) == 0 }
}

fn assert_all_gone(folder: &TempDir, ranks: usize) {
    for pid in (0..ranks).map(|rank| pid(folder.path(), rank)) {
        // In a container, nobody may be there to reap an orphan.
        eventually(|| (!signal(pid, 0) || state(pid) == Some('Z')).then_some(()));
    }
}

/// The letter that `ps` shows, on Linux.
fn state(pid: i32) -> Option<char> {
    fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit_once(") ")?.1.chars().next()
}

/// Runs the test as a launcher of `ranks` copies of itself.
fn spawn_launcher(ranks: usize) -> (TempDir, Child) {
    if folder().is_some() {
        exit(Cluster::default().relaunch(ranks).unwrap().into());
    }
    let folder = tempdir().unwrap();
    let launcher = this_test(&folder).stderr(Stdio::piped()).spawn().unwrap();
    (folder, launcher)
}

#[test]
fn ranks_that_exit_without_a_goodbye_succeed() {
    if let Some(first) = join() {
        let second = join().unwrap();
        barrier(&first).unwrap();
        second.all_reduce(vec![zeros(500_000)], ReduceOp::Sum).unwrap().wait().unwrap();
        exit(0);
    }
    launch_over_each_protocol(&Cluster::default(), 3, 0);
}

#[test]
fn a_rank_that_computes_for_three_times_the_liveness_limit_is_not_dead() {
    if let Some(world) = join() {
        barrier(&world).unwrap();
        let started = Instant::now();
        while world.rank() == 1 && started.elapsed() < Duration::from_secs(3) {}
        exit(barrier(&world).is_err().into());
    }
    launch_over_each_protocol(&with_liveness(1), 3, 0);
}

/// Rank 2 of 4 signals itself. Rank 3 is then in a call of their pair, rank 0 in one of the other
/// pair, and rank 1 in none.
fn assert_named_by_all_after(number: i32, words: &str) {
    if let Some(world) = join() {
        let (pair, (tell, told)) =
            (split(&world, &[vec![0, 1], vec![2, 3]]), std::sync::mpsc::channel());
        world.on_failure(move |error| drop(tell.send(error.clone())));
        // Long enough for the first heartbeats.
        sleep(Duration::from_millis(200));
        let met = barrier(&world);
        let error = match world.rank() {
            1 => told.recv_timeout(PATIENCE).unwrap(),
            // Sent to the process, a signal would let this thread run on for a moment, and leave.
            // SAFETY: `raise` touches no memory.
            2 => return assert_eq!(unsafe { libc::raise(number) }, 0),
            _ => met.and_then(|()| barrier(&pair)).unwrap_err(),
        };
        fs::write(folder().unwrap().join(format!("error{}", world.rank())), error.to_string())
            .unwrap();
        exit(1);
    }
    for folder in launch_over_each_protocol(&with_liveness(2), 4, 1) {
        for rank in [0, 1, 3] {
            let error = fs::read_to_string(folder.path().join(format!("error{rank}"))).unwrap();
            assert!(
                error.starts_with("lost rank 2:") && error.contains(words),
                "rank {rank}: {error}"
            );
        }
    }
}

#[test]
fn a_killed_rank_is_named_also_by_a_rank_that_is_in_no_call() {
    assert_named_by_all_after(libc::SIGKILL, "died");
}

#[test]
fn a_frozen_rank_is_named_also_inside_a_sub_group() {
    assert_named_by_all_after(libc::SIGSTOP, "frozen or cut off");
}

#[test]
fn ranks_are_restarted_as_often_as_allowed_but_not_after_bad_input() {
    let mut cluster = Cluster::default();
    cluster.max_restarts = 2;
    for (last_line, status, starts) in
        [("test $(wc -l < starts) = 2", 0, 2), ("exit 7", 7, 3), ("exit 2", 2, 1)]
    {
        let (script, folder) =
            (format!("echo $GRADMESH_LAUNCH_ID >> starts; {last_line}"), tempdir().unwrap());
        assert_eq!(cluster.launch(1, || shell(&script, &folder)).unwrap(), status);
        let ids = fs::read_to_string(folder.path().join("starts")).unwrap();
        assert_eq!(ids, ids[..17].repeat(starts));
    }
}

#[test]
fn every_survivor_names_a_killed_rank() {
    if let Some(world) = join() {
        let pair = split(&world, &[vec![0, 1], vec![2, 3]]);
        let error = (0..).find_map(|step| {
            if (step, world.rank()) == (5, 2) {
                signal(std::process::id() as i32, libc::SIGKILL);
            }
            let reduce = |group: &Ring| group.all_reduce(vec![zeros(999)], ReduceOp::Sum)?.wait();
            reduce(&pair).and_then(|()| reduce(&world)).err()
        });
        let report = folder().unwrap().join(format!("error{}", world.rank()));
        fs::write(report, error.unwrap().to_string()).unwrap();
        exit(3);
    }
    let (folder, launcher) = spawn_launcher(4);
    let output = launcher.wait_with_output().unwrap();
    assert_eq!(
        String::from_utf8_lossy(&output.stderr),
        "rank 2 was killed by signal 9 (SIGKILL)\n"
    );
    assert_eq!(output.status.code(), Some(1));
    for rank in [0, 1, 3] {
        let error = fs::read_to_string(folder.path().join(format!("error{rank}"))).unwrap();
        assert!(error.starts_with("lost rank 2:"), "rank {rank}: {error}");
    }
    assert_all_gone(&folder, 4);
}

#[test]
fn the_rank_that_left_first_sets_the_status_though_it_exits_last() {
    if let Some(world) = join() {
        if world.rank() == 1 {
            drop(world);
            sleep(Duration::from_millis(300));
            exit(2);
        }
        exit(barrier(&world).is_err().into());
    }
    let folder = tempdir().unwrap();
    assert_eq!(launch(3, || this_test(&folder)).unwrap(), 2);
}

#[test]
fn ranks_that_ignore_termination_are_killed_with_their_children() {
    let script = r#"trap "" TERM; sleep 60 & echo $! > pid$RANK
        if [ $RANK = 1 ]; then exit 7; fi; wait"#;
    let folder = tempdir().unwrap();
    assert_eq!(launch(2, || shell(script, &folder)).unwrap(), 7);
    assert_all_gone(&folder, 2);
}

#[test]
fn any_program_gets_torchruns_variables() {
    let script = "echo $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR > $RANK";
    let folder = tempdir().unwrap();
    assert_eq!(launch(2, || shell(script, &folder)).unwrap(), 0);
    assert_eq!(fs::read_to_string(folder.path().join("1")).unwrap(), "1 2 2 127.0.0.1\n");
}

#[test]
fn a_program_that_cannot_start_is_named() {
    let outcome = launch(2, || Command::new("./no-such-program"));
    assert!(matches!(&outcome, Err(Error::Config(text)) if text.contains("no-such-program")));
    assert!(matches!(launch(0, || Command::new("true")), Err(Error::Config(_))));
}

fn signal_launcher(number: i32) -> Option<i32> {
    if join().is_some() {
        sleep(Duration::from_secs(60));
        exit(0);
    }
    let (folder, mut launcher) = spawn_launcher(2);
    assert!((0..2).all(|rank| signal(pid(folder.path(), rank), 0)));
    assert!(signal(launcher.id() as i32, number));
    assert_all_gone(&folder, 2);
    launcher.wait().unwrap().code()
}

#[test]
fn a_terminated_launcher_ends_its_ranks() {
    assert_eq!(signal_launcher(libc::SIGTERM), Some(128 + libc::SIGTERM));
}

#[test]
fn a_killed_launcher_takes_its_ranks_with_it() {
    assert_eq!(signal_launcher(libc::SIGKILL), None);
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "it reads /proc")]
fn ctrl_z_stops_the_ranks_until_the_launcher_is_continued() {
    if let Some(world) = join() {
        eventually(|| fs::metadata(folder().unwrap().join("continued")).ok());
        exit(barrier(&world).is_err().into());
    }
    let (folder, mut launcher) = spawn_launcher(2);
    let processes = [pid(folder.path(), 0), pid(folder.path(), 1), launcher.id() as i32];
    assert!(signal(processes[2], libc::SIGTSTP));
    eventually(|| processes.iter().all(|&pid| state(pid) == Some('T')).then_some(()));
    fs::write(folder.path().join("continued"), "").unwrap();
    assert!(signal(processes[2], libc::SIGCONT));
    assert!(launcher.wait().unwrap().success());
}

/// No kernel ends these, as none but Linux ends any.
#[test]
fn a_killed_launcher_takes_ranks_behind_a_script_with_it() {
    if let Some(world) = join() {
        fs::write(folder().unwrap().join(format!("joined{}", world.rank())), "").unwrap();
        sleep(Duration::from_secs(60));
        exit(0);
    }
    if folder().is_some() {
        let behind_a_script = || {
            let mut command = Command::new("sh");
            command.args(["-c", r#""$@"; exit"#, "sh"]).args(env::args_os());
            command
        };
        exit(launch(2, behind_a_script).unwrap().into());
    }
    let folder = tempdir().unwrap();
    let mut launcher = this_test(&folder).spawn().unwrap();
    for rank in 0..2 {
        eventually(|| fs::metadata(folder.path().join(format!("joined{rank}"))).ok());
    }
    launcher.kill().unwrap();
    launcher.wait().unwrap();
    assert_all_gone(&folder, 2);
}
