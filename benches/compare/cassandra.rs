//! The Cassandra sink and source, each beside the bare driver with the same rows and the same node.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use scylla::value::CqlTimestamp;

use crate::backlog::{Backlog, run_until};
use crate::report::{Report, Row, Target};
use crate::support::{Cassandra, Sidecar, block_on};

/// As many as the sink has with a trigger's usual queues and batches.
const IN_FLIGHT: usize = 400;

pub fn run(report: &mut Report) {
    let (node, usual) = (Cassandra::start(""), Backlog::usual(100));
    let backlog = Backlog { length: usual.length.div_ceil(5000) * 100, ..usual };
    let mut tables = (0..).map(|number| format!("t{number}"));
    let small =
        |[devices, length]: [usize; 2]| Backlog { devices: 10 * devices, length: 200 * length, ..usual };
    let mut new_table = |options| {
        let columns = "device text, measurement text, at timestamp, value double, PRIMARY KEY ((device, measurement), at)";
        let table = tables.next().unwrap();
        node.cql(&format!("CREATE TABLE ks.{table} ({columns}) {options}"));
        table
    };
    // Returns the sink's run, and the time of the bare driver if `is_compared`.
    let mut write = |backlog: Backlog, is_compared: bool| {
        let table = new_table("");
        let statement =
            format!("INSERT INTO ks.{table} (device, measurement, at, value) VALUES (?, ?, :timestamp, ?)");
        let mut sidecar = backlog.before(&format!("{}statement = '{statement}'", node.sink()), "");
        let ours = run_until(&mut sidecar, "points_delivered_total", backlog.points());
        let bare = if is_compared { insert(&node, &new_table(""), backlog) } else { Duration::ZERO };
        select(&node, &table, backlog.points());
        (ours, bare)
    };
    // These runs also warm the node up.
    report.growth("Cassandra sink", ["devices", "length"], |factors| write(small(factors), false).0);
    report.rounds(|| {
        let (ours, bare) = write(backlog, true);
        [Row::rate("Cassandra sink", ours, bare, Target::AtLeast(0.5))]
    });

    let mut read = |backlog: Backlog| {
        let table = new_table("WITH cdc = true");
        insert(&node, &table, backlog);
        let source = node.source(&format!("time_columns = ['ks.{table}.at']"));
        let bare = select(&node, &table, backlog.points());
        let mut sidecar = Sidecar::new(&format!("journal.keep = ['root.ks.{table}']\n{source}"));
        (run_until(&mut sidecar, "points_journalled_total", backlog.points()), bare)
    };
    report.rounds(|| {
        let (ours, bare) = read(backlog);
        [Row::rate("Cassandra source, beside a `SELECT`", ours, bare, Target::AtLeast(0.5))]
    });
    report.growth("Cassandra source", ["devices", "length"], |factors| read(small(factors)).0);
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
