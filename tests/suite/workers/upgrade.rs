//! Workers that have read without a `state_topic`, and then get one.

use std::process::Command;

use super::*;

/// The fixture's `data_dir` has read this topic.
const TOPIC: &str = "released";
const SCRIPT: &str = "function fire(point) {
  state.seen = (state.seen ?? 0) + 1;
  if (point.timestamp == 7) emit({ ...point, device: 'root.seen', value: state.seen });
}";

/// Returns the triggers with which the fixture was written: windows, `previous`, a script and an alert.
fn triggers() -> String {
    let on_d0 = "path = 'root.d0'\nsinks = ['out']\nstate.expire_after = '99y'";
    format!(
        "{SUMS}state.expire_after = '99y'
         [triggers.pairs]\n{on_d0}\nselect = 'value + previous'\ninto = 'root.pairs.s'
         [triggers.seen]\n{on_d0}\nscript = 'seen.js'
         [triggers.high]\n{}\nalert.when = 'value > 2'
         [sinks.alerts]\ntype = 'stdout'\n",
        on_d0.replace("'out'", "'alerts'")
    )
}

#[test]
fn a_worker_of_0_1_0_moves_its_state_and_its_backlog_to_the_state_topic() {
    let (kafka, receiver) = (Kafka::shared(), Receiver::start());
    kafka.create(TOPIC, 1);
    let hub = Hub { kafka, topic: TOPIC.into(), partitions: 1 };
    hub.write(0..6);
    hub.kafka.reset_offset(TOPIC, 6);
    let worker = || {
        let worker = Sidecar::new(&hub.config(&receiver.sink(), &triggers()));
        worker.add_script("seen.js", SCRIPT);
        worker
    };
    let mut first = worker();
    let archive = project("tests/fixtures/kafka-worker-0.1.0.tar.gz");
    printed(Command::new("tar").current_dir(first.path("")).arg("-xzf").arg(archive));
    first.start();
    wait_until("a commit", || first.metric("source_commits_total") > 0.0);
    first.kill();

    let mut second = worker().started();
    hub.write(6..8);
    hub.wait_for_commit(8);
    assert_eq!(second.metric("trigger_alerts_firing"), 1.0);
    assert!(!second.log().contains("begin empty"));
    assert!(second.stdout.points().is_empty(), "the alert has not begun again");
    second.stop();

    // The first worker's own state is now older than Kafka's.
    first.start();
    hub.write(8..12);
    hub.wait_for_commit(12);
    let mut expected = Vec::from_iter((1..12).map(|time| format!("root.pairs@{time}={}", 2 * time - 1)));
    expected.extend(["root.d0@0=6", "root.d0@4=22", "root.d0@8=38", "root.seen@7=8.0"].map(String::from));
    expected.sort();
    // The kill can repeat the backlog.
    let mut delivered = described(&receiver.accepted.points());
    delivered.dedup();
    assert_eq!(delivered, expected);
}

#[test]
fn a_partition_whose_state_stayed_on_another_worker_is_reported() {
    let (hub, receiver) = (Hub::new(1), Receiver::start());
    hub.write(0..6);
    hub.kafka.reset_offset(&hub.topic, 6);
    let mut worker = hub.alone(&hub.config(&receiver.sink(), SUMS));
    worker.wait_for_log("so windows and alerts begin empty");
}
