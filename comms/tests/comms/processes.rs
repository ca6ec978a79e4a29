//! Ranks as real processes. Each test runs again in its own children, which take another branch.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio, exit};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};
use std::{env, fs};

use gradmesh_comms::{Collective, Error, Job, ReduceOp, Ring, launch, relaunch};
use tempfile::{TempDir, tempdir};

use crate::buffer::{barrier, split, zeros};

/// The folder through which children report. Only they have it set.
const FOLDER: &str = "GRADMESH_TEST_FOLDER";

pub fn folder() -> Option<PathBuf> {
    env::var_os(FOLDER).map(PathBuf::from)
}

/// The running test, as a command.
pub fn this_test(folder: &TempDir) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
    command.env(FOLDER, folder.path()).stdout(Stdio::null());
    command
}

/// In a rank, records its process id and joins the job.
pub fn join() -> Option<Ring> {
    let (folder, job) = (folder()?, Job::from_env().unwrap()?);
    fs::write(folder.join(format!("pid{}", job.rank)), format!("{}\n", std::process::id()))
        .unwrap();
    Some(Ring::connect(&job).unwrap())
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
            None => assert!(start.elapsed() < Duration::from_secs(15), "it never happened"),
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
        let stat = || fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
        eventually(|| (!signal(pid, 0) || stat().contains(") Z ")).then_some(()));
    }
}

/// Runs the test as a launcher of `ranks` copies of itself.
fn spawn_launcher(ranks: usize) -> (TempDir, Child) {
    if folder().is_some() {
        exit(relaunch(ranks).unwrap().into());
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
    let folder = tempdir().unwrap();
    assert_eq!(launch(3, || this_test(&folder)).unwrap(), 0);
    assert_all_gone(&folder, 3);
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
#[cfg(target_os = "linux")]
fn a_killed_launcher_takes_its_ranks_with_it() {
    assert_eq!(signal_launcher(libc::SIGKILL), None);
}
