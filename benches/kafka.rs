//! The Kafka sink and source, each beside kcat with the same records and the same broker.

#![expect(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a failure ends the run")]

mod backlog;

use std::fs::File;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use backlog::support::{Kafka, Sidecar};
use backlog::{Backlog, Comparison, run_until};

const PARTITIONS: i32 = 6;

fn main() {
    let kafka = Kafka::start();
    Comparison::heading("kcat");
    // The first round warms the broker up.
    for (is_shown, format, rows, share) in [
        (false, "points", 1, 4),
        (true, "points", 100, 2),
        (true, "changes", 100, 2),
        (true, "changes", 1, 4),
    ] {
        let usual = Backlog::usual(rows);
        let backlog = Backlog { length: usual.length / share, ..usual };
        for comparison in compare(&kafka, backlog, format) {
            is_shown.then(|| comparison.print());
        }
    }
}

fn compare(kafka: &Kafka, backlog: Backlog, format: &str) -> [Comparison; 2] {
    let ([topic, copy], points) = ([0; 2].map(|_| kafka.topic(PARTITIONS)), backlog.points());
    let mut sidecar =
        Sidecar::forwarding(&format!("{}format = '{format}'", kafka.sink(&topic)), "batch_size = 5000");
    backlog.write(&sidecar);
    let written = run_until(&mut sidecar, "points_delivered_total", points);

    let dump = sidecar.path("records");
    timed(kafka.kcat(&topic, "-C -e -K |").stdout(File::create(&dump).unwrap()));
    let records = kafka.records(&topic, "%o").len();
    let producing = "-P -K | -z lz4 -X enable.idempotence=true -X partitioner=murmur2_random -l";
    let produced = timed(kafka.kcat(&copy, producing).arg(&dump));
    assert_eq!(kafka.records(&copy, "%o").len(), records);

    let read = run_until(
        &mut Sidecar::new(&format!(
            "journal.keep = ['root']\n{}",
            kafka.source(&topic, "start = 'beginning'")
        )),
        "points_journalled_total",
        points,
    );
    // With its usual queue, kcat spends most of its time waiting to fetch again.
    let consuming = format!(
        "-C -o beginning -c {records} -X queued.min.messages=10000000 -X queued.max.messages.kbytes=2097151"
    );
    let consumed = timed(kafka.kcat(&topic, &consuming).stdout(Stdio::null()));
    let case = |part| format!("{part}, `{format}`, {} points a record", points / records);
    [
        Comparison { case: case("Sink"), points, run: written, bare: produced },
        Comparison { case: case("Source"), points, run: read, bare: consumed },
    ]
}

fn timed(command: &mut Command) -> Duration {
    let start = Instant::now();
    assert!(command.status().unwrap().success());
    start.elapsed()
}
