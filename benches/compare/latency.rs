//! From bytes in the WAL to the receiver at 10,000 points a second, beside one sync and one request.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Deserialize;

use crate::backlog::DOUBLE;
use crate::http::BareClient;
use crate::report::{Report, Row, Run, Target};
use crate::support::{Receiver, Sidecar, wait_until};

const DURATION: Duration = Duration::from_secs(5);
const MEASUREMENTS: usize = 10;
/// The default `linger`, and 10 ms.
const ALLOWANCE_MS: f64 = 15.0;

/// A delivered point. Its timestamp is when it was written, in microseconds of the run.
#[derive(Deserialize)]
struct Stamped {
    timestamp: i64,
}

/// A receiver that notes how long each point has taken.
pub struct Latencies {
    start: Instant,
    /// In microseconds.
    delays: Arc<Mutex<Vec<i64>>>,
    receiver: Receiver,
}

pub fn run(report: &mut Report) {
    let latencies = Latencies::start(Duration::ZERO);
    report.rounds(|| {
        let (ours, cost) = latencies.of_afterwrite("", 1000);
        let (bare, case) = (latencies.of_bare_client(1000), "Latency, beside a sync, a request and 15 ms");
        [Row::new(case, "ms at p99", [ours, bare + ALLOWANCE_MS], Target::AtMost(1.0)).at(cost)]
    });
    report.growth("Latency", ["rate"], |[rate]| latencies.of_afterwrite("", 100 * rate as u32).1);
}

impl Latencies {
    pub fn start(round_trip: Duration) -> Self {
        let (start, delays, receiver) =
            (Instant::now(), Arc::new(Mutex::new(Vec::new())), Receiver::unrecorded());
        let shared = delays.clone();
        receiver.answer(move |request| {
            std::thread::sleep(round_trip);
            let arrival = start.elapsed().as_micros() as i64;
            let points = serde_json::from_slice::<Vec<Stamped>>(&request.body).unwrap();
            shared.lock().extend(points.iter().map(|point| arrival - point.timestamp));
            "200"
        });
        Self { start, delays, receiver }
    }

    fn now(&self) -> i64 {
        self.start.elapsed().as_micros() as i64
    }

    /// Returns the 99th percentile in milliseconds, once the points of so many writes have come.
    fn p99(&self, writes: usize) -> f64 {
        wait_until("every point", || self.delays.lock().len() >= writes * MEASUREMENTS);
        let mut all = std::mem::take(&mut *self.delays.lock());
        assert_eq!(all.len(), writes * MEASUREMENTS);
        all.sort_unstable();
        all[all.len() * 99 / 100] as f64 / 1000.0
    }

    /// `more` starts within the table of the trigger.
    pub fn of_afterwrite(&self, more: &str, writes_a_second: u32) -> (f64, Run) {
        let columns =
            Vec::from_iter((0..MEASUREMENTS).map(|n| (format!("s{n}"), DOUBLE, 1.5f64.to_be_bytes().into())));
        let mut sidecar = Sidecar::forwarding(&self.receiver.sink(), more).started();
        let (mut wal, starting) = (sidecar.wal("root.plant-1"), sidecar.process().cpu_time_with_children());
        let writes = paced(writes_a_second, |write| {
            let time = self.now();
            wal.tablet(&format!("root.plant.d{}", write % 100), time..time + 1, &columns);
        });
        let (p99, process) = (self.p99(writes), sidecar.process());
        let (cpu, peak_memory) =
            (process.cpu_time_with_children() - starting, process.peak_memory_with_children());
        sidecar.stop();
        (p99, Run { points: writes * MEASUREMENTS, time: DURATION, cpu, peak_memory })
    }

    fn of_bare_client(&self, writes_a_second: u32) -> f64 {
        let (mut file, mut client) = (tempfile::tempfile().unwrap(), BareClient::connect(self.receiver.port));
        self.p99(paced(writes_a_second, |_| {
            let point = format!(
                r#"{{"device":"root.plant.d0","measurement":"s0","timestamp":{},"value":1.5}}"#,
                self.now()
            );
            let body = format!("[{}]", [point.as_str(); MEASUREMENTS].join(","));
            file.write_all(body.as_bytes()).and_then(|()| file.sync_data()).unwrap();
            client.post(&BareClient::request(body.as_bytes()));
        }))
    }
}

/// Writes at a steady rate for [`DURATION`], and returns the number of writes.
fn paced(writes_a_second: u32, mut write: impl FnMut(u32)) -> usize {
    let (start, writes) = (Instant::now(), writes_a_second * DURATION.as_secs() as u32);
    for number in 0..writes {
        std::thread::sleep((DURATION * number / writes).saturating_sub(start.elapsed()));
        write(number);
    }
    writes as usize
}
