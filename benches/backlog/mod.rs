//! A WAL backlog, and a run of the release binary over it.

#![expect(dead_code, reason = "each benchmark uses a part")]

#[path = "../../tests/suite/support/mod.rs"]
#[expect(unused_imports, reason = "the tests use the rest")]
pub mod support;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use support::{Receiver, Sidecar, wait_until};

const SAMPLE_BODIES: usize = 64;
const DOUBLE: u8 = 4;

/// Counts points, and keeps the first bodies for the bare client.
#[derive(Default)]
pub struct Counter {
    pub points: AtomicUsize,
    last_arrival: Mutex<Option<Instant>>,
    pub sample: Mutex<Vec<Vec<u8>>>,
}

impl Counter {
    pub fn with_receiver() -> (Arc<Self>, Receiver) {
        let (counter, receiver) = (Arc::new(Self::default()), Receiver::unrecorded());
        let shared = counter.clone();
        receiver.answer(move |request| {
            shared.enter(&request.body);
            "200"
        });
        (counter, receiver)
    }

    fn enter(&self, body: &[u8]) {
        let mut sample = self.sample.lock();
        if sample.len() < SAMPLE_BODIES {
            sample.push(body.into());
        }
        drop(sample);
        *self.last_arrival.lock() = Some(Instant::now());
        self.points.fetch_add(points_in(body), SeqCst);
    }
}

fn points_in(body: &[u8]) -> usize {
    // Sums of bytes are what the compiler vectorises.
    let in_chunk = |chunk: &[u8]| chunk.iter().map(|byte| u8::from(*byte == b'{')).sum::<u8>();
    body.chunks(128).map(in_chunk).map(usize::from).sum()
}

/// DOUBLE readings from 0 to 655, one a millisecond for each series.
#[derive(Clone, Copy)]
pub struct Backlog {
    pub devices: usize,
    pub measurements: usize,
    /// Of each series.
    pub length: usize,
    pub rows_a_write: usize,
}

pub struct Run {
    /// From the start of the process to the last point.
    pub time: Duration,
    pub cpu: Duration,
    pub peak_memory: u64,
}

impl Backlog {
    /// `POINTS` sets its size, which is rounded up to whole millions.
    pub fn usual(rows_a_write: usize) -> Self {
        let points = std::env::var("POINTS").map_or(20_000_000, |points| points.parse().expect("POINTS"));
        Self {
            devices: 100,
            measurements: 10,
            length: usize::div_ceil(points, 1_000_000) * 1000,
            rows_a_write,
        }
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
        for write in 0..self.devices * self.length / rows {
            let column = |number| {
                let readings = (0..rows).flat_map(|_| (f64::from(rng.u16(..)) / 100.0).to_be_bytes());
                (format!("s{number}"), DOUBLE, readings.collect())
            };
            let columns: Vec<_> = (0..self.measurements).map(column).collect();
            let time = 1_767_225_600_000 + (write / self.devices * rows) as i64;
            wal.tablet(&format!("root.plant.d{}", write % self.devices), time..time + rows as i64, &columns);
            if ((write + 1) * rows).is_multiple_of(100_000) {
                wal.roll();
            }
        }
        // Or the journal's first sync would pay for writing the WAL out.
        rustix::fs::sync();
    }
}

/// Runs the sidecar until exactly `outputs` points have come, and stops it.
pub fn run(sidecar: &mut Sidecar, counter: &Counter, outputs: usize) -> Run {
    let start = Instant::now();
    sidecar.start();
    wait_until("the backlog", || counter.points.load(SeqCst) >= outputs);
    let time = counter.last_arrival.lock().unwrap() - start;
    let cpu = sidecar.cpu_time();
    // A checkpoint counts too.
    wait_until("a checkpoint", || sidecar.metric("journal_backlog_bytes") == 0.0);
    let peak_memory = sidecar.peak_memory();
    sidecar.stop();
    assert_eq!(counter.points.swap(0, SeqCst), outputs);
    Run { time, cpu, peak_memory }
}

/// Runs the sidecar until a metric has counted exactly these points, and stops it.
pub fn run_until(sidecar: &mut Sidecar, metric: &str, points: usize) -> Run {
    rustix::fs::sync();
    let start = Instant::now();
    sidecar.start();
    while sidecar.metric(metric) < points as f64 {
        assert!(start.elapsed() < Duration::from_secs(600), "gave up waiting for {metric}");
        std::thread::sleep(Duration::from_millis(20));
    }
    let run = Run { time: start.elapsed(), cpu: sidecar.cpu_time(), peak_memory: sidecar.peak_memory() };
    assert_eq!(sidecar.metric(metric), points as f64);
    sidecar.stop();
    run
}

/// A run, and how long a bare client took for the same points.
pub struct Comparison {
    pub case: String,
    pub points: usize,
    pub run: Run,
    pub bare: Duration,
}

impl Comparison {
    pub fn heading(bare: &str) {
        println!(
            "| Case | Points/s | {bare} | Ratio | CPU s per million | Peak MiB |\n|---|---|---|---|---|---|"
        );
    }

    pub fn print(&self) {
        let millions = self.points as f64 / 1e6;
        let [ours, bare] = [self.run.time, self.bare].map(|time| millions / time.as_secs_f64());
        let (cpu, memory) = (self.run.cpu.as_secs_f64() / millions, self.run.peak_memory >> 20);
        println!("| {} | {ours:.3} M | {bare:.3} M | {:.2} | {cpu:.2} | {memory} |", self.case, ours / bare);
    }
}
