//! The Cassandra sink and source, each beside the bare driver with the same rows and the same node.

#![expect(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a failure ends the run")]

mod backlog;

use std::time::{Duration, Instant};

use backlog::support::{Cassandra, Sidecar, block_on};
use backlog::{Backlog, Comparison, run_until};
use futures_util::{StreamExt, TryStreamExt, stream};
use scylla::value::CqlTimestamp;

/// As many as the sink has with a trigger's usual queues and batches.
const IN_FLIGHT: usize = 400;

fn main() {
    let (node, usual) = (Cassandra::start(""), Backlog::usual(100));
    let backlog = Backlog { length: usual.length.div_ceil(5000) * 100, ..usual };
    let points = backlog.points();
    for (table, options) in [("warm", ""), ("bare", ""), ("ours", ""), ("logged", "WITH cdc = true")] {
        let columns = "device text, measurement text, at timestamp, value double, PRIMARY KEY ((device, measurement), at)";
        node.cql(&format!("CREATE TABLE ks.{table} ({columns}) {options}"));
    }
    Comparison::heading("Driver");
    insert(&node, "warm", backlog);
    let statement = "INSERT INTO ks.ours (device, measurement, at, value) VALUES (?, ?, :timestamp, ?)";
    let mut sidecar = Sidecar::forwarding(&format!("{}statement = '{statement}'", node.sink()), "");
    backlog.write(&sidecar);
    let run = run_until(&mut sidecar, "points_delivered_total", points);
    Comparison { case: "Sink".into(), points, run, bare: insert(&node, "bare", backlog) }.print();
    select(&node, "ours", points);

    insert(&node, "logged", backlog);
    let bare = select(&node, "logged", points);
    let config = format!("journal.keep = ['root']\n{}", node.source("time_columns = ['ks.logged.at']"));
    let run = run_until(&mut Sidecar::new(&config), "points_journalled_total", points);
    Comparison { case: "Source, beside a `SELECT`".into(), points, run, bare }.print();
}

fn insert(node: &Cassandra, table: &str, backlog: Backlog) -> Duration {
    let start = Instant::now();
    block_on(async {
        let text = format!("INSERT INTO ks.{table} (device, measurement, at, value) VALUES (?, ?, ?, ?)");
        let statement = node.session.prepare(text).await.unwrap();
        let writes = stream::iter(0..backlog.points()).map(|number| {
            let (series, time) = (number % backlog.series(), (number / backlog.series()) as i64);
            let (device, measurement) = (series / backlog.measurements, series % backlog.measurements);
            node.session.execute_unpaged(
                &statement,
                (format!("root.plant.d{device}"), format!("s{measurement}"), CqlTimestamp(time), 0.5),
            )
        });
        writes.buffer_unordered(IN_FLIGHT).for_each(async |written| drop(written.unwrap())).await;
    });
    start.elapsed()
}

fn select(node: &Cassandra, table: &str, expected: usize) -> Duration {
    let start = Instant::now();
    let rows = block_on(async {
        let pager = node
            .session
            .query_iter(format!("SELECT device, measurement, at, value FROM ks.{table}"), ())
            .await
            .unwrap();
        pager
            .rows_stream::<(String, String, CqlTimestamp, f64)>()
            .unwrap()
            .try_fold(0, async |rows, _| Ok(rows + 1))
            .await
    });
    assert_eq!(rows.unwrap(), expected);
    start.elapsed()
}
