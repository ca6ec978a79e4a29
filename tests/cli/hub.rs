//! Runs whose model comes from a stand-in for the Hub.

#[allow(dead_code, reason = "the library's tests use the rest")]
#[path = "../../src/hub/mock.rs"]
mod mock;

use std::fs;

use mock::{Server, hub_reply};

use crate::support::{Desk, Outcome};

#[test]
fn four_ranks_on_one_machine_ask_the_hub_once() {
    let desk = Desk::new();
    let config = fs::read_to_string(desk.path("start/config.json")).unwrap();
    let hub = Server::start(move |request| hub_reply(&[("config.json", &config)], request));
    let mut train = desk.train("--model me/tiny --nproc 4 --steps 1");
    train.env("HF_HUB_OFFLINE", "0").env("HF_ENDPOINT", &hub.url).env("no_proxy", "127.0.0.1");
    train
        .env("HF_HUB_CACHE", desk.path("hub"))
        .env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        .succeeds();
    let methods: Vec<_> = hub.requests().into_iter().map(|request| request.method).collect();
    // The list of files, and then the config.
    assert_eq!(methods, ["GET", "HEAD", "GET"]);
}
