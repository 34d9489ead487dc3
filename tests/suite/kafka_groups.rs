//! Where Kafka's groups, transactions and batches differ from what a client would assume.

use std::time::Duration;

use rdkafka::admin::AdminOptions;
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use rdkafka::{Offset, TopicPartitionList};

use crate::kafka::{QUICK, points, worker};
use crate::support::*;

const TIMEOUT: Duration = Duration::from_secs(60);
const STDOUT: &str = "type = 'stdout'";

fn delete_records_before(kafka: &Kafka, topic: &str, offset: i64) {
    let mut ends = TopicPartitionList::new();
    ends.add_partition_offset(topic, 0, Offset::Offset(offset)).unwrap();
    block_on(kafka.admin().delete_records(&ends, &AdminOptions::new())).unwrap();
}

fn delete_group(kafka: &Kafka, group: &str) {
    wait_until("the group to be empty", || {
        block_on(kafka.admin().delete_groups(&[group], &AdminOptions::new())).unwrap()[0].is_ok()
    });
}

#[test]
fn forgotten_offsets_are_a_gap_only_if_unread_records_are_gone() {
    let kafka = Kafka::shared();
    let topic = kafka.topic(1);
    kafka.produce(&topic, 0, &points("root.d", 0..5));
    let mut sidecar = worker(&kafka, &topic, QUICK, STDOUT, "");
    sidecar.stdout.wait_for(5);
    for (written, deleted, gaps) in [(5..10, 5, 0.0), (10..15, 12, 1.0)] {
        sidecar.stop();
        kafka.produce(&topic, 0, &points("root.d", written.clone()));
        delete_records_before(&kafka, &topic, deleted);
        delete_group(&kafka, &topic);
        sidecar.start();
        wait_until("the last record", || sidecar.stdout.times().contains(&(written.end - 1)));
        assert_eq!(sidecar.metric("gaps_total"), gaps);
    }
    assert_eq!(sidecar.wait_for_log("gap: Kafka has forgotten")["records"], 2);
}

#[test]
fn a_static_member_whose_topics_change_is_not_fenced_and_begins_them_at_the_end() {
    let kafka = Kafka::shared();
    let (first, second) = (kafka.topic(1), kafka.topic(1));
    let source = kafka.source(&first, "instance_id = 'a'\nsession_timeout = '5m'");
    let mut sidecar = Sidecar::new(&Sidecar::route(&source, STDOUT, "")).started();
    sidecar.wait_for_metric("source_partitions", 1);
    sidecar.stop();
    kafka.produce(&second, 0, &points("root.old", 0..1));
    let both = source.replace(&format!("['{first}']"), &format!("['{first}', '{second}']"));
    sidecar.configure(&Sidecar::route(&both, STDOUT, ""));
    sidecar.start();
    kafka.produce(&first, 0, &points("root.first", 1..2));
    kafka.produce(&second, 0, &points("root.second", 2..3));
    assert_same_points(
        &sidecar.stdout.wait_for(2),
        &[point("root.first", "s", 1, 1), point("root.second", "s", 2, 2)],
    );

    sidecar.stop();
    let third = kafka.topic(1);
    sidecar.configure(&Sidecar::route(
        &source.replace(&format!("['{first}']"), &format!("['{third}']")),
        STDOUT,
        "",
    ));
    sidecar.start();
    kafka.produce(&third, 0, &points("root.third", 3..4));
    assert_eq!(sidecar.stdout.wait_for(3)[2].device, "root.third");
}

#[test]
fn a_source_that_the_group_refuses_is_down_and_says_why() {
    let kafka = Kafka::shared();
    // The broker allows 30 minutes.
    let sidecar = worker(&kafka, &kafka.topic(1), "session_timeout = '1h'", STDOUT, "");
    sidecar.wait_for_metric("source_up", 0);
    assert!(sidecar.api("status", &[], &serde_json::Value::Null).1.contains("Invalid session timeout"));
}

#[test]
fn a_stream_without_a_key_tells_when_its_records_have_different_keys() {
    let kafka = Kafka::shared();
    let topic = kafka.topic(1);
    let feeder = Sidecar::forwarding(&kafka.sink(&topic), "queue_number = 1").started();
    let stream = format!("[streams.s]\n{}datasource = '{topic}'\nstart = 'beginning'", Kafka::at(kafka.port));
    let mut sidecar = Sidecar::new(&Sidecar::route(&stream, "type = 'stdout'", "")).started();
    let mut wal = feeder.wal("root.sg-1");
    for device in ["root.a", "root.b"] {
        wal.write(device, 0..1);
    }
    sidecar.wait_for_log("its records' keys differ");
}

#[test]
fn a_group_that_the_brokers_run_is_read() {
    let kafka = Kafka::shared();
    let topic = kafka.topic(1);
    kafka.produce(&topic, 0, &points("root.d", 0..3));
    let source = "start = 'beginning'\nproperties = { 'group.protocol' = 'consumer' }";
    assert_eq!(worker(&kafka, &topic, source, STDOUT, "").stdout.wait_for(3).len(), 3);
}

#[test]
fn the_offset_passes_a_transaction_s_marker_so_an_emptied_partition_is_no_gap() {
    let kafka = Kafka::shared();
    let topic = kafka.topic(1);
    let producer: FutureProducer = kafka.config().set("transactional.id", &topic).create().unwrap();
    producer.init_transactions(TIMEOUT).and_then(|()| producer.begin_transaction()).unwrap();
    let payload = points("root.d", 0..1);
    block_on(producer.send(FutureRecord::to(&topic).key("k").payload(&payload), TIMEOUT)).unwrap();
    producer.commit_transaction(TIMEOUT).unwrap();
    let (mut sidecar, offsets) = (worker(&kafka, &topic, QUICK, STDOUT, ""), kafka.offsets(&topic, 1));
    wait_until("the offset after the marker", || offsets() == [2]);
    sidecar.stop();
    delete_records_before(&kafka, &topic, 2);
    kafka.produce(&topic, 0, &points("root.d", 1..2));
    sidecar.start();
    sidecar.stdout.wait_for(2);
    assert_eq!(sidecar.metric("gaps_total"), 0.0);
}

#[test]
fn a_point_is_not_blamed_for_a_batch_that_is_too_large() {
    let (kafka, topic) = (Kafka::shared(), Kafka::name());
    kafka.create_with(&topic, 1, &[("max.message.bytes", "20000")]);
    let sink = kafka.sink(&topic) + "compression = 'none'\nproperties = { linger.ms = 200 }";
    let sidecar = Sidecar::forwarding(&sink, "batch_size = 1").started();
    let mut wal = sidecar.wal("root.sg-1");
    for device in 0..8 {
        wal.write_text(&format!("root.d{device}"), 0..1, &"x".repeat(12_000));
    }
    wal.write_text("root.large", 0..1, &"x".repeat(30_000));
    wait_until("all points to be settled", || {
        sidecar.metric("points_delivered_total") + sidecar.metric("points_dead_lettered_total") == 9.0
    });
    assert_eq!(sidecar.metric("points_dead_lettered_total"), 1.0);
}
