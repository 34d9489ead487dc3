//! What a partition takes along when it moves.

use std::collections::BTreeSet;

use rustix::process::Signal;

use super::*;

#[test]
fn a_clean_hand_over_repeats_nothing_and_keeps_each_device_s_order() {
    let (hub, sums, (plain, ledger)) = (Hub::new(4), Receiver::start(), Receiver::with_ledger());
    let more =
        format!("[sinks.sums]\n{}[triggers.sums]\npath = 'root'\nsinks = ['sums']\n{SUMS}", sums.sink());
    let config = hub.config(&plain.sink(), &more);
    let mut first = hub.alone(&config);
    let mut written = 0;
    let mut write_until = |what: &str, is_done: &mut dyn FnMut() -> bool| {
        wait_until(what, || {
            hub.write(written..written + 3);
            written += 3;
            is_done()
        });
    };
    write_until("a first commit", &mut || first.metric("source_commits_total") > 1.0);
    let second = Sidecar::new(&config).started();
    write_until("a move", &mut || second.metric("points_delivered_total trigger=sums") > 0.0);
    first.process().signal(Signal::TERM);
    write_until("the rest to move", &mut || second.metric("source_partitions") == 4.0);
    hub.wait_for_commit(written);
    assert_eq!((ledger.distinct(), ledger.duplicates()), (4 * written as usize, 0));
    let expected = (0..4).flat_map(|device| {
        (0..written / 4)
            .map(move |window| point(&format!("root.d{device}"), "s", 4 * window, 16 * window + 6))
    });
    assert_same_points(&sums.accepted.points(), &Vec::from_iter(expected));
    second.assert_metrics_add_up();
}

/// Writes 60,000 points to each partition, which take several megabytes of the journal.
fn write_backlog(hub: &Hub) -> usize {
    for partition in 0..hub.partitions {
        let point = |time| json!({"device": format!("root.d{partition}"), "measurement": "s", "timestamp": time, "value": "x".repeat(100)});
        let record = |number| {
            format!("{}\n", serde_json::Value::from_iter((100 * number..100 * number + 100).map(point)))
        };
        hub.kafka.produce(&hub.topic, partition, &String::from_iter((0..600).map(record)));
    }
    60_000 * hub.partitions as usize
}

#[test]
fn a_worker_that_is_behind_leaves_its_backlog_in_kafka_and_hands_over_cleanly() {
    let (hub, receiver, ledger) = (Hub::new(2), Receiver::unrecorded(), Ledger::default());
    let answer_after = |millis| {
        let ledger = ledger.clone();
        receiver.answer(move |request| {
            std::thread::sleep(std::time::Duration::from_millis(millis));
            ledger.enter(&request.body);
            "200"
        });
    };
    answer_after(100);
    let points = write_backlog(&hub);
    let config = format!("shutdown_timeout = '1m'\n{}", hub.config(&receiver.sink(), "batch_size = 1000"));
    let mut first = hub.alone(&config);
    wait_until("some points", || ledger.distinct() > points / 4);
    first.stop();
    assert!(ledger.distinct() < points, "all was read ahead");
    answer_after(0);
    let _second = hub.alone(&config);
    ledger.wait_for(points);
    assert_eq!(ledger.duplicates(), 0);
}

#[test]
fn a_sink_that_hangs_is_left_behind() {
    let (hub, (live, ledger), gate) =
        (Hub::new(1), Receiver::with_ledger(), Gate::to(Receiver::start().port));
    gate.valve.shut();
    let more = format!("[sinks.live]\n{}[triggers.live]\npath = 'root'\nsinks = ['live']", live.sink());
    let _worker = hub.alone(&hub.config(&(Receiver::sink_at(gate.port) + "timeout = '10m'"), &more));
    ledger.wait_for(write_backlog(&hub));
}

#[test]
fn a_dead_sink_holds_the_offset_and_no_other_sink_and_its_points_outlive_the_worker() {
    let (hub, dead, live) = (Hub::new(2), Receiver::start(), Receiver::start());
    let more = format!("{SUMS}[sinks.live]\n{}[triggers.live]\npath = 'root'\nsinks = ['live']", live.sink());
    let config = hub.config(&dead.sink(), &more);
    let mut first = hub.alone(&config);
    hub.write(0..2);
    hub.wait_for_commit(2);
    dead.answer(|_| "503");
    hub.write(2..6);
    first.wait_for_some("points_retried_total");
    hub.write(6..9);
    live.accepted.wait_for(18);
    assert!(hub.offsets().iter().all(|offset| *offset < 4));
    first.wait_for_some("source_uncommitted_messages");
    first.kill();
    dead.answer(|_| "200");
    let _second = hub.alone(&config);
    hub.wait_for_commit(9);
    assert_eq!(
        described(&dead.accepted.points()),
        ["root.d0@0=6", "root.d0@4=22", "root.d1@0=6", "root.d1@4=22"]
    );
}

#[test]
fn a_worker_that_wakes_after_its_session_neither_delivers_nor_commits() {
    let (hub, old, new) = (Hub::new(1), Receiver::answering("503"), Receiver::start());
    let mut frozen = hub.alone(&hub.config(&old.sink(), SUMS));
    hub.write(0..5);
    frozen.wait_for_some("points_retried_total");
    frozen.process().signal(Signal::STOP);
    let mut second = hub.alone(&hub.config(&new.sink(), SUMS));
    hub.write(5..10);
    hub.wait_for_commit(10);
    second.stop();
    old.answer(|_| "200");
    frozen.process().signal(Signal::CONT);
    hub.write(10..12);
    hub.wait_for_commit(12);
    assert_eq!(described(&new.accepted.points()), ["root.d0@0=6", "root.d0@4=22"]);
    assert_eq!(described(&old.accepted.points()), ["root.d0@8=38"]);
    assert_eq!(frozen.metric("points_handed_over_total"), 1.0);
}

#[test]
fn alertmanager_shows_one_unbroken_alert_across_moves() {
    let (hub, alertmanager, (chat, told)) = (Hub::new(2), Alertmanager::start(), Receiver::of_any_json());
    let config = format!(
        "{}[sinks.pager]\ntype = 'alertmanager'\nendpoints = ['http://127.0.0.1:{}']\nrepeat = '1s'
[sinks.chat]\n{}format = 'alerts'\n[triggers.hot]\npath = 'root'\nsinks = ['pager', 'chat']\nalert.when = 'value < 10'",
        hub.source(),
        alertmanager.port,
        chat.sink()
    );
    let mut first = hub.alone(&config);
    hub.write(0..1);
    let identities = |alerts: &[serde_json::Value]| {
        BTreeSet::from_iter(
            alerts.iter().map(|alert| format!("{} {}", alert["fingerprint"], alert["startsAt"])),
        )
    };
    let fired = identities(&alertmanager.wait_for(2));
    hub.wait_for_commit(1);
    // Each look checks the alerts. The wait ends once their owners have posted both of them twice more.
    let watch_until = |is_done: &dyn Fn() -> bool| {
        let mut posts = BTreeSet::new();
        wait_until("the new owner's repeats", || {
            let (is_done, alerts) = (is_done(), alertmanager.alerts());
            assert_eq!(identities(&alerts), fired);
            let updates =
                alerts.iter().map(|alert| format!("{} {}", alert["fingerprint"], alert["updatedAt"]));
            posts.extend(updates.filter(|_| is_done));
            posts.len() >= 6
        });
    };
    let mut second = Sidecar::new(&config).started();
    watch_until(&|| second.metric("source_partitions") == 1.0);
    first.stop();
    watch_until(&|| second.metric("source_partitions") == 2.0);
    second.kill();
    let third = Sidecar::new(&config).started();
    watch_until(&|| third.metric("source_partitions") == 2.0);
    hub.write(10..11);
    alertmanager.wait_for(0);
    hub.wait_for_commit(2);
    let statuses = Vec::from_iter(told.lock().iter().map(|alert| alert["status"].clone()));
    assert_eq!(statuses, ["firing", "firing", "resolved", "resolved"]);
}

#[test]
fn a_device_that_was_silent_before_a_move_is_reported_and_a_script_s_timer_goes_off() {
    let (hub, (receiver, alerts), timers) = (Hub::new(1), Receiver::of_any_json(), Receiver::start());
    let more = format!(
        "alert.silent_for = '8s'\n[sinks.timers]\n{}[triggers.timed]\npath = 'root'\nscript = 't.js'\nsinks = ['timers']",
        timers.sink()
    );
    let start = || {
        let worker = Sidecar::new(&hub.config(&(receiver.sink() + "format = 'alerts'"), &more));
        worker.add_script(
            "t.js",
            "function fire(point) { state.count = (state.count ?? 0) + 1; setTimer(point.device, '8s'); }
             function onTimer(device) { emit({ device, measurement: 'count', timestamp: 0, value: state.count }); }",
        );
        worker.started()
    };
    let mut first = start();
    hub.write(0..3);
    hub.wait_for_commit(3);
    first.kill();
    let second = start();
    assert_eq!(described(&timers.accepted.wait_for(1)), ["root.d0@0=3.0"]);
    second.wait_for_metric("points_delivered_total trigger=all", 1);
    assert_eq!(alerts.lock()[0]["labels"]["device"], "root.d0");
}

#[test]
fn dead_letters_move_with_their_partition_until_they_are_resent() {
    let (hub, receiver) = (Hub::new(1), Receiver::start());
    receiver.answer(|request| if request.has("1}") { "400" } else { "200" });
    let config = hub.config(&receiver.sink(), "");
    let mut first = hub.alone(&config);
    hub.write(0..3);
    hub.kafka.produce(&hub.topic, 0, "no JSON\n");
    hub.wait_for_commit(4);
    first.kill();
    let mut second = hub.alone(&config);
    assert_eq!(second.metric("dead_letters"), 2.0);
    receiver.answer(|_| "200");
    second.succeeds(&["dead-letters", "resend", "--sink", "out"]);
    assert_eq!(receiver.accepted.times(), [0, 2, 1]);
    second.stop();
    // The first worker's own copies must not come back beside those in Kafka.
    first.start();
    first.wait_for_metric("source_partitions", 1);
    let letters = first.json(&["dead-letters", "list"]);
    let [letter] = &letters["letters"].as_array().unwrap()[..] else { panic!("{letters}") };
    assert!(first.succeeds(&["dead-letters", "show", &letter["id"].to_string()]).contains("no JSON"));
}

#[test]
fn sparkplug_s_aliases_move() {
    let (hub, receiver) = (Hub::new(1), Receiver::start());
    let stream = hub.source().replace("sources.hub", "streams.s").replace("topics =", "datasource =");
    let config = Sidecar::route(&(stream + "format = 'sparkplug'"), &receiver.sink(), "");
    let send = |kind: &str, payload: &str| {
        let code = format!(
            "import confluent_kafka\nfrom pysparkplug._protobuf import Metric, Payload
producer = confluent_kafka.Producer({{'bootstrap.servers': f'127.0.0.1:{{PORT}}'}})
producer.produce('{}', Payload({payload}).SerializeToString(), 'spBv1.0/g/{kind}/n')\nproducer.flush()",
            hub.topic
        );
        printed(&mut python(hub.kafka.port, &code));
    };
    let mut first = hub.alone(&config);
    send(
        "NBIRTH",
        "timestamp=1767225600000, seq=0, metrics=[Metric(name='flow', alias=7, datatype=4, long_value=1)]",
    );
    hub.wait_for_commit(1);
    first.kill();
    let _second = hub.alone(&config);
    send("NDATA", "timestamp=1767225600001, seq=1, metrics=[Metric(alias=7, long_value=2)]");
    hub.wait_for_commit(2);
    assert_eq!(receiver.accepted.points().last(), Some(&point("root.s.g.n", "flow", 1_767_225_600_001, 2)));
}

#[test]
fn a_before_trigger_s_state_moves_with_that_of_the_triggers_after_it() {
    let (hub, stored, sums) = (Hub::new(1), Receiver::start(), Receiver::start());
    let more = format!(
        "{SUMS}[sinks.db]\n{}[triggers.steps]\npath = 'root'\nevent = 'before'\nselect = 'value + coalesce(previous.value, 0)'",
        stored.sink()
    );
    let config = Sidecar::route(&(hub.source() + "store = 'db'"), &sums.sink(), &more);
    let mut first = hub.alone(&config);
    hub.write(0..3);
    hub.wait_for_commit(3);
    first.kill();
    let _second = hub.alone(&config);
    hub.write(3..4);
    hub.wait_for_commit(4);
    assert_eq!(
        described(&stored.accepted.points()),
        ["root.d0@0=0", "root.d0@1=1", "root.d0@2=3", "root.d0@3=5"]
    );
    assert_eq!(described(&sums.accepted.points()), ["root.d0@0=9"]);
}

#[test]
fn a_sink_s_key_depth_keeps_a_group_together_and_a_split_group_is_reported() {
    let (hub, receiver) = (Hub::new(6), Receiver::start());
    let trigger = "group_by = ['node(1)']\nalert.when = 'value < 0'\ninto = 'root.alerts.{{.node1}}'";
    let worker = hub.alone(&hub.config(&receiver.sink(), trigger));
    let sidecar = Sidecar::forwarding(&(hub.kafka.sink(&hub.topic) + "key_depth = 1"), "").started();
    let mut wal = sidecar.wal("root.sg-1");
    for device in 0..10 {
        wal.write(&format!("root.line.d{device}"), 0..1);
    }
    worker.wait_for_metric("points_in_total", 10);
    let places = BTreeSet::from_iter(hub.kafka.records(&hub.topic, "%k %p"));
    let [place] = &Vec::from_iter(&places)[..] else { panic!("{places:?}") };
    let partition: i32 = place.strip_prefix("root.line ").unwrap().parse().unwrap();
    assert!(!worker.get("/metrics").1.contains("split_group"));
    hub.write_point((partition + 1) % 6, "root.line.stray", "s", 1, 1);
    wait_until("the warning", || worker.get("/metrics").1.contains("split_group"));
}
