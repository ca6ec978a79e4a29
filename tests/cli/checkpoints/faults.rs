//! Saves that fail or are killed, at each of their calls to the system.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use super::disks::on_hosts;
use super::{RUN, assert_unbroken, contents, desk_with_whole_run, names_in};
use crate::support::{Desk, Outcome};

const KILL: i32 = 0;

struct Saboteur(Desk);

impl Saboteur {
    fn new() -> Self {
        let desk = desk_with_whole_run("--fsdp 2");
        let source =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/checkpoints/saboteur.rs");
        let flags = "--edition 2024 --crate-type cdylib --deny warnings -o saboteur.so";
        Command::new("rustc")
            .args(flags.split(' '))
            .arg(source)
            .current_dir(desk.path(""))
            .succeeds();
        Self(desk)
    }

    /// From empty folders. With `private` disks each rank makes every call of a save.
    fn run(&self, private: bool, flags: &str) -> Command {
        on_hosts(&self.0, 2, if private { "RANK" } else { "0" }, &format!("{RUN} {flags}"))
    }

    /// Spoils call `number` of `rank` on `path`. `None` if it made no such call.
    fn spoil(
        &self,
        mut run: Command,
        (rank, number): (usize, u64),
        errno: i32,
        path: &str,
    ) -> Option<Output> {
        ["host0", "host1"].iter().for_each(|host| drop(fs::remove_dir_all(self.0.path(host))));
        // The desk's own path has a space, at which this variable would be cut.
        run.env("LD_PRELOAD", "./saboteur.so")
            .env("SABOTAGE", format!("{rank} {number} {errno} {path}"));
        let output = run.output().unwrap();
        fs::remove_file(self.0.path("struck")).ok().map(|()| output)
    }

    /// Makes each `call`, `open` or `read`, of `rank` on `path` fail.
    fn hide(mut command: Command, (rank, call): (usize, &str), errno: i32, path: &str) -> Command {
        let plan = format!("{rank} {call} {errno} {path}");
        command.env("LD_PRELOAD", "./saboteur.so").env("SABOTAGE", plan);
        command
    }

    /// Gives what the resumed run printed.
    fn assert_resumes(&self, private: bool, flags: &str) -> String {
        let printed = self.run(private, &format!("{flags} --resume")).succeeds();
        assert_unbroken(&self.0, "host0");
        let names = ["host0", "host1"]
            .map(|host| names_in(&self.0.path(host).join("checkpoints")))
            .concat();
        assert!(names.iter().all(|name| !name.contains("partial")), "{names:?}");
        printed
    }
}

#[test]
fn whichever_write_of_a_save_fails_the_one_before_resumes_and_it_can_be_made_again() {
    let (saboteur, flags) = (Saboteur::new(), "--checkpoint-every 2 --keep 1");
    for (private, rank, errno) in
        [(true, 0, libc::ENOSPC), (true, 1, libc::EIO), (false, 1, libc::ENOSPC)]
    {
        let spoilt = (0..).map_while(|number| {
            let run = saboteur.run(private, &format!("{flags} --stop-after 4"));
            saboteur.spoil(run, (rank, number), errno, "step-4")
        });
        let checked = spoilt.map(|output| {
            let errors = String::from_utf8_lossy(&output.stderr);
            // A rank that cannot create a folder that another has just made needs none, and the
            // last sync on a private disk comes when the checkpoint is complete.
            if output.status.success() {
                assert!(saboteur.0.path("host0/checkpoints/step-4").exists(), "{errors}");
                return saboteur.assert_resumes(private, flags);
            }
            assert_eq!(output.status.code(), Some(1), "{errors}");
            assert!(errors.contains(&format!("os error {errno}")), "{errors}");
            let named_on = ["host0", "host1"]
                .map(|host| saboteur.0.path(host).join("checkpoints/step-4").exists());
            let printed = saboteur.assert_resumes(private, flags);
            // Of two disks each has every shard, so one that gave them the name is enough.
            let first = if named_on.contains(&true) { 4 } else { 2 };
            assert!(printed.contains(&format!("from host0/checkpoints/step-{first}")), "{printed}");
            assert_eq!(printed.contains("saved host0/checkpoints/step-4"), first == 2, "{printed}");
            printed
        });
        assert!(checked.count() >= if private { 14 } else { 6 });
    }
}

#[test]
fn training_outlives_a_save_that_fails() {
    let saboteur = Saboteur::new();
    for (path, status) in [("step-2", 0), ("step-6", 1)] {
        let run = saboteur.run(true, "--checkpoint-every 2");
        let output = saboteur.spoil(run, (1, 4), libc::ENOSPC, path).unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(errors.contains("warning: a checkpoint was not saved"), "{errors}");
        assert_eq!(output.status.code(), Some(status), "{errors}");
        assert_unbroken(&saboteur.0, "host0");
        assert_eq!(names_in(&saboteur.0.path("host1/checkpoints")).len(), 2);
    }
}

#[test]
fn metrics_that_could_not_be_written_follow_later() {
    let saboteur = Saboteur::new();
    let output = saboteur.spoil(saboteur.run(false, ""), (0, 1), libc::ENOSPC, "metrics.jsonl");
    assert!(String::from_utf8_lossy(&output.unwrap().stderr).contains("the lines are held"));
    assert_unbroken(&saboteur.0, "host0");
}

#[test]
fn whenever_a_rank_is_killed_the_last_complete_checkpoint_resumes() {
    let (saboteur, flags) = (Saboteur::new(), "--checkpoint-every 1 --keep 1");
    let (mut seed, mut kills) = (7u64, 0);
    for _ in 0..40 {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        let (private, rank, number) =
            (seed >> 63 == 1, (seed >> 62 & 1) as usize, (seed >> 32) % 60);
        let run = saboteur.run(private, flags);
        let Some(output) = saboteur.spoil(run, (rank, number), KILL, "checkpoints") else {
            continue;
        };
        kills += 1;
        assert_eq!(output.status.code(), Some(1), "{}", String::from_utf8_lossy(&output.stderr));
        let step_in = |text: &str, before: &str| {
            let (_, rest) = text.rsplit_once(&format!("{before} host0/checkpoints/step-"))?;
            rest.lines().next()?.parse::<u64>().ok()
        };
        let saved = step_in(&String::from_utf8_lossy(&output.stdout), "saved");
        let resumed = step_in(&saboteur.assert_resumes(private, flags), "from");
        assert!(resumed >= saved, "step {saved:?} was saved, and step {resumed:?} resumed");
    }
    assert!(kills >= 25, "{kills}");
}

#[test]
fn a_read_error_is_not_damage() {
    let (saboteur, flags) = (Saboteur::new(), format!("{RUN} --checkpoint-every 2"));
    let (desk, resume) = (&saboteur.0, format!("{flags} --resume"));
    on_hosts(desk, 1, "0", &format!("{flags} --stop-after 4")).succeeds();
    let stored = || {
        (contents(&desk.path("host0/checkpoints")), fs::read(desk.path("host0/metrics.jsonl")).ok())
    };
    let before = stored();
    for (call, errno, path) in [
        ("open", libc::EACCES, "step-4/shard-00001"),
        ("read", libc::EIO, "step-4/shard-00001"),
        ("read", libc::EIO, "step-4/manifest.json"),
        ("read", libc::EIO, "metrics.jsonl"),
    ] {
        let (file, cause) = (path.trim_start_matches("step-4/"), format!("os error {errno}"));
        let mut commands = vec![on_hosts(desk, 1, "0", &resume)];
        if file != path {
            commands.push(desk.command("checkpoint verify host0"));
            commands[1].env("RANK", "0");
        }
        for command in commands {
            let errors = Saboteur::hide(command, (0, call), errno, path).fails(1, &[file, &cause]);
            assert!(!errors.contains("damaged") && !errors.contains("--overwrite"), "{errors}");
        }
        assert!(stored() == before);
    }

    let mut with_stored_flags = desk.command("train --resume --out host0");
    with_stored_flags.env("RANK", "0");
    Saboteur::hide(with_stored_flags, (0, "open"), libc::EIO, "flags.json")
        .fails(1, &["cannot read host0/flags.json"]);

    on_hosts(desk, 1, "1", &flags).succeeds();
    for (file, call) in
        [("training.json", "open"), ("model.safetensors", "open"), ("model.safetensors", "read")]
    {
        Saboteur::hide(
            on_hosts(desk, 1, "1", &resume),
            (0, call),
            libc::EIO,
            &format!("model/{file}"),
        )
        .fails(1, &["cannot read host1/model", "os error 5"]);
    }

    // A link to itself cannot be listed, even by root.
    fs::rename(desk.path("host0/checkpoints"), desk.path("aside")).unwrap();
    std::os::unix::fs::symlink("checkpoints", desk.path("host0/checkpoints")).unwrap();
    desk.command("checkpoint verify host0").fails(1, &["cannot list"]);
    on_hosts(desk, 1, "0", &resume).fails(1, &["cannot list"]);

    ["host0", "host1"].iter().for_each(|host| fs::remove_dir_all(desk.path(host)).unwrap());
    saboteur.run(true, "--stop-after 4").succeeds();
    Saboteur::hide(saboteur.run(true, "--resume"), (1, "read"), libc::EIO, "step-4/shard-00002")
        .fails(0, &["on rank 1, shard-00002.safetensors cannot be read", "another copy is read"]);
    assert_unbroken(desk, "host0");
}
