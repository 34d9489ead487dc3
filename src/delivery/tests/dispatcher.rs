//! Drives the dispatcher by hand, in seeded random orders, with the test standing in for the senders.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use fastrand::Rng;

use crate::config::QueueSettings;
use crate::delivery::dispatcher::{Dispatcher, ResumedRoute};
use crate::delivery::memory::SinkMemory;
use crate::delivery::resume::{self, JournalExtent};
use crate::delivery::route::{Queue, RoomSignal, Route, RouteSettings};
use crate::journal::{Checkpoints, FrameKind, Journal, PendingFrame};
use crate::matching::Selector;
use crate::metrics::Metrics;
use crate::model::{Batches, Kinds, PartitionId, Precision, Value};
use crate::notifier::Notifier;
use crate::store::{RouteName, RouteProgress};

/// The path of each route's trigger, by the route's number.
const PATHS: [&str; 3] = ["root", "root.*.b", "root.d1"];

/// Each device's times and measurements, in order.
type Points = BTreeMap<String, Vec<(i64, String)>>;

/// A journal and a dispatcher with one route for each of [`PATHS`].
struct World {
    rng: Rng,
    journal: Journal,
    dispatcher: Dispatcher,
    room: RoomSignal,
    queues: Vec<Arc<Queue>>,
    /// The first timestamp of the next batch.
    clock: i64,
    /// For each route, the points written that match its path.
    expected: [Points; 3],
    /// For each route, the points of its successful sends.
    delivered: [Points; 3],
    _dir: tempfile::TempDir,
}

/// Creates a route with random queue settings, which resumes from `saved`.
fn new_route(
    number: usize,
    saved: Option<RouteProgress>,
    journal: &Journal,
    room: &RoomSignal,
    rng: &mut Rng,
) -> ResumedRoute {
    let queues = QueueSettings {
        number: rng.usize(1..5),
        size: rng.usize(1..30),
        batch_size: rng.usize(1..10),
        max_batch_size: 10,
        batch_bytes: rng.usize(1..1000),
        linger: Duration::ZERO,
    };
    let selector = Selector { path: PATHS[number].parse().unwrap(), sources: None, kinds: Kinds::default() };
    let name = RouteName { trigger: number.to_string(), sink: String::new() };
    let extent = JournalExtent::of(journal);
    let progress = resume::configured(&name, saved, Some(&selector), queues.number, extent);
    let route = Route::new(name, RouteSettings::plain(queues), Metrics::default().route("", ""));
    ResumedRoute { queues: route.queues(room, &SinkMemory::unlimited()), route, progress }
}

impl World {
    fn new(seed: u64) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut rng = Rng::with_seed(seed);
        let journal = Journal::open(dir.path(), 1 << 30, 0, Metrics::default().journal(), |_| {}).unwrap();
        let (room_sender, room_signals) = mpsc::channel();
        let room = RoomSignal { queues: room_sender, notifier: Notifier::default() };
        let mut dispatcher = Dispatcher::new(journal.clone(), room_signals);
        dispatcher.set_routes(
            (0..PATHS.len()).map(|number| new_route(number, None, &journal, &room, &mut rng)).collect(),
        );
        let queues = dispatcher.queues.clone();
        let expected = PATHS.map(|_| Points::new());
        let delivered = PATHS.map(|_| Points::new());
        Self { rng, journal, dispatcher, room, queues, clock: 0, expected, delivered, _dir: dir }
    }

    /// Appends a frame of random batches, and notes which routes should deliver its points.
    fn append(&mut self) {
        let mut batches = Batches::default();
        for _ in 0..self.rng.usize(1..6) {
            let device = format!("root.d{}", self.rng.u8(0..6));
            let times: Vec<_> = (self.clock..self.clock + self.rng.i64(1..9)).collect();
            self.clock += 10;
            let present: Vec<[bool; 2]> =
                times.iter().map(|_| [0; 2].map(|_| self.rng.u8(0..4) > 0)).collect();
            let mut writer = batches.begin(&device, ["a", "b"], times.iter().copied());
            for column in 0..2 {
                writer.values(present.iter().map(|row| row[column].then_some(&Value::Int32(1))));
            }
            for (time, row) in times.iter().zip(&present) {
                for (name, _) in ["a", "b"].into_iter().zip(row).filter(|(_, present)| **present) {
                    let matches = [true, name == "b", device == "root.d1"];
                    for (expected, _) in self.expected.iter_mut().zip(matches).filter(|(_, matches)| *matches)
                    {
                        expected.entry(device.clone()).or_default().push((*time, name.into()));
                    }
                }
            }
        }
        let pending = PendingFrame::new(
            "db",
            &FrameKind::default(),
            (Precision::default(), PartitionId::default()),
            SystemTime::now(),
            Checkpoints::new(),
            &batches,
        );
        self.journal.append(pending).blocking_recv().unwrap();
    }

    /// Takes one message from a queue as its sender would, and settles the points if the send `succeeds`.
    fn send(&mut self, queue: usize, succeeds: bool) {
        let queue = &self.queues[queue];
        let settings = queue.route.settings.queues;
        let Some(message) = queue.buffer.lock().begin_send(settings.batch_size, usize::MAX, false) else {
            return;
        };
        assert!(queue.buffer.lock().len() <= settings.size);
        assert!(message.points() == 1 || message.json().len() <= settings.batch_bytes);
        let points: Vec<serde_json::Value> = serde_json::from_slice(&message.json()).unwrap();
        let delivered = &mut self.delivered[queue.route.name.trigger.parse::<usize>().unwrap()];
        let settled = if succeeds { points.as_slice() } else { &[] };
        for point in settled {
            let text = |key: &str| point[key].as_str().unwrap().to_owned();
            let time = point["timestamp"].as_i64().unwrap();
            delivered.entry(text("device")).or_default().push((time, text("measurement")));
        }
        queue.release(|buffer| buffer.end_send(settled.len()));
    }

    /// Takes so many random actions.
    fn act(&mut self, times: usize) {
        for _ in 0..times {
            self.act_once();
        }
    }

    /// Appends a frame, steps the dispatcher or sends a message, at random.
    fn act_once(&mut self) {
        match self.rng.u8(0..40) {
            0 => self.append(),
            1..15 => {
                self.dispatcher.step().unwrap();
            }
            action => {
                let queue = self.rng.usize(..self.queues.len());
                self.send(queue, action > 20);
            }
        }
    }

    /// Sets the routes anew.
    /// Some keep their queues, as in a reload, and the others get new ones, as at a restart.
    fn restart(&mut self) {
        let routes = self.dispatcher.progress().enumerate().map(|(number, (resumed, progress))| {
            if self.rng.bool() {
                ResumedRoute { route: resumed.route.clone(), queues: resumed.queues.clone(), progress }
            } else {
                new_route(number, Some(progress), &self.journal, &self.room, &mut self.rng)
            }
        });
        let routes = routes.collect();
        self.dispatcher.set_routes(routes);
        self.queues = self.dispatcher.queues.clone();
    }

    /// Serves these queues, and no others, until they are through with the journal.
    fn drain(&mut self, queues: std::ops::Range<usize>) {
        let deadline = std::time::Instant::now() + Duration::from_secs(60);
        while queues.clone().any(|queue| self.dispatcher.restart_position(queue).frame < self.journal.head())
        {
            assert!(std::time::Instant::now() < deadline, "delivery is stuck");
            self.dispatcher.step().unwrap();
            for queue in queues.clone() {
                self.send(queue, true);
            }
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.journal.close();
    }
}

#[test]
fn each_point_is_delivered_once_and_in_order_across_reloads_and_restarts_with_other_queues() {
    for seed in 0..40 {
        let mut world = World::new(seed);
        for _ in 0..8 {
            world.act(150);
            world.restart();
        }
        world.drain(0..world.queues.len());
        assert_eq!(world.delivered, world.expected, "seed {seed}");
    }
}

#[test]
fn a_queue_that_never_empties_holds_back_no_other() {
    for seed in 0..10 {
        let mut world = World::new(seed);
        for _ in 0..30 {
            world.append();
        }
        world.drain(1..world.queues.len());
        assert_eq!(world.delivered[1..], world.expected[1..], "seed {seed}");
        world.drain(0..1);
        assert_eq!(world.delivered, world.expected, "seed {seed}");
    }
}

#[test]
fn points_dropped_from_a_full_journal_are_counted_exactly() {
    for seed in 0..40 {
        let mut world = World::new(seed);
        for _ in 0..4 {
            for _ in 0..3 {
                world.append();
            }
            let floor = world.journal.head();
            world.act(100);
            world.dispatcher.drop_before(floor, |_| true).unwrap();
        }
        world.drain(0..world.queues.len());
        let count = |points: &Points| points.values().map(Vec::len).sum::<usize>() as u64;
        for (number, (ResumedRoute { route, .. }, _)) in world.dispatcher.progress().enumerate() {
            let written = count(&world.expected[number]);
            let delivered = count(&world.delivered[number]);
            assert_eq!(route.metrics.matched.get(), written, "seed {seed}");
            assert_eq!(route.metrics.dropped_journal_full.get(), written - delivered, "seed {seed}");
        }
    }
}
