//! Runs whose model or data comes from a stand-in for the Hub.

#[allow(dead_code, reason = "the library's tests use the rest")]
#[path = "../../src/hub/mock.rs"]
mod mock;

use std::fs;
use std::process::Command;

use mock::{Server, hub_reply};

use crate::support::{Desk, Outcome};

fn online(mut command: Command, desk: &Desk, hub: &Server) -> Command {
    command.env("HF_HUB_OFFLINE", "0").env("HF_ENDPOINT", &hub.url).env("no_proxy", "127.0.0.1");
    command.env("HF_HUB_CACHE", desk.path("hub")).env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
    command
}

/// The last part of the address of each GET.
fn fetched(hub: &Server) -> Vec<String> {
    let gets = hub.requests().into_iter().filter(|request| request.method == "GET");
    gets.map(|request| request.path.rsplit('/').next().unwrap().into()).collect()
}

#[test]
fn four_ranks_on_one_machine_ask_the_hub_once() {
    let desk = Desk::new();
    let config = fs::read_to_string(desk.path("start/config.json")).unwrap();
    let hub = Server::start(move |request| hub_reply(&[("config.json", &config)], request));
    online(desk.train("--model me/tiny --nproc 4 --steps 1"), &desk, &hub).succeeds();
    let methods: Vec<_> = hub.requests().into_iter().map(|request| request.method).collect();
    // The list of files, and then the config.
    assert_eq!(methods, ["GET", "HEAD", "GET"]);
}

#[test]
fn one_rank_fetches_only_the_splits_that_a_run_uses() {
    let files = [
        ("README.md", "A card."),
        ("data/train.csv", "text\nto learn\n"),
        ("data/validation.csv", "text\nto check\n"),
        ("data/test.csv", "text\nto keep\n"),
    ];
    let (desk, hub) = (Desk::new(), Server::start(move |request| hub_reply(&files, request)));
    online(desk.train("--data me/set --nproc 2 --steps 1"), &desk, &hub).succeeds();
    assert_eq!(fetched(&hub), ["main", "train.csv", "validation.csv"]);
    assert!(desk.metrics("out").last().unwrap()["eval_loss"].is_number());

    let preview = desk.command("data preview --data me/set --eval-data me/set:test");
    let shown = online(preview, &desk, &hub).succeeds();
    assert!(shown.contains("test.csv (the split `test`)") && shown.contains("o learn"), "{shown}");
    assert_eq!(fetched(&hub)[3..], ["main", "main", "test.csv"]);
}

#[test]
fn a_mistyped_path_makes_no_request() {
    let (desk, hub) = (Desk::new(), Server::start(|request| hub_reply(&[], request)));
    for path in ["gone", "gone/train.jsonl", "start/gone"] {
        let preview = desk.command(&format!("data preview --data {path}"));
        online(preview, &desk, &hub).fails(2, &[path, "does not exist"]);
    }
    assert!(hub.requests().is_empty());
}

#[test]
fn a_preview_fetches_no_weights() {
    let desk = Desk::new();
    let config = fs::read_to_string(desk.path("start/config.json")).unwrap();
    let hub = Server::start(move |request| {
        hub_reply(&[("config.json", &config), ("model.safetensors", "weights")], request)
    });
    let preview = desk.command("data preview --model me/tiny --data text.txt --seq-len 8");
    online(preview, &desk, &hub).succeeds();
    assert_eq!(fetched(&hub), ["main", "config.json"]);
}
