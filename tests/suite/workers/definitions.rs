//! Workers whose configurations change, or differ.

use std::collections::BTreeMap;

use super::*;

/// Returns the keys that compaction would leave in the state topic.
fn live_keys(hub: &Hub) -> Vec<String> {
    let records = hub.kafka.records(&hub.state_topic(), "%S %k");
    let lens = BTreeMap::from_iter(
        records.iter().filter_map(|record| record.split_once(' ')).map(|(len, key)| (key, len)),
    );
    lens.into_iter().filter(|(_, len)| *len != "-1").map(|(key, _)| key.into()).collect()
}

#[test]
fn a_worker_with_other_definitions_keeps_what_fits_and_removes_a_dropped_trigger_s_state() {
    let (hub, receiver) = (Hub::new(1), Receiver::start());
    let trigger = |name: &str, more: &str| {
        format!("[triggers.{name}]\npath = 'root'\nsinks = ['out']\ninto = 'root.{name}.s'\n{more}")
    };
    let before = [SUMS, &trigger("resized", SUMS), &trigger("dropped", SUMS)].concat();
    let mut first = hub.alone(&hub.config(&receiver.sink(), &before));
    hub.write(0..3);
    hub.wait_for_commit(3);
    assert!(live_keys(&hub).iter().any(|key| key.contains("dropped")));
    first.stop();
    let after = [SUMS, "where = 'value != 3'\n", &trigger("resized", &SUMS.replace('4', "2"))].concat();
    let second = hub.alone(&hub.config(&receiver.sink(), &after));
    hub.write(3..5);
    hub.wait_for_commit(5);
    assert_eq!(described(&receiver.accepted.points()), ["root.d0@0=7", "root.resized@3=7"]);
    assert!(!live_keys(&hub).iter().any(|key| key.contains("dropped")));
    assert!(second.sql("STOP TRIGGER resized").contains("this worker only"));
}

#[test]
fn a_reload_keeps_the_state_and_a_trigger_that_it_adds_has_its_state_in_kafka() {
    let (hub, receiver) = (Hub::new(1), Receiver::start());
    let mut first = hub.alone(&hub.config(&receiver.sink(), SUMS));
    hub.write(0..2);
    hub.wait_for_commit(2);
    let more = format!(
        "{SUMS}where = 'value >= 0'\n[triggers.added]\npath = 'root'\nsinks = ['out']\ninto = 'root.added.s'\n{SUMS}"
    );
    let config = hub.config(&receiver.sink(), &more);
    first.reload(&config);
    hub.write(2..3);
    hub.wait_for_commit(3);
    first.kill();
    let _second = hub.alone(&config);
    hub.write(3..6);
    hub.wait_for_commit(6);
    assert_eq!(described(&receiver.accepted.points()), ["root.added@2=14", "root.d0@0=6"]);
}

#[test]
fn a_sink_that_is_renamed_while_it_is_down_gets_its_backlog() {
    let (hub, receiver) = (Hub::new(1), Receiver::answering("503"));
    let mut worker = hub.alone(&hub.config(&receiver.sink(), ""));
    hub.write(0..3);
    worker.wait_for_some("points_retried_total");
    let mended = Receiver::start();
    worker
        .reload(&hub.config(&mended.sink(), "").replace("sinks.out", "sinks.new").replace("'out'", "'new'"));
    hub.wait_for_commit(3);
    assert_eq!(mended.accepted.times(), [0, 1, 2]);
}

#[test]
fn a_changed_script_keeps_its_state_and_its_text_is_not_in_kafka() {
    let (hub, receiver) = (Hub::new(1), Receiver::start());
    for (step, times) in [(1, 0..2), (10, 2..3)] {
        let mut worker =
            Sidecar::new(&hub.config(&receiver.sink(), "script = 's.js'\nwith.api_token = 'hunter3'"));
        let script = format!(
            "const token = 'hunter2';
             function fire(point) {{
               state['long'.repeat(300000)] = 1;
               emit({{ ...point, value: state.sum = (state.sum ?? 0) + {step} }});
             }}"
        );
        worker.add_script("s.js", &script);
        worker.start();
        hub.write(times.clone());
        hub.wait_for_commit(times.end);
        worker.wait_for_log("will not move with its partition");
        worker.stop();
    }
    assert_eq!(described(&receiver.accepted.points()), ["root.d0@0=1.0", "root.d0@1=2.0", "root.d0@2=12.0"]);
    let stored = hub.kafka.records(&hub.state_topic(), "%s").concat();
    assert!(stored.contains("s.js") && !stored.contains("hunter"), "{stored}");
}

#[test]
fn the_newer_local_state_wins_when_the_state_topic_is_turned_on_again() {
    let (hub, receiver) = (Hub::new(1), Receiver::start());
    let with = hub.config(&receiver.sink(), SUMS);
    let without = Sidecar::route(&hub.kafka.source(&hub.topic, QUICK), &receiver.sink(), SUMS);
    let mut worker = Sidecar::new(&with);
    for (config, times) in [(&with, 0..1), (&without, 1..3), (&with, 3..4), (&with, 4..5)] {
        worker.configure(config);
        worker.start();
        hub.write(times.clone());
        hub.wait_for_commit(times.end);
        worker.stop();
    }
    assert_eq!(described(&receiver.accepted.points()), ["root.d0@1=10"]);
}

#[test]
fn a_reset_of_the_offsets_does_not_bring_back_the_state_from_before_the_state_topic() {
    let (hub, receiver) = (Hub::new(1), Receiver::start());
    let mut worker = hub.alone(&Sidecar::route(&hub.kafka.source(&hub.topic, QUICK), &receiver.sink(), SUMS));
    hub.write(0..3);
    hub.wait_for_commit(3);
    worker.stop();
    worker.configure(&hub.config(&receiver.sink(), SUMS));
    worker.start();
    hub.write(3..5);
    hub.wait_for_commit(5);
    worker.stop();

    hub.kafka.delete(&[&hub.state_topic()]);
    hub.kafka.reset_offset(&hub.topic, 5);
    worker.start();
    hub.write(5..9);
    hub.wait_for_commit(9);
    assert_eq!(described(&receiver.accepted.points()), ["root.d0@0=6", "root.d0@5=26"]);
}

#[test]
fn a_worker_turns_the_state_topic_on_without_losing_its_state_or_its_backlog() {
    for by_reload in [false, true] {
        let (hub, receiver) = (Hub::new(2), Receiver::answering("503"));
        let mut first =
            hub.alone(&Sidecar::route(&hub.kafka.source(&hub.topic, QUICK), &receiver.sink(), SUMS));
        hub.write(0..6);
        hub.wait_for_commit(6);
        let config = hub.config(&receiver.sink(), SUMS);
        if by_reload {
            first.reload(&config);
        } else {
            first.kill();
            first.configure(&config);
            first.start();
        }
        receiver.answer(|_| "200");
        wait_until("a commit", || first.metric("source_commits_total") > 0.0);
        first.kill();
        let _second = hub.alone(&config);
        hub.write(6..8);
        hub.wait_for_commit(8);
        assert_eq!(
            described(&receiver.accepted.points()),
            ["root.d0@0=6", "root.d0@4=22", "root.d1@0=6", "root.d1@4=22"]
        );
    }
}
