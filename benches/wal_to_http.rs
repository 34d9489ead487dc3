//! Forwards a WAL backlog to HTTP, beside a bare client that posts the same bodies to the same receiver.
//!
//! `POINTS` sets the size of the backlog.

#![expect(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a failure ends the run")]

#[path = "../tests/suite/support/mod.rs"]
#[expect(dead_code, unused_imports, reason = "the tests use the rest")]
mod support;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use support::{Receiver, Sidecar, wait_until};

const DEVICES: usize = 100;
const MEASUREMENTS: usize = 10;
/// As many as a trigger has queues by default.
const CONNECTIONS: usize = 8;
const SAMPLE_BODIES: usize = 64;
const DOUBLE: u8 = 4;

/// Counts points, and keeps the first bodies for the bare client.
#[derive(Default)]
struct Counter {
    points: AtomicUsize,
    last_arrival: Mutex<Option<Instant>>,
    sample: Mutex<Vec<Vec<u8>>>,
}

impl Counter {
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

fn main() {
    let points = std::env::var("POINTS").map_or(20_000_000, |points| points.parse().expect("POINTS"));
    println!("{points} DOUBLE points of {DEVICES} devices with {MEASUREMENTS} measurements\n");
    println!("| Rows a write | batch_size | Points/s | Bare client | Ratio | CPU s per million | Peak MiB |");
    println!("|---|---|---|---|---|---|---|");
    for (rows, batch_size) in [(100, 1000), (1, 1000), (100, 50)] {
        compare(points, rows, batch_size);
    }
}

fn compare(points: usize, rows: usize, batch_size: usize) {
    let (receiver, counter) = (Receiver::unrecorded(), Arc::new(Counter::default()));
    let shared = counter.clone();
    receiver.answer(move |request| {
        shared.enter(&request.body);
        "200"
    });
    let mut sidecar = Sidecar::forwarding(&receiver.sink(), &format!("batch_size = {batch_size}"));
    let points = write_backlog(&sidecar, points, rows);

    let start = Instant::now();
    sidecar.start();
    wait_until("the backlog", || counter.points.load(SeqCst) >= points);
    let forwarding = counter.last_arrival.lock().unwrap() - start;
    let (cpu, peak) = (sidecar.cpu_time(), sidecar.peak_memory());
    sidecar.stop();
    assert_eq!(counter.points.swap(0, SeqCst), points);

    let bare = post_bare(receiver.port, &counter, points);
    let rate = |time: Duration| points as f64 / time.as_secs_f64();
    println!(
        "| {rows} | {batch_size} | {:.2} M | {:.2} M | {:.2} | {:.2} | {} |",
        rate(forwarding) / 1e6,
        rate(bare) / 1e6,
        rate(forwarding) / rate(bare),
        cpu.as_secs_f64() * 1e6 / points as f64,
        peak >> 20
    );
}

/// Returns the number of points, which is rounded up to whole writes.
fn write_backlog(sidecar: &Sidecar, points: usize, rows: usize) -> usize {
    let (mut wal, mut rng) = (sidecar.wal("root.plant-1"), fastrand::Rng::with_seed(1));
    let writes = points.div_ceil(rows * MEASUREMENTS);
    for write in 0..writes {
        let column = |number| {
            let readings = (0..rows).flat_map(|_| (f64::from(rng.u16(..)) / 100.0).to_be_bytes());
            (format!("s{number}"), DOUBLE, readings.collect())
        };
        let columns: Vec<_> = (0..MEASUREMENTS).map(column).collect();
        let time = 1_767_225_600_000 + (write / DEVICES * rows) as i64;
        wal.tablet(&format!("root.plant.d{}", write % DEVICES), time..time + rows as i64, &columns);
        if ((write + 1) * rows).is_multiple_of(100_000) {
            wal.roll();
        }
    }
    // Or the journal's first sync would pay for writing the WAL out.
    rustix::fs::sync();
    writes * rows * MEASUREMENTS
}

/// Writes finished requests to plain sockets, so that the receiver is all that it waits for.
fn post_bare(port: u16, counter: &Counter, points: usize) -> Duration {
    let request = |body: &Vec<u8>| {
        [format!("POST /in HTTP/1.1\r\nContent-Length: {}\r\n\r\n", body.len()).as_bytes(), body].concat()
    };
    let requests: Vec<_> = counter.sample.lock().iter().map(request).collect();
    let start = Instant::now();
    std::thread::scope(|scope| {
        for _ in 0..CONNECTIONS {
            scope.spawn(|| {
                let (mut stream, mut reply) = (TcpStream::connect(("127.0.0.1", port)).unwrap(), [0; 256]);
                stream.set_nodelay(true).unwrap();
                for request in requests.iter().cycle().take_while(|_| counter.points.load(SeqCst) < points) {
                    stream.write_all(request).unwrap();
                    let len = stream.read(&mut reply).unwrap();
                    assert!(reply[..len].starts_with(b"HTTP/1.1 200") && reply[..len].ends_with(b"\r\n\r\n"));
                }
            });
        }
    });
    start.elapsed()
}
