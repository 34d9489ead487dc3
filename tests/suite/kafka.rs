//! The Kafka source and sink, with a real broker and kcat at the other end.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rdkafka::admin::AdminOptions;
use rdkafka::{Offset, TopicPartitionList};
use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

pub const QUICK: &str = "start = 'beginning'\nsession_timeout = '3s'";
/// Where Kafka's Java client puts the keys `root.sg.d0` to `root.sg.d9`, among six partitions.
const JAVA_PARTITIONS: [usize; 10] = [2, 1, 5, 3, 5, 1, 4, 2, 5, 1];

pub fn points(device: &str, times: std::ops::Range<i64>) -> String {
    String::from_iter(times.map(|time| {
        format!("{}\n", json!({"device": device, "measurement": "s", "timestamp": time, "value": time}))
    }))
}

pub fn worker(kafka: &Kafka, topic: &str, source: &str, sink: &str, trigger: &str) -> Sidecar {
    Sidecar::new(&Sidecar::route(&kafka.source(topic, source), sink, trigger)).started()
}

#[track_caller]
pub fn wait_for_balance(workers: &[&Sidecar], partitions: usize) {
    let fair_count = (partitions / workers.len()) as f64;
    wait_until("a balanced group", || {
        let held = Vec::from_iter(workers.iter().map(|worker| worker.metric("source_partitions")));
        held.iter().all(|held| *held >= fair_count) && held.iter().sum::<f64>() == partitions as f64
    });
}

#[test]
fn a_wal_reaches_http_through_workers_that_die_and_join_and_offsets_never_go_back() {
    let (kafka, receiver, iotdb) = (Kafka::shared(), Receiver::start(), Iotdb::start(1, ""));
    let (topic, node) = (kafka.topic(6), &iotdb.nodes[0]);
    let _sidecar =
        Sidecar::new(&Sidecar::route(&node.source(), &(kafka.sink(&topic) + "format = 'changes'"), ""))
            .started();
    let mut workers = Vec::from_iter((0..3).map(|_| worker(&kafka, &topic, QUICK, &receiver.sink(), "")));
    wait_for_balance(&Vec::from_iter(&workers), 6);
    let (offsets, is_over) = (kafka.offsets(&topic, 6), Arc::new(AtomicBool::new(false)));
    let mut expected = BTreeSet::new();
    let stop = is_over.clone();
    let watcher = std::thread::spawn(move || {
        let (mut last, mut changes) = (offsets(), 0);
        while !stop.load(SeqCst) {
            let now = offsets();
            assert!(now.iter().zip(&last).all(|(now, last)| now >= last), "{last:?} became {now:?}");
            (changes, last) = (changes + usize::from(now != last), now);
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        changes
    });
    let mut write_until = |is_done: &dyn Fn() -> bool| {
        wait_until("a step under load", || {
            let times = Vec::from_iter((0..20).map(|row| (expected.len() / 15 + row) as i64));
            // Fewer would leave a partition, and so a worker, without any.
            for device in (0..15).map(|number| format!("root.sg.d{number}")) {
                let tablet = json!({"device": device, "timestamps": times, "measurements": ["s"], "data_types": ["INT64"], "values": [times], "is_aligned": false});
                node.insert(&tablet);
                expected.extend(times.iter().map(|time| point(&device, "s", *time, *time)));
            }
            is_done()
        });
    };
    let held =
        |workers: &[Sidecar]| workers.iter().map(|worker| worker.metric("source_partitions")).sum::<f64>();
    write_until(&|| workers.iter().all(|worker| worker.metric("messages_in_total") > 20.0));
    workers[2].kill();
    write_until(&|| held(&workers[..2]) == 6.0);
    workers[2].start();
    write_until(&|| workers[2].metric("messages_in_total") > 20.0);
    workers.push(worker(&kafka, &topic, QUICK, &receiver.sink(), ""));
    write_until(&|| workers[3].metric("messages_in_total") > 20.0);

    wait_until("every point", || BTreeSet::from_iter(receiver.accepted.points()).len() >= expected.len());
    assert!(BTreeSet::from_iter(receiver.accepted.points()) == expected);
    let (offsets, records) = (kafka.offsets(&topic, 6), kafka.records(&topic, "%o").len() as i64);
    wait_until("the last commit", || offsets().iter().map(|offset| offset.max(&0)).sum::<i64>() == records);
    is_over.store(true, SeqCst);
    assert!(watcher.join().unwrap() >= 4);
}

#[test]
fn records_are_keyed_by_device_and_lie_where_java_would_put_them_in_any_compression() {
    let kafka = Kafka::shared();
    for compression in ["none", "gzip", "snappy", "LZ4", "zstd"] {
        let topic = kafka.topic(6);
        let sink = format!(
            "{}compression = '{compression}'\nproperties = {{ linger.ms = 1, 'client.id' = 'x' }}",
            kafka.sink(&topic)
        );
        let sidecar =
            Sidecar::forwarding(&sink, "queue_number = 1\nbatch_size = 200\nlinger = '1h'").started();
        let mut wal = sidecar.wal("root.sg-1");
        for times in [0..10, 10..20] {
            for device in 0..10 {
                wal.write(&format!("root.sg.d{device}"), times.clone());
            }
        }
        sidecar.wait_for_metric("points_delivered_total", 200);
        let expected = (0..10).map(|device| {
            let objects = (0..20).map(|time| {
                format!(
                    r#"{{"device":"root.sg.d{device}","measurement":"s","timestamp":{time},"value":{time}}}"#
                )
            });
            format!("root.sg.d{device} {} [{}]", JAVA_PARTITIONS[device], Vec::from_iter(objects).join(","))
        });
        assert_eq!(BTreeSet::from_iter(kafka.records(&topic, "%k %p %s")), expected.collect());
    }
}

#[test]
fn types_precision_rows_and_deletes_survive_the_hop() {
    let (kafka, (direct, sent), (hopped, arrived)) =
        (Kafka::shared(), Receiver::of_any_json(), Receiver::of_any_json());
    let (topic, changes, on) = (kafka.topic(1), "format = 'changes'\n", "on = ['insert', 'delete']\n");
    let wal = format!(
        "[sources.db]\ntype = 'iotdb_wal'\ndirs = ['{}']\nstart = 'beginning'\nprecision = 'us'",
        fixture("2.0.10", "wal").display()
    );
    let sinks = format!("[sinks.a]\n{}{changes}[sinks.b]\n{}{changes}", direct.sink(), kafka.sink(&topic));
    let sidecar = Sidecar::new(&format!(
        "{wal}\n{sinks}[triggers.all]\npath = 'root'\nsinks = ['a', 'b']\nbatch_size = 7\n{on}"
    ));
    assert!(sidecar.output(&["run", "--once"]).status.success());
    let _worker = worker(&kafka, &topic, QUICK, &(hopped.sink() + changes), on);
    wait_until("every change", || arrived.lock().len() >= sent.lock().len());
    let sorted = |all: &[serde_json::Value]| {
        let mut texts = Vec::from_iter(all.iter().map(ToString::to_string));
        texts.sort();
        texts
    };
    let sent = sent.lock();
    assert!(sorted(&sent) == sorted(&arrived.lock()));
    assert_eq!(sent.iter().filter(|change| change["op"] == "insert").count(), written("2.0.10").len());
    assert!(
        sent.iter().any(|change| change["op"] == "delete")
            && sent.iter().all(|change| change["precision"] == "us")
    );
    assert_eq!(BTreeSet::from_iter(sent.iter().filter_map(|change| change["type"].as_str())).len(), 10);
}

#[test]
fn the_first_run_starts_at_the_end_and_a_restart_where_it_stopped() {
    let (kafka, (receiver, ledger)) = (Kafka::shared(), Receiver::with_ledger());
    let topic = kafka.topic(2);
    kafka.produce(&topic, 0, &points("root.old", 5..9));
    let mut worker = worker(&kafka, &topic, "session_timeout = '3s'", &receiver.sink(), "");
    worker.kill();
    kafka.produce(&topic, 0, &points("root.a", 0..10));
    worker.start();
    for round in 1..4 {
        kafka.produce(&topic, 0, &points("root.a", round * 10..round * 10 + 10));
        ledger.wait_for(round as usize * 10 + 10);
        worker.restart();
    }
    kafka.produce(&topic, 1, &format!("not json\n{}", points("root.b", 0..1)));
    ledger.wait_for(41);
    assert_eq!(ledger.duplicates(), 0);
    worker.wait_for_metric("messages_dead_lettered_total", 1);
    let offsets = kafka.offsets(&topic, 2);
    wait_until("a commit past the malformed record", || offsets() == [44, 2]);
}

#[test]
fn our_defaults_yield_to_properties_that_they_would_contradict() {
    let (kafka, (receiver, ledger)) = (Kafka::shared(), Receiver::with_ledger());
    let topic = kafka.topic(1);
    kafka.produce(&topic, 0, &points("root.a", 0..10));
    let properties = "properties = { 'message.max.bytes' = 10000000, 'reconnect.backoff.ms' = 5000 }";
    let _worker = worker(&kafka, &topic, &format!("{QUICK}\n{properties}"), &receiver.sink(), "");
    ledger.wait_for(10);
    assert_eq!(ledger.distinct(), 10);
}

#[test]
fn a_full_journal_pauses_the_source_which_stays_in_the_group_and_commits_only_what_it_has() {
    let (kafka, receiver) = (Kafka::shared(), Receiver::answering("503"));
    let (topic, count) = (kafka.topic(1), 200_000);
    kafka.produce(&topic, 0, &points("root.a", 0..count));
    let source = kafka.source(&topic, &format!("{QUICK}\nproperties.'max.poll.interval.ms' = 3000"));
    let config = format!(
        "journal.max_size = '512KiB'\n{}",
        Sidecar::route(&source, &receiver.sink(), "batch_size = 2000")
    );
    let (mut worker, offsets) = (Sidecar::new(&config).started(), kafka.offsets(&topic, 1));
    worker.wait_for_some("journal_backlog_bytes");
    let began = std::time::Instant::now();
    wait_until("twice the poll interval", || {
        assert_eq!(
            (worker.metric("source_partitions"), worker.metric("source_reassignments_total")),
            (1.0, 1.0)
        );
        began.elapsed().as_secs() >= 7
    });
    assert!((1..count / 2).contains(&offsets()[0]) && worker.metric("source_lag_messages") > 0.0);
    assert!((offsets()[0] as f64) < worker.metric("messages_in_total"));
    worker.kill();
    receiver.answer(|_| "200");
    worker.start();
    assert_eq!(receiver.accepted.ledger(count as usize).distinct(), count as usize);
    assert_eq!(worker.metric("points_dropped_total"), 0.0);
}

#[test]
fn a_partition_that_leaves_while_paused_is_read_when_it_comes_back() {
    let (kafka, receiver) = (Kafka::shared(), Receiver::answering("503"));
    let topic = kafka.topic(2);
    for partition in 0..2 {
        kafka.produce(&topic, partition, &points(&format!("root.d{partition}"), 0..50_000));
    }
    let route = Sidecar::route(&kafka.source(&topic, QUICK), &receiver.sink(), "batch_size = 2000");
    let full = Sidecar::new(&format!("journal.max_size = '256KiB'\n{route}")).started();
    full.wait_for_some("journal_backlog_bytes");
    let mut other = Sidecar::new(&route).started();
    wait_for_balance(&[&full, &other], 2);
    receiver.answer(|_| "200");
    let distinct = || BTreeSet::from_iter(receiver.accepted.points()).len();
    wait_until("the backlog", || distinct() == 100_000);
    other.stop();
    for partition in 0..2 {
        kafka.produce(&topic, partition, &points(&format!("root.d{partition}"), 50_000..50_001));
    }
    wait_until("both partitions' next records", || distinct() == 100_002);
}

#[test]
fn a_static_member_restarts_without_moving_anything() {
    let (kafka, (receiver, ledger)) = (Kafka::shared(), Receiver::with_ledger());
    let topic = kafka.topic(4);
    let stays = worker(&kafka, &topic, "instance_id = 'a'", &receiver.sink(), "");
    let source = format!("instance_id = 'b'\n{}", kafka.source(&topic, "start = 'beginning'"));
    let mut restarts = Sidecar::new(&Sidecar::route(&source, &receiver.sink(), "")).started();
    wait_for_balance(&[&stays, &restarts], 4);
    let before = stays.metric("source_reassignments_total");
    restarts.stop();
    for partition in 0..4 {
        kafka.produce(&topic, partition, &points(&format!("root.d{partition}"), 0..5));
    }
    ledger.wait_for(10);
    restarts.start();
    ledger.wait_for(20);
    assert_eq!(
        (stays.metric("source_reassignments_total"), restarts.metric("messages_in_total")),
        (before, 10.0)
    );
}

#[test]
fn a_worker_raises_silence_only_for_the_devices_of_its_own_partitions() {
    let (kafka, devices) =
        (Kafka::shared(), Vec::from_iter((0..10).map(|number| format!("root.sg.d{number}"))));
    let topic = kafka.topic(6);
    // The last four never report.
    let trigger = format!("alert = {{ silent_for = '3s', expected = {:?} }}", &devices[6..]);
    let start = || {
        let (receiver, alerts) = Receiver::of_any_json();
        (worker(&kafka, &topic, QUICK, &(receiver.sink() + "format = 'alerts'"), &trigger), alerts)
    };
    let (sidecar, first) = (Sidecar::forwarding(&kafka.sink(&topic), "").started(), start());
    let (mut wal, mut time) = (sidecar.wal("root.sg-1"), 0);
    let mut report_until = |what: &str, is_done: &dyn Fn() -> bool| {
        wait_until(what, || {
            for device in &devices[..6] {
                wal.write(device, time..time + 1);
            }
            time += 1;
            is_done()
        });
    };
    let firing = |alerts: &parking_lot::Mutex<Vec<serde_json::Value>>| {
        let mut firing = BTreeSet::new();
        for alert in alerts.lock().iter() {
            let device = alert["labels"]["device"].as_str().unwrap().to_owned();
            if alert["status"] == "firing" {
                firing.insert(device)
            } else {
                firing.remove(&device)
            };
        }
        firing
    };
    report_until("the expected devices' alerts", &|| firing(&first.1).len() == 4);
    let second = start();
    report_until("partitions to move", &|| second.0.metric("source_partitions") == 3.0);
    let moved = std::time::Instant::now();
    let both = || Vec::from_iter(firing(&first.1).into_iter().chain(firing(&second.1)));
    report_until("the alerts to move", &|| {
        moved.elapsed().as_secs() >= 7 && !firing(&second.1).is_empty() && both().len() == 4
    });
    for (_, alerts) in [&first, &second] {
        assert!(
            alerts
                .lock()
                .iter()
                .all(|alert| devices[6..].iter().any(|device| alert["labels"]["device"] == *device))
        );
    }
    wait_until("each device's alert from one worker", || {
        both().len() == 10 && BTreeSet::from_iter(both()).len() == 10
    });
}

#[test]
fn logins_and_tls_work_and_a_refusal_names_its_cause_and_no_secret() {
    let kafka = Kafka::shared();
    let topic = kafka.topic(1);
    let secure = |password: &str, mechanism: &str| {
        let tls = kafka.certificates.client_settings();
        format!(
            "{}{tls}username = 'app'\npassword = '{password}'\nsasl_mechanism = '{mechanism}'\n",
            Kafka::at(kafka.secure_port)
        )
    };
    let sink = |password| format!("{}topic = '{topic}'", secure(password, "SCRAM-SHA-256"));
    let source = format!("[sources.hub]\n{}topics = ['{topic}']", secure("app-secret", "plain"));
    let worker = Sidecar::new(&Sidecar::route(&source, "type = 'stdout'", "")).started();
    assert!(said(&worker.output(&["check", "--connect"])).contains("source hub: reached"));
    let mut sidecar = Sidecar::forwarding(&sink("hunter2"), "").started();
    sidecar.wal("root.sg-1").write("root.d", 0..3);
    assert!(
        sidecar.wait_for_log("a sink needs fixing")["cause"].as_str().unwrap().contains("authentication")
    );
    let checked = said(&sidecar.output(&["check", "--connect"]));
    assert!(checked.contains("authentication") && !(checked + &sidecar.log()).contains("hunter2"));
    sidecar.reload(&Sidecar::route(Sidecar::WAL_SOURCE, &sink("app-secret"), ""));
    worker.stdout.wait_for(3);

    let untrusting = format!(
        "{}tls = true\nusername = 'app'\npassword = 'app-secret'\ntopic = 't'",
        Kafka::at(kafka.secure_port)
    );
    let checked = said(&Sidecar::forwarding(&untrusting, "").output(&["check", "--connect"]));
    assert!(checked.contains("certificate verify failed"), "{checked}");
}

#[test]
fn a_stream_reads_a_topic_that_is_made_later_and_keeps_each_records_time() {
    let (kafka, topic) = (Kafka::shared(), Kafka::name());
    let sidecar =
        Sidecar::new(&format!("[sinks.bus]\n{}[sinks.out]\ntype = 'stdout'", kafka.sink("unused"))).started();
    sidecar.sql(&format!(
        "CREATE STREAM s (id string, t float) WITH (TYPE = 'kafka', DATASOURCE = '{topic}', KEY = 'id')"
    ));
    sidecar.sql("CREATE TRIGGER t AFTER INSERT ON root.s WITH ('sinks' = 'out')");
    kafka.create(&topic, 1);
    kafka.produce(&topic, 0, r#"{"id":"a","t":1.5}"#);
    let time = kafka.records(&topic, "%T")[0].parse().unwrap();
    assert_eq!(sidecar.stdout.wait_for(1), [point("root.s.a", "t", time, 1.5)]);
    wait_until("the stream to be up", || sidecar.row("SHOW STREAMS", "s")["state"] == "up");
    assert_eq!(sidecar.row("EXPLAIN STREAM s", "topics")["value"], json!([topic]));
    sidecar.sql("DROP TRIGGER t; DROP STREAM s");
}

#[test]
fn an_offset_that_kafka_has_deleted_is_a_counted_gap() {
    let kafka = Kafka::shared();
    let topic = kafka.topic(1);
    let mut worker = worker(&kafka, &topic, QUICK, "type = 'stdout'", "");
    kafka.produce(&topic, 0, &points("root.a", 0..1));
    worker.stdout.wait_for(1);
    assert_eq!(worker.metric("gaps_total"), 0.0);
    worker.stop();
    kafka.produce(&topic, 0, &points("root.a", 1..5));
    let mut until = TopicPartitionList::new();
    until.add_partition_offset(&topic, 0, Offset::Offset(3)).unwrap();
    block_on(kafka.admin().delete_records(&until, &AdminOptions::new())).unwrap();
    worker.start();
    worker.stdout.wait_for(3);
    assert_eq!(worker.stdout.times(), [0, 3, 4]);
    worker.wait_for_metric("gaps_total reason=offset_reset", 1);
}

#[test]
fn a_point_that_the_broker_finds_too_large_is_dead_lettered_alone() {
    let kafka = Kafka::shared();
    let topic = kafka.topic(1);
    let sidecar =
        Sidecar::forwarding(&(kafka.sink(&topic) + "max_message_size = '4MB'\ncompression = 'none'"), "")
            .started();
    let mut wal = sidecar.wal("root.sg-1");
    for (time, len) in [(0, 1), (1, 2 << 20), (2, 5 << 20), (3, 1)] {
        wal.write_text("root.d", time..time + 1, &"x".repeat(len));
    }
    sidecar.wait_for_metric("points_delivered_total", 2);
    assert_eq!((sidecar.metric("points_dead_lettered_total"), kafka.records(&topic, "%k").len()), (2.0, 2));
}

#[test]
fn both_ends_outlast_a_broker_that_is_killed() {
    let (mut kafka, (receiver, ledger)) = (Kafka::start(), Receiver::with_ledger());
    let topic = kafka.topic(3);
    let (sidecar, worker) = (
        Sidecar::forwarding(&kafka.sink(&topic), "").started(),
        worker(&kafka, &topic, "", &receiver.sink(), ""),
    );
    let mut wal = sidecar.wal("root.sg-1");
    let mut write = |round: i64| {
        for device in 0..10 {
            wal.write(&format!("root.sg.d{device}"), round * 5000..(round + 1) * 5000);
        }
    };
    write(0);
    worker.wait_for_some("points_delivered_total");
    write(1);
    kafka.restart(Signal::KILL);
    write(2);
    ledger.wait_for(150_000);
    worker.wait_for_metric("source_up", 1);
}
