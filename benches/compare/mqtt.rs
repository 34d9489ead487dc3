//! MQTT at QoS 1 to HTTP, beside the peers that send the same messages.

use std::time::Instant;

use crate::counter::Counter;
use crate::peers::{Job, Peer};
use crate::report::{Report, Row, Run, Target};
use crate::support::{Mosquitto, Point, Process, Publisher, Sidecar, assert_same_points, point, wait_until};

pub const FILTER: &str = "iot/#";
pub const BATCH_SIZE: usize = 1000;
/// The keys with which a trigger batches as the peers do: one request at a time, when it is full or after a second.
pub const LIKE_THE_PEERS: &str = "batch_size = 1000\nlinger = '1s'\nqueue_number = 1";

pub fn run(report: &mut Report) {
    let peers = Peer::named();
    for (case, width, count) in
        [("MQTT, 1 point a message", 1, 200_000), ("MQTT, 100 points a message", 100, 30_000)]
    {
        let load = Load::new(width, count, 100);
        report.rounds(|| {
            let ours = load.through_afterwrite(servers(), LIKE_THE_PEERS);
            let by_default = load.through_afterwrite(servers(), &format!("batch_size = {BATCH_SIZE}"));
            let theirs = Vec::from_iter(peers.iter().map(|peer| (peer.name, load.through(servers(), peer))));
            let best = |figure: fn(&Run) -> f64| {
                let best = theirs.iter().min_by(|(_, one), (_, other)| figure(one).total_cmp(&figure(other)));
                best.map(|(name, run)| (format!("{case}, beside {name}"), *run))
            };
            let Some((((cpu, cheapest), (memory, leanest)), (rate, fastest))) =
                best(Run::cpu_per_million).zip(best(Run::mebibytes)).zip(best(|run| -run.rate()))
            else {
                let case = format!("{case}, with no peer: set `TELEGRAF`, `NODE_RED` or `EKUIPER`");
                return vec![Row::new(&case, "M points/s", [ours.rate(), f64::NAN], Target::None).at(ours)];
            };
            let mut rows = vec![
                Row::cpu(&format!("{cpu}: CPU"), [ours, cheapest], Target::AtMost(0.1)),
                Row::memory(&format!("{memory}: memory"), [ours, leanest], Target::AtMost(0.25)),
                Row::rate(&format!("{rate}: rate"), ours, fastest.time, Target::AtLeast(1.0)),
                Row::cpu(
                    "The same with the default `linger` and queues",
                    [by_default, cheapest],
                    Target::None,
                ),
            ];
            for (name, run) in &theirs {
                rows.push(Row::cpu(&format!("{case}: {name} beside afterwrite"), [*run, ours], Target::None));
            }
            rows
        });
    }
    report.growth("MQTT", ["messages", "points in a message", "devices"], |[count, width, devices]| {
        Load::new(100 * width, 2000 * count, 100 * devices).through_afterwrite(servers(), LIKE_THE_PEERS)
    });
}

/// Rows of some devices in turn. Each row's timestamp is its number.
pub struct Load {
    devices: usize,
    pub rows: Vec<Vec<f64>>,
    pub messages: Vec<(String, String)>,
}

impl Load {
    pub fn new(width: usize, count: usize, devices: usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        // Never whole, since the peers write those without a point.
        let mut value = || f64::from(rng.u16(..) | 1) / 100.0;
        let rows = Vec::from_iter((0..count).map(|_| Vec::from_iter((0..width).map(|_| value()))));
        let names = serde_json::json!(Vec::from_iter((0..width).map(|number| format!("s{number}"))));
        let message = |(time, values): (usize, &Vec<f64>)| {
            let (device, values) = (time % devices, serde_json::json!(values));
            let row = format!(
                r#"{{"device":"root.sg.d{device}","timestamp":{time},"measurements":{names},"values":{values}}}"#
            );
            (format!("iot/d{device}"), row)
        };
        Self { messages: rows.iter().enumerate().map(message).collect(), rows, devices }
    }

    /// `batches` starts within the table of the trigger.
    pub fn through_afterwrite(&self, (broker, counter): (Mosquitto, Counter), batches: &str) -> Run {
        let config = Sidecar::route(&broker.source(FILTER, ""), &counter.receiver.sink(), batches);
        self.publish(&broker, &counter, Sidecar::new(&config).started().process())
    }

    pub fn through(&self, (broker, counter): (Mosquitto, Counter), peer: &Peer) -> Run {
        let dir = tempfile::tempdir().unwrap();
        let batch_messages = BATCH_SIZE / self.rows[0].len();
        let job = Job { broker: broker.port, receiver: counter.receiver.port, batch_messages, format: "" };
        self.publish(&broker, &counter, &mut peer.start(dir.path(), job))
    }

    fn publish(&self, broker: &Mosquitto, counter: &Counter, forwarder: &mut Process) -> Run {
        let points = self.rows.len() * self.rows[0].len();
        let (run, sample) = measure(broker, counter, forwarder, &self.messages, points);
        // A peer that only counts names no measurement.
        let sample = Vec::from_iter(sample.into_iter().filter(|point| point.measurement != "s"));
        assert_same_points(&sample, &Vec::from_iter(sample.iter().map(|got| self.published(got))));
        run
    }

    fn published(&self, Point { measurement, timestamp, .. }: &Point) -> Point {
        let value = self.rows[*timestamp as usize][measurement[1..].parse::<usize>().unwrap()];
        point(&format!("root.sg.d{}", *timestamp as usize % self.devices), measurement, *timestamp, value)
    }
}

pub fn servers() -> (Mosquitto, Counter) {
    (Mosquitto::with("max_inflight_messages 20000\nset_tcp_nodelay false"), Counter::start())
}

/// Publishes the messages once the forwarder has subscribed. Returns what their points cost, and the first of those.
pub fn measure(
    broker: &Mosquitto,
    counter: &Counter,
    forwarder: &mut Process,
    messages: &[(String, impl AsRef<[u8]>)],
    points: usize,
) -> (Run, Vec<Point>) {
    wait_until("a subscription", || {
        forwarder.assert_running();
        broker.count_in_log(&format!(" 1 {FILTER}")) > 0
    });
    let (starting, start) = (forwarder.cpu_time_with_children(), Instant::now());
    Publisher::connect(broker.port).and_then(|mut client| client.publish(messages)).unwrap();
    let run = counter.finish(points, start, forwarder);
    let sample =
        counter.sample().into_iter().flat_map(|body| serde_json::from_slice::<Vec<Point>>(&body).unwrap());
    (Run { cpu: run.cpu - starting, ..run }, sample.collect())
}
