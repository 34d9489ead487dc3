//! A receiver that counts points.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::report::Run;
use crate::support::{Process, Receiver, wait_until};

const SAMPLE_BODIES: usize = 64;

pub struct Counter {
    pub receiver: Receiver,
    tally: Arc<Tally>,
}

#[derive(Default)]
struct Tally {
    points: AtomicUsize,
    /// The bytes of all bodies, as they were sent.
    bytes: AtomicUsize,
    last_arrival: Mutex<Option<Instant>>,
    sample: Mutex<Vec<Vec<u8>>>,
}

impl Counter {
    pub fn start() -> Self {
        Self::at_distance(Duration::ZERO)
    }

    /// Makes a receiver for which each exchange takes so long.
    pub fn at_distance(round_trip: Duration) -> Self {
        let (tally, receiver) = (Arc::new(Tally::default()), Receiver::unrecorded());
        let shared = tally.clone();
        receiver.answer(move |request| {
            std::thread::sleep(round_trip);
            shared.bytes.fetch_add(request.body.len(), SeqCst);
            let unpacked = request.headers.contains_key("content-encoding").then(|| request.unpacked());
            let mut sample = shared.sample.lock();
            if sample.len() < SAMPLE_BODIES {
                sample.push(request.body.clone());
            }
            drop(sample);
            *shared.last_arrival.lock() = Some(Instant::now());
            shared.points.fetch_add(points_in(unpacked.as_ref().unwrap_or(&request.body)), SeqCst);
            "200"
        });
        Self { receiver, tally }
    }

    pub fn points(&self) -> usize {
        self.tally.points.load(SeqCst)
    }

    pub fn bytes(&self) -> usize {
        self.tally.bytes.load(SeqCst)
    }

    /// The first bodies, for a bare client.
    pub fn sample(&self) -> Vec<Vec<u8>> {
        self.tally.sample.lock().clone()
    }

    /// Takes the next bodies as the sample.
    pub fn clear_sample(&self) {
        self.tally.sample.lock().clear();
    }

    /// Waits for exactly this many points, and counts anew. The run ends with the last of them.
    pub fn finish(&self, points: usize, start: Instant, sender: &Process) -> Run {
        wait_until("every point", || self.points() >= points);
        let time = self.tally.last_arrival.lock().unwrap() - start;
        let run = Run {
            points,
            time,
            cpu: sender.cpu_time_with_children(),
            peak_memory: sender.peak_memory_with_children(),
        };
        assert_eq!(self.reset(), points);
        run
    }

    pub fn reset(&self) -> usize {
        self.tally.points.swap(0, SeqCst)
    }
}

fn points_in(body: &[u8]) -> usize {
    // Sums of bytes are what the compiler vectorises.
    let in_chunk = |chunk: &[u8]| chunk.iter().map(|byte| u8::from(*byte == b'{')).sum::<u8>();
    body.chunks(128).map(in_chunk).map(usize::from).sum()
}
