//! Checkpoints that were harmed after they were saved.

use std::fs;
use std::path::Path;

use super::{RUN, assert_unbroken, contents, copy_folder, desk_with_whole_run, names_in};
use crate::support::Outcome;

const SHARD: &str = "shard-00002.safetensors";

fn change(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

#[test]
fn each_kind_is_named_and_the_checkpoint_before_is_used() {
    type Harm = fn(&Path);
    let harms: [(&str, Harm, &str); 6] = [
        (
            SHARD,
            |path| change(path, |all| *all.last_mut().unwrap() ^= 1),
            "fails its checksum in `",
        ),
        (SHARD, |path| change(path, |all| all[40] ^= 1), "fails its checksum in its header"),
        (SHARD, |path| change(path, |all| all.truncate(9000)), "is truncated, with 9000 of"),
        (SHARD, |path| fs::remove_file(path).unwrap(), "is missing, with `model."),
        ("manifest.json", |path| change(path, |all| all[55] ^= 1), "fails its checksum"),
        ("manifest.json", |path| fs::remove_file(path).unwrap(), "is missing"),
    ];
    let (run, desk) =
        (format!("{RUN} --fsdp 2 --checkpoint-every 2"), desk_with_whole_run("--fsdp 2"));
    desk.train(&format!("{run} --stop-after 4 --out stopped")).succeeds();
    for (index, (file, harm, words)) in harms.into_iter().enumerate() {
        let out = format!("out{index}");
        copy_folder(&desk.path("stopped"), &desk.path(&out));
        let newest = desk.path(&out).join("checkpoints/step-4");
        harm(&newest.join(file));
        let (harmed, words) = (contents(&newest), format!("{file} {words}"));
        desk.command(&format!("checkpoint verify {out}/checkpoints/step-4")).fails(2, &[&words]);
        desk.command(&format!("checkpoint verify {out}")).fails(2, &["step-4", &words]);

        let output = desk.train(&format!("{run} --resume --keep 2 --out {out}")).output().unwrap();
        let errors = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() && errors.contains("checkpoint of step 2"), "{errors}");
        assert_eq!(errors.matches(&words).count(), 1, "{errors}");
        assert_unbroken(&desk, &out);
        assert!(contents(&newest.with_extension("damaged")) == harmed);
        assert_eq!(names_in(newest.parent().unwrap()), ["step-4", "step-4.damaged", "step-6"]);
    }
}

#[test]
fn with_none_before_it_the_run_is_not_started_again() {
    let desk = desk_with_whole_run("");
    desk.train(&format!("{RUN} --fsdp 2 --stop-after 4")).succeeds();
    fs::remove_file(desk.path("out/checkpoints/step-4").join(SHARD)).unwrap();
    desk.train(&format!("{RUN} --resume")).fails(2, &[SHARD, "none before it"]);
    assert_eq!(desk.metrics("out").len(), 4);
}

#[test]
fn a_newer_format_is_refused_and_not_passed_over() {
    let desk = desk_with_whole_run("");
    desk.train(&format!("{RUN} --checkpoint-every 2 --stop-after 4")).succeeds();
    let manifest = desk.path("out/checkpoints/step-4/manifest.json");
    let newer = fs::read_to_string(&manifest).unwrap().replace("\"version\":1", "\"version\":2");
    fs::write(manifest, newer).unwrap();
    let words = ["step-4", "format version 2", "newer gradmesh"];
    desk.train(&format!("{RUN} --resume --fsdp 2")).fails(2, &words);
    for command in ["verify out", "inspect out", "export out --out model"] {
        desk.command(&format!("checkpoint {command}")).fails(2, &words);
    }
}
