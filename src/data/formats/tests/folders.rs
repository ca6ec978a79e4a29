//! Which of a data set's files are read.

use std::collections::HashSet;
use std::path::Path;

use crate::Result;
use crate::data::formats::Purpose::{self, Evaluation, Training, TrainingAndValidation};
use crate::data::formats::{DataFiles, DataSource, Selection};
use crate::messages::SettingNames;
use crate::test_files::{assert_refused, folder, write};

/// `given` may have a choice, and `files` are separated by spaces.
fn select(given: &str, files: &str, purpose: Purpose, is_published: bool) -> Result<Selection> {
    let source = DataSource::parse(Path::new(given), SettingNames::LIBRARY);
    Selection::in_folder(&source, files.split(' ').map(Into::into).collect(), purpose, is_published)
}

/// The files that are learnt, and then any that are evaluated on.
fn used(selection: Result<Selection>) -> String {
    let selection = selection.unwrap();
    Vec::from_iter(selection.used_files().map(|file| file.to_str().unwrap())).join(" ")
}

#[test]
fn a_folder_gives_its_training_split_and_then_its_validation_split() {
    for (files, expected) in [
        ("test.jsonl Train.jsonl valid.jsonl", "Train.jsonl valid.jsonl"),
        ("x_dev.csv x_train1.csv x_train2.tsv eval.csv", "x_train1.csv x_train2.tsv x_dev.csv"),
        ("data/train/dev-notes.txt data/test/train.txt", "data/train/dev-notes.txt"),
        ("training_data/train.json training_data/test.json", "training_data/train.json"),
        ("train_set/a.json val_set/a.json", "train_set/a.json val_set/a.json"),
        ("train_a-00000-of-00001.pq train.csv", "train.csv train_a-00000-of-00001.pq"),
        ("all.jsonl test.jsonl", "all.jsonl"),
        ("all.jsonl train.jsonl", "train.jsonl"),
        ("latest.jsonl constraints.jsonl", "constraints.jsonl latest.jsonl"),
        ("valid.jsonl", "valid.jsonl"),
        ("en/train.jsonl fr/train.jsonl", "en/train.jsonl fr/train.jsonl"),
        ("README.md LICENSE.txt data/train-00000-of-00001.pq", "data/train-00000-of-00001.pq"),
        ("README.md notes.md", "notes.md"),
        ("dataset_info.json state.json a.txt.zst __MACOSX/a.json", "a.txt.zst"),
        ("main.json extra.jsonl notes.txt", "extra.jsonl main.json"),
        ("a.txt b.txt index.csv", "a.txt b.txt"),
        ("a.csv a.jsonl a.jsonl.gz b.csv", "a.jsonl b.csv"),
        ("csv/train.csv data/train-00000-of-00001.parquet", "data/train-00000-of-00001.parquet"),
    ] {
        assert_eq!(used(select("me/set", files, TrainingAndValidation, false)), expected);
    }
    assert_refused(select("me/set", "README.md", Training, false), &["no .jsonl"]);
    assert_refused(select("me/set", "README.md train/a.arrow", Training, false), &[".arrow files"]);
}

#[test]
fn subsets_and_splits_are_chosen_after_a_colon() {
    let files = "a/train.csv a/val.csv a/test.csv b/c/train.csv";
    let choose = |given| select(given, files, TrainingAndValidation, true);
    assert_refused(choose("me/set"), &["several subsets", "a, b/c", "me/set:SUBSET"]);
    assert_eq!(used(choose("me/set:a")), "a/train.csv a/val.csv");
    assert_eq!(used(choose("me/set@v1:b/c")), "b/c/train.csv");
    assert_eq!(used(choose("me/set:a/train")), "a/train.csv");
    assert_eq!(used(choose("me/set:a/dev+test")), "a/test.csv a/val.csv");
    assert_eq!(used(choose("me/set:a/all")), "a/test.csv a/train.csv a/val.csv");
    assert_eq!(used(choose("me/set:all/train")), "a/train.csv b/c/train.csv");
    assert_refused(choose("me/set:a/tset"), &["`tset`", "test, train, validation"]);
    assert_refused(choose("me/set:a+z"), &["no subset `z`"]);

    assert_eq!(used(select("me/set", "data/a.csv big/a.csv", Training, true)), "data/a.csv");
    assert_refused(select("me/set", "test.csv", Training, true), &["no split `train`"]);
    let shards = "data/train_sft-00000-of-00001-a1.pq data/train_gen-00000-of-00001-b2.pq";
    assert_refused(select("me/set", shards, Training, true), &["train_gen, train_sft"]);
    let chosen = used(select("me/set:train_sft", shards, Training, true));
    assert_eq!(chosen, "data/train_sft-00000-of-00001-a1.pq");
}

#[test]
fn evaluation_takes_validation_else_test_else_all_and_says_which() {
    for (files, name) in [
        ("train.csv dev.csv test.csv", "dev.csv (the split `validation`)"),
        ("train.csv test.csv", "test.csv (the split `test`)"),
        ("a.csv", "a.csv (all of the data set)"),
    ] {
        let found = select("me/set", files, Evaluation, false).unwrap().name();
        assert!(found.ends_with(name), "{found}");
    }
}

#[test]
fn each_file_that_is_left_out_is_reported_once() {
    let files = "README.md a.png b.png rest.csv test.csv train.csv train.tsv";
    let selection = select("me/set", files, Training, false).unwrap();
    let mut accounted_for = HashSet::new();
    let expected = [
        "2 files of another kind (a.png, b.png)",
        "1 file with the same name as data in another format (train.tsv)",
        "1 file in no split, which `:all` after the name would include (rest.csv)",
        "1 file of the split `test` (test.csv)",
    ];
    let expected = expected.map(|line| format!("left out of me/set: {line}"));
    assert_eq!(selection.report(&mut accounted_for), expected);
    assert!(selection.report(&mut accounted_for).is_empty());
}

#[test]
fn a_card_that_declares_subsets_makes_them_alternatives() {
    let folder = folder();
    for subset in ["en", "fr"] {
        std::fs::create_dir(folder.path().join(subset)).unwrap();
        write(folder.path().join(subset), "train.jsonl", "");
    }
    let find = |choice: &str| {
        let given = format!("{}{choice}", folder.path().display());
        DataFiles::find(&[given.into()], &[], SettingNames::LIBRARY)
    };
    assert_eq!(find("").unwrap().paths.len(), 2);
    write(&folder, "README.md", "---\nconfigs:\n- config_name: en\n- config_name: fr\n---\n");
    assert_refused(find(""), &["several subsets"]);
    assert_eq!(find(":fr").unwrap().paths, [folder.path().join("fr/train.jsonl")]);
}

#[test]
fn a_name_that_looks_like_a_path_is_no_hub_id() {
    let hub_id = |name| DataSource::parse(Path::new(name), SettingNames::LIBRARY).hub_id();
    // Tests run in the folder that has `src`.
    for name in ["gone", "./gone", "/a/b", "a/b/c", "a/b.jsonl", "a/b.gz", "src/gone", "src/data"] {
        assert_eq!(hub_id(name), None);
    }
    assert_eq!(hub_id("me/set-v1.5:en/test"), Some("me/set-v1.5"));
    assert_eq!(hub_id("src/set.json@main"), Some("src/set.json@main"));
}
