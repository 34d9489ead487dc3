//! Runs the release binary beside a baseline, case by case. Arguments name the groups of cases to run.

#![expect(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a failure ends the run")]

mod backlog;
mod cassandra;
mod counter;
mod disk;
mod distant;
mod history;
mod http;
mod idle;
mod iotdb;
mod kafka;
mod latency;
mod logic;
mod mqtt;
mod outage;
mod peers;
mod plot;
mod report;
mod scale;
mod steady;
mod streams;
#[path = "../../tests/suite/support/mod.rs"]
#[expect(dead_code, unused_imports, reason = "the tests use the rest")]
mod support;
mod workers;

use report::Report;

type Group = (&'static str, fn(&mut Report));

const GROUPS: [Group; 16] = [
    ("mqtt", mqtt::run),
    ("steady", steady::run),
    ("http", http::run),
    ("distant", distant::run),
    ("streams", streams::run),
    ("iotdb", iotdb::run),
    ("history", history::run),
    ("latency", latency::run),
    ("scale", scale::run),
    ("idle", idle::run),
    ("disk", disk::run),
    ("outage", outage::run),
    ("kafka", kafka::run),
    ("workers", workers::run),
    ("cassandra", cassandra::run),
    ("logic", logic::run),
];

fn main() {
    let wanted = Vec::from_iter(std::env::args().skip(1).filter(|argument| !argument.starts_with('-')));
    let names = GROUPS.map(|(name, _)| name);
    assert!(wanted.iter().all(|name| names.contains(&name.as_str())), "the groups are {names:?}");
    let mut report = Report::begin();
    for (name, run) in GROUPS {
        if wanted.is_empty() || wanted.iter().any(|one| one == name) {
            run(&mut report);
        }
    }
    report.print_growth();
    if let Some(path) = std::env::var_os("PLOT") {
        std::fs::write(path, plot::svg(&report.rows)).unwrap();
    }
}
