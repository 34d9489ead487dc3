//! A WAL backlog, and a run of the release binary over it.

use std::time::{Duration, Instant};

use crate::counter::Counter;
use crate::report::Run;
use crate::support::{Sidecar, WalWriter, setting, wait_until};

pub const DOUBLE: u8 = 4;
pub const FIRST_TIME: i64 = 1_767_225_600_000;

/// DOUBLE readings from 0 to 655, one a millisecond for each series.
#[derive(Clone, Copy)]
pub struct Backlog {
    pub devices: usize,
    pub measurements: usize,
    /// Of each series.
    pub length: usize,
    pub rows_a_write: usize,
}

impl Backlog {
    /// `POINTS` sets its size, which is rounded up to whole millions.
    pub fn usual(rows_a_write: usize) -> Self {
        let length = usize::div_ceil(setting("POINTS", 20_000_000), 1_000_000) * 1000;
        Self { devices: 100, measurements: 10, length, rows_a_write }
    }

    /// The ways in which [`Self::small`] grows.
    pub const WAYS: [&str; 3] = ["devices", "measurements", "length"];

    /// Half a million points, times a factor for each of [`Self::WAYS`].
    pub fn small(rows_a_write: usize, [devices, measurements, length]: [usize; 3]) -> Self {
        Self { devices: 100 * devices, measurements: 10 * measurements, length: 500 * length, rows_a_write }
    }

    pub fn series(self) -> usize {
        self.devices * self.measurements
    }

    pub fn points(self) -> usize {
        self.series() * self.length
    }

    pub fn write(self, sidecar: &Sidecar) {
        let (mut wal, mut rng, rows) =
            (sidecar.wal("root.plant-1"), fastrand::Rng::with_seed(1), self.rows_a_write);
        if rows == 1 {
            return self.write_rows(&mut wal, &mut rng);
        }
        for write in 0..self.devices * self.length / rows {
            let column = |number| {
                let readings = (0..rows).flat_map(|_| (f64::from(rng.u16(..)) / 100.0).to_be_bytes());
                (format!("s{number}"), DOUBLE, readings.collect())
            };
            let columns: Vec<_> = (0..self.measurements).map(column).collect();
            let time = FIRST_TIME + (write / self.devices * rows) as i64;
            wal.tablet(&format!("root.plant.d{}", write % self.devices), time..time + rows as i64, &columns);
            if ((write + 1) * rows).is_multiple_of(100_000) {
                wal.roll();
            }
        }
    }

    fn write_rows(self, wal: &mut WalWriter, rng: &mut fastrand::Rng) {
        let names = Vec::from_iter((0..self.measurements).map(|number| format!("s{number}")));
        for row in 0..self.length {
            wal.rows((0..self.devices).map(|device| {
                let cells = names.iter().map(|name| (name.as_str(), f64::from(rng.u16(..)) / 100.0));
                (format!("root.plant.d{device}"), FIRST_TIME + row as i64, Vec::from_iter(cells))
            }));
            if ((row + 1) * self.series()).is_multiple_of(1_000_000) {
                wal.roll();
            }
        }
    }

    /// A sidecar that has this before it. `more` starts within the table of its trigger.
    pub fn before(self, sink: &str, more: &str) -> Sidecar {
        let sidecar = Sidecar::forwarding(sink, more);
        self.write(&sidecar);
        sidecar
    }
}

fn start_afresh(sidecar: &mut Sidecar) -> Instant {
    // The first run has no folder to remove.
    let _ = std::fs::remove_dir_all(sidecar.path("data"));
    // Or the journal's first sync would pay for writing the WAL out.
    rustix::fs::sync();
    let start = Instant::now();
    sidecar.start();
    start
}

/// Runs the sidecar from an empty `data_dir` until exactly these points have come, and stops it.
pub fn forward(sidecar: &mut Sidecar, counter: &Counter, points: usize) -> Run {
    counter.clear_sample();
    let run = counter.finish(points, start_afresh(sidecar), sidecar.process());
    // A checkpoint counts too.
    wait_until("a checkpoint", || sidecar.metric("journal_backlog_bytes") == 0.0);
    let peak_memory = sidecar.process().peak_memory_with_children();
    sidecar.stop();
    assert_eq!(counter.points(), 0);
    Run { peak_memory, ..run }
}

/// The same until a metric has counted them.
pub fn run_until(sidecar: &mut Sidecar, metric: &str, points: usize) -> Run {
    let start = start_afresh(sidecar);
    while sidecar.metric(metric) < points as f64 {
        assert!(start.elapsed() < Duration::from_secs(600), "gave up waiting for {metric}");
        std::thread::sleep(Duration::from_millis(20));
    }
    let (time, process) = (start.elapsed(), sidecar.process());
    let run = Run {
        points,
        time,
        cpu: process.cpu_time_with_children(),
        peak_memory: process.peak_memory_with_children(),
    };
    assert_eq!(sidecar.metric(metric), points as f64);
    sidecar.stop();
    run
}
