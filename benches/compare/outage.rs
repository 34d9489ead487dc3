//! How many bytes of the journal a point takes, for rows of three doubles that a sink cannot take.

use std::time::Duration;

use crate::backlog::{Backlog, FIRST_TIME, run_until};
use crate::report::{Report, Row, Target};
use crate::support::{Receiver, Sidecar, WalWriter, wait_until};

const LIMIT: f64 = 12.0;
const BACKLOG_ROWS: usize = 1_000_000;
/// The size of the journal that a trickle fills.
const SMALL_JOURNAL: usize = 512 << 10;

pub fn run(report: &mut Report) {
    let down = Receiver::answering("503");
    let sidecar = Sidecar::forwarding(&down.sink(), "");
    let mut wal = sidecar.wal("root.plant-1");
    for first in (0..BACKLOG_ROWS).step_by(1000) {
        write(&mut wal, first..first + 1000);
    }
    let sidecar = sidecar.started();
    sidecar.wait_for_metric("points_journalled_total", 3 * BACKLOG_ROWS);
    let size = || sidecar.metric("journal_size_bytes");
    wait_until("the last sync", || size() > 8.0 * 3.0 * BACKLOG_ROWS as f64);
    let bytes = size() / (3 * BACKLOG_ROWS) as f64;
    report.add(Row::new(
        "The journal, one row a write",
        "bytes a point",
        [bytes, LIMIT],
        Target::AtMost(1.0),
    ));

    let sidecar =
        Sidecar::forwarding(&down.sink(), &format!("[journal]\nmax_size = '{SMALL_JOURNAL}B'")).started();
    let mut wal = sidecar.wal("root.plant-1");
    let mut rows = 0;
    while sidecar.metric("points_dropped_total") == 0.0 {
        for _ in 0..20 {
            write(&mut wal, rows..rows + 5);
            rows += 5;
            std::thread::sleep(Duration::from_millis(4));
        }
    }
    let bytes = SMALL_JOURNAL as f64 / (3 * rows) as f64;
    report.add(Row::new(
        "The same, five rows a sync, until it is full",
        "bytes a point",
        [bytes, LIMIT],
        Target::AtMost(1.0),
    ));

    report.growth("A backlog for a sink that is down", Backlog::WAYS, |factors| {
        let backlog = Backlog::small(1, factors);
        run_until(&mut backlog.before(&down.sink(), ""), "points_journalled_total", backlog.points())
    });
}

/// Writes the rows with these numbers, from 1,000 devices in turn.
fn write(wal: &mut WalWriter, rows: std::ops::Range<usize>) {
    wal.rows(rows.map(|row| {
        let device = format!("root.plant.line{}.pump{}", row % 1000 / 50, row % 50);
        let cells =
            ["temperature", "pressure", "flow"].map(|name| (name, f64::from(fastrand::u16(..)) / 100.0));
        (device, FIRST_TIME + row as i64, cells)
    }));
}
