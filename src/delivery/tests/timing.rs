//! Retries, pauses, reloads and stops, on a paused clock and with a scripted sink.
//!
//! The test steps the dispatcher itself. Time passes only while every task waits, so each time is exact.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::config::{Config, GRACE, Intent};
use crate::delivery::dispatcher::{Dispatched, Dispatcher};
use crate::delivery::resume::JournalExtent;
use crate::delivery::route::RoomSignal;
use crate::delivery::routes::Routes;
use crate::delivery::sender::Phase;
use crate::journal::{Checkpoints, FrameKind, PendingFrame};
use crate::metrics::{Health, Metrics, RouteMetrics};
use crate::model::{Batches, PartitionId, Precision, Value};
use crate::notifier::Notifier;
use crate::sink::{Failure, Message, RateLimiter, Sink, Sinks};
use crate::storage::Storage;
use crate::store::RouteName;
use crate::trigger::Pause;

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

/// What the sink does with one message.
enum Reply {
    Fail(Failure),
    AcceptAfter(Duration),
}

/// Follows its script, and then accepts at once, but refuses any message with a negative time.
struct ScriptedSink {
    start: Instant,
    script: Mutex<VecDeque<Reply>>,
    /// Each send's time since the start, and its points' timestamps.
    sends: Mutex<Vec<(Duration, Vec<i64>)>>,
    limiter: Mutex<Option<RateLimiter>>,
}

#[async_trait]
impl Sink for ScriptedSink {
    async fn send(&self, message: &Message) -> Result<(), Failure> {
        let points: Vec<serde_json::Value> = serde_json::from_slice(&message.json()).unwrap();
        let times = Vec::from_iter(points.iter().map(|point| point["timestamp"].as_i64().unwrap()));
        let has_bad_point = times.iter().any(|time| *time < 0);
        self.sends.lock().push((self.start.elapsed(), times));
        if let Some(turn) = message.notes.lock().turn.take() {
            turn.spend();
        }
        let reply = self.script.lock().pop_front();
        match reply {
            Some(Reply::Fail(failure)) => return Err(failure),
            Some(Reply::AcceptAfter(delay)) => sleep(delay).await,
            None if has_bad_point => return Err(Failure::refused("bad point".into(), "")),
            None => {}
        }
        Ok(())
    }

    fn rate_limiter(&self) -> Option<RateLimiter> {
        self.limiter.lock().clone()
    }

    async fn probe(&self) -> Result<(), String> {
        Ok(())
    }
}

/// One trigger `t` with one queue, which leads to the sink `out`.
struct Rig {
    config: Config,
    storage: Storage,
    metrics: Metrics,
    routes: Routes,
    dispatcher: Dispatcher,
    sink: Arc<ScriptedSink>,
    _dir: tempfile::TempDir,
}

fn route() -> RouteName {
    RouteName { trigger: "t".into(), sink: "out".into() }
}

fn config(keys: &str) -> Config {
    let linger = if keys.contains("linger") { "" } else { "linger = '0s'" };
    let queues = if keys.contains("queue_number") { "" } else { "queue_number = 1" };
    let text = format!(
        "[sinks.out]\ntype = 'stdout'\n[triggers.t]\npath = 'root'\nsinks = ['out']\n{queues}\n{linger}\n{keys}"
    );
    Config::parse("a.toml".as_ref(), &text, &BTreeMap::new()).unwrap()
}

impl Rig {
    fn new(keys: &str, script: impl IntoIterator<Item = Reply>) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let config = config(keys);
        let metrics = Metrics::default();
        let storage = Storage::open(dir.path(), &config.general, &metrics, |_| Ok(0)).unwrap();
        let (have_room, room_signals) = mpsc::channel();
        let room = RoomSignal { queues: have_room, notifier: Notifier::default() };
        let script = Mutex::new(script.into_iter().collect());
        let mut rig = Self {
            routes: Routes::new(room, crate::sink::SenderThreads::current(), &storage, &metrics),
            dispatcher: Dispatcher::new(storage.journal.clone(), room_signals),
            sink: Arc::new(ScriptedSink {
                start: Instant::now(),
                script,
                sends: Mutex::default(),
                limiter: Mutex::default(),
            }),
            config,
            storage,
            metrics,
            _dir: dir,
        };
        rig.update_sink(false);
        rig.switch_routes(Intent::Configure);
        rig
    }

    fn update_sink(&mut self, has_changed: bool) {
        let mut sinks =
            Sinks::new(&self.config.sinks, self.config.general.forward.pool_sizes(), None).unwrap();
        sinks.by_name.insert("out".into(), self.sink.clone());
        let changed = BTreeSet::from_iter(has_changed.then(|| "out".to_owned()));
        self.routes.update_sinks(&self.config, &sinks, &changed).unwrap();
    }

    fn switch_routes(&mut self, intent: Intent<'_>) {
        let progress = self.dispatcher.progress().map(|(resumed, now)| (resumed.route.name.clone(), now));
        let mut progress = BTreeMap::from_iter(progress);
        let extent = JournalExtent::of(&self.storage.journal);
        let routes = self.routes.fit(&self.config, intent, &mut progress, &BTreeSet::new(), extent);
        self.dispatcher.set_routes(routes);
        self.dispatch();
    }

    fn pause(&mut self, pause: Pause) {
        self.config.triggers.get_mut("t").unwrap().logic.pause = pause;
        self.switch_routes(Intent::Configure);
    }

    async fn write(&mut self, times: Range<i64>) {
        self.write_to("root.d", times).await;
    }

    async fn write_to(&mut self, device: &str, times: Range<i64>) {
        let mut batches = Batches::default();
        let times = Vec::from_iter(times);
        let values = times.iter().map(|_| Some(&Value::Int32(1)));
        batches.begin(device, ["s"], times.iter().copied()).values(values);
        let origin = (Precision::Ms, PartitionId::default());
        let frame = PendingFrame::new(
            "db",
            &FrameKind::Input,
            origin,
            SystemTime::now(),
            Checkpoints::new(),
            &batches,
        );
        let synced = self.storage.journal.append(frame);
        // The clock stands still while a blocking task runs.
        tokio::task::spawn_blocking(|| synced.blocking_recv()).await.unwrap().unwrap();
        self.dispatch();
    }

    fn dispatch(&mut self) {
        while matches!(self.dispatcher.step().unwrap(), Dispatched::Worked) {}
    }

    fn send_times(&self) -> Vec<Duration> {
        self.sink.sends.lock().iter().map(|(time, _)| *time).collect()
    }

    fn sent_points(&self) -> Vec<Vec<i64>> {
        self.sink.sends.lock().iter().map(|(_, points)| points.clone()).collect()
    }

    fn route_metrics(&self) -> RouteMetrics {
        self.metrics.route("t", "out")
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.storage.journal.close();
    }
}

fn failures(count: usize) -> impl Iterator<Item = Reply> {
    (0..count).map(|_| Reply::Fail(Failure::retry("down")))
}

fn retry_after(wait: Duration) -> Reply {
    Reply::Fail(Failure::Retry { cause: "busy".into(), after: Some(wait) })
}

#[tokio::test(start_paused = true)]
async fn a_full_batch_goes_at_once_and_the_rest_when_it_has_lingered() {
    let mut rig = Rig::new("batch_size = 2\nlinger = '10s'", []);
    rig.write(0..3).await;
    sleep(HOUR).await;
    assert_eq!(rig.sent_points(), [vec![0, 1], vec![2]]);
    assert_eq!(rig.send_times(), [Duration::ZERO, 10 * SECOND]);
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_spaces_the_sends_of_all_queues_and_their_batches_fill_meanwhile() {
    let mut rig = Rig::new("queue_number = 8", [Reply::AcceptAfter(25 * SECOND)]);
    *rig.sink.limiter.lock() = Some(RateLimiter::new("6/m".to_owned().try_into().unwrap()));
    for (device, times) in
        [("root.a", 0..1), ("root.b", 1..2), ("root.c", 2..3), ("root.b", 3..4), ("root.a", 4..5)]
    {
        rig.write_to(device, times).await;
        sleep(SECOND).await;
    }
    sleep(HOUR).await;
    assert_eq!(rig.sent_points(), [vec![0], vec![1, 3], vec![2], vec![4]]);
    assert_eq!(rig.send_times(), [0, 10, 20, 30].map(Duration::from_secs));
}

#[tokio::test(start_paused = true)]
async fn waits_between_retries_double_up_to_a_limit_and_the_sink_is_down_meanwhile() {
    let mut rig = Rig::new("", failures(10));
    rig.write(0..1).await;
    sleep(SECOND).await;
    assert_eq!(rig.metrics.sink("out").health.get(), Health::Down);
    sleep(HOUR).await;
    let times = rig.send_times();
    assert_eq!(times.len(), 11);
    for (number, pair) in (0..).zip(times.windows(2)) {
        let least = Duration::from_millis((50 << number).min(2500));
        // Jitter makes a wait up to twice as long, and a timer ends on a whole millisecond.
        let allowed = least..=2 * least + Duration::from_millis(1);
        assert!(allowed.contains(&(pair[1] - pair[0])), "{times:?}");
    }
    assert_eq!(rig.route_metrics().delivered.get(), 1);
    assert_eq!(rig.metrics.sink("out").health.get(), Health::Up);
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_the_receiver_asks_for_is_kept() {
    let mut rig = Rig::new("", [retry_after(90 * SECOND)]);
    rig.write(0..1).await;
    sleep(HOUR).await;
    assert_eq!(rig.send_times(), [Duration::ZERO, 90 * SECOND]);
}

#[tokio::test(start_paused = true)]
async fn a_refused_point_is_found_by_halving_without_any_wait() {
    let mut rig = Rig::new("batch_size = 4", []);
    rig.write(-1..3).await;
    sleep(HOUR).await;
    assert_eq!(rig.sent_points(), [vec![-1, 0, 1, 2], vec![-1, 0], vec![-1], vec![0], vec![1, 2]]);
    assert_eq!(rig.send_times(), [Duration::ZERO; 5]);
    assert_eq!(rig.route_metrics().dead_lettered.get(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_stopped_trigger_delivers_what_it_had_matched_and_passes_over_what_comes_meanwhile() {
    let mut rig = Rig::new("", [retry_after(60 * SECOND)]);
    rig.write(0..1).await;
    rig.pause(Pause::Stopped);
    rig.write(1..2).await;
    sleep(HOUR).await;
    rig.pause(Pause::Never);
    rig.write(2..3).await;
    sleep(HOUR).await;
    assert_eq!(rig.sent_points(), [[0], [0], [2]]);
}

#[tokio::test(start_paused = true)]
async fn a_halted_trigger_sends_nothing_until_it_is_started_and_then_goes_on_from_its_place() {
    let mut rig = Rig::new("stop_if_exception = true", failures(1));
    rig.write(0..1).await;
    sleep(HOUR).await;
    assert!(rig.metrics.trigger_halted("t").get());
    rig.routes.retire(&[route()].into()).await;
    rig.switch_routes(Intent::Start("t"));
    sleep(HOUR).await;
    assert_eq!(rig.send_times(), [Duration::ZERO, HOUR]);
    assert!(!rig.metrics.trigger_halted("t").get());
    assert_eq!(rig.route_metrics().matched.get(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_reload_that_changes_the_type_of_a_sink_halts_no_trigger() {
    let mut rig = Rig::new("stop_if_exception = true", []);
    let text = "[sinks.out]\ntype = 'iotdb'\nendpoint = 'http://127.0.0.1:1'\nusername = 'u'\npassword = 'p'";
    rig.config.sinks = Config::parse("a.toml".as_ref(), text, &BTreeMap::new()).unwrap().sinks;
    rig.update_sink(true);
    rig.write(0..1).await;
    sleep(HOUR).await;
    assert!(rig.send_times().is_empty());
    assert!(!rig.metrics.trigger_halted("t").get());
}

#[tokio::test(start_paused = true)]
async fn a_reload_that_changes_the_sink_ends_a_wait_and_one_that_does_not_leaves_it() {
    let mut rig = Rig::new("", [retry_after(HOUR)]);
    rig.write(0..1).await;
    for has_changed in [false, true] {
        sleep(10 * SECOND).await;
        rig.update_sink(has_changed);
    }
    sleep(HOUR).await;
    assert_eq!(rig.send_times(), [Duration::ZERO, 20 * SECOND]);
}

#[tokio::test(start_paused = true)]
async fn a_send_that_hangs_at_a_former_address_is_made_again_after_the_grace_period() {
    let mut rig = Rig::new("", [Reply::AcceptAfter(HOUR)]);
    rig.write(0..1).await;
    sleep(10 * SECOND).await;
    rig.update_sink(true);
    sleep(10 * SECOND).await;
    let again = rig.send_times()[1] - 10 * SECOND;
    assert!((GRACE..GRACE + SECOND).contains(&again), "{again:?}");
    assert_eq!(rig.route_metrics().delivered.get(), 1);
}

#[tokio::test(start_paused = true)]
async fn new_queues_repeat_a_send_in_flight_only_if_it_outlasts_the_grace_period() {
    for (delay, sends) in [(GRACE / 2, 1), (HOUR, 2)] {
        let mut rig = Rig::new("", [Reply::AcceptAfter(delay)]);
        rig.write(0..1).await;
        tokio::task::yield_now().await;
        rig.config = config("batch_size = 7");
        let began = Instant::now();
        rig.routes.retire(&[route()].into()).await;
        assert_eq!(began.elapsed(), delay.min(GRACE));
        rig.switch_routes(Intent::Configure);
        sleep(SECOND).await;
        assert_eq!(rig.sent_points().len(), sends);
        assert_eq!([rig.route_metrics().matched.get(), rig.route_metrics().delivered.get()], [1, 1]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stop_sends_what_lingers_at_once_and_tries_no_failed_send_again() {
    let mut rig = Rig::new("linger = '1h'", failures(1));
    rig.write(0..1).await;
    sleep(SECOND).await;
    rig.routes.enter(Phase::Draining);
    sleep(2 * HOUR).await;
    assert_eq!(rig.send_times(), [SECOND]);
    assert_eq!(rig.dispatcher.queues_behind(rig.storage.journal.head()).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_stop_waits_for_the_send_in_flight_and_begins_no_other() {
    let mut rig = Rig::new("batch_size = 1", [Reply::AcceptAfter(5 * SECOND)]);
    rig.write(0..2).await;
    sleep(SECOND).await;
    timeout(HOUR, rig.routes.finish_sends()).await.unwrap();
    assert_eq!(rig.sink.start.elapsed(), 5 * SECOND);
    assert_eq!(rig.sent_points(), [[0]]);
    assert_eq!(rig.route_metrics().delivered.get(), 1);
}
