//! The Kafka sink and source, each beside kcat with the same records and the same broker.

use std::fs::File;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::backlog::{Backlog, run_until};
use crate::report::{Report, Row, Run, Target};
use crate::support::{Kafka, Sidecar};

const PARTITIONS: i32 = 6;

pub fn run(report: &mut Report) {
    let (kafka, [tablets, rows]) = (Kafka::start(), [100, 1].map(Backlog::usual));
    // These runs also warm the broker up.
    let mut reads = Vec::new();
    let ways = ["devices", "measurements", "length", "partitions"];
    report.growth("Kafka sink", ways, |[devices, measurements, length, partitions]| {
        let topic = kafka.topic(PARTITIONS * partitions as i32);
        let backlog = Backlog::small(1, [devices, measurements, length]);
        let written = write(&kafka, &topic, backlog, "changes").1;
        reads.push(read(&kafka, &topic, backlog.points()));
        kafka.delete(&[&topic]);
        written
    });
    report.growth("Kafka source", ways, |_| reads.remove(0));
    for (backlog, format) in [(tablets, "points"), (tablets, "changes"), (rows, "changes")] {
        report.rounds(|| compare(&kafka, backlog, format));
    }
}

/// Publishes a backlog. Returns the sidecar, which has stopped, and its run.
fn write(kafka: &Kafka, topic: &str, backlog: Backlog, format: &str) -> (Sidecar, Run) {
    let mut sidecar =
        backlog.before(&format!("{}format = '{format}'", kafka.sink(topic)), "batch_size = 5000");
    let run = run_until(&mut sidecar, "points_delivered_total", backlog.points());
    (sidecar, run)
}

/// Reads a topic into the journal.
fn read(kafka: &Kafka, topic: &str, points: usize) -> Run {
    let config = format!("journal.keep = ['root']\n{}", kafka.source(topic, "start = 'beginning'"));
    run_until(&mut Sidecar::new(&config), "points_journalled_total", points)
}

fn compare(kafka: &Kafka, backlog: Backlog, format: &str) -> [Row; 2] {
    let ([topic, copy], points) = ([0; 2].map(|_| kafka.topic(PARTITIONS)), backlog.points());
    let (sidecar, written) = write(kafka, &topic, backlog, format);

    let dump = sidecar.path("records");
    let records = kafka.count(&topic, PARTITIONS);
    // With its usual queue, kcat spends most of its time waiting to fetch again.
    let consuming = format!(
        "-C -o beginning -c {records} -X queued.min.messages=10000000 -X queued.max.messages.kbytes=2097151"
    );
    timed(kafka.kcat(&topic, &consuming).args(["-K", "|"]).stdout(File::create(&dump).unwrap()));
    let producing = "-P -K | -z lz4 -X enable.idempotence=true -X partitioner=murmur2_random -l";
    let produced = timed(kafka.kcat(&copy, producing).arg(&dump));
    assert_eq!(kafka.count(&copy, PARTITIONS), records);

    let read = read(kafka, &topic, points);
    let consumed = timed(kafka.kcat(&topic, &consuming).stdout(Stdio::null()));
    kafka.delete(&[&topic, &copy]);
    let one_row = if backlog.rows_a_write == 1 { ", one row a write" } else { "" };
    [("sink", written, produced), ("source", read, consumed)].map(|(part, ours, kcat)| {
        Row::rate(&format!("Kafka {part}, `{format}`{one_row}"), ours, kcat, Target::AtLeast(0.5))
    })
}

fn timed(command: &mut Command) -> Duration {
    rustix::fs::sync();
    let start = Instant::now();
    assert!(command.status().unwrap().success());
    start.elapsed()
}
