//! Workers come, go, freeze and die while sinks and brokers fail. Their distinct outputs must equal those of one
//! unbroken worker.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::producer::{BaseRecord, DefaultProducerContext, Producer, ThreadedProducer};
use rdkafka::{Offset, TopicPartitionList};
use rustix::process::Signal;
use serde_json::{Map, Value};

use super::*;

/// Each line of the plant has one partition.
const LINES: i32 = 6;
const DEVICES_PER_LINE: i64 = 3;
/// The time between two readings of a device.
const PACE: Duration = Duration::from_millis(25);

const TRIGGERS: &str = "
[triggers]
sums = { path = 'root.*.*.s', sinks = ['out'], window = { size = 7 }, select = 'sum(value)', into = '{{.series}}_sum' }
rates = { path = 'root.*.*.s', sinks = ['out'], select = 'value - previous.value', into = '{{.series}}_rate' }
ratios = { path = 'root.*.*.s', sinks = ['out'], select = 'value + latest.mode', into = '{{.series}}_with_mode' }
totals = { path = 'root.*.*.s', sinks = ['out'], script = 'totals.js' }
hot = { path = 'root.*.*.s', sinks = ['alerts'], alert = { when = 'value > 80', clear = 'value < 10', annotations.at = '{{.timestamp}}' } }
plain = { path = 'root.*.*.s', sinks = ['plain'] }

[triggers.lines]
path = 'root.*.*.s'
sinks = ['out']
group_by = ['node(1)']
window = { time = '20ms', align = true, timestamp = 'start', grace = '5ms' }
select = 'sum(value)'
into = 'root.{{.node1}}.sum'
";
const SCRIPT: &str = "function fire(point) {
  state[point.series] = (state[point.series] ?? 0) + point.value;
  emit({ ...point, measurement: 'total', value: state[point.series] });
}";

#[derive(Debug, Clone, Copy)]
enum Fault {
    Join,
    Leave,
    /// A worker is killed, and comes back with its `data_dir`.
    Crash,
    /// A worker is killed, and replaced by one with an empty `data_dir`.
    Loss,
    /// A worker is frozen until the others have its partitions.
    Freeze,
    /// A worker is lost while a sink refuses everything.
    LossWithSinkDown,
    /// A worker joins while a sink takes the points and answers 500.
    JoinWithSinkFailing,
    BrokerCrash,
}

use Fault::*;
const FAULTS: [Fault; 8] =
    [Join, Leave, Crash, Loss, Freeze, LossWithSinkDown, JoinWithSinkFailing, BrokerCrash];

/// The receivers of one group of workers.
struct Outputs {
    receiver: Receiver,
    objects: Arc<Mutex<BTreeSet<String>>>,
    plain: (Receiver, Ledger),
}

impl Outputs {
    fn new() -> Self {
        let outputs = Self {
            receiver: Receiver::unrecorded(),
            objects: Arc::default(),
            plain: Receiver::with_ledger(),
        };
        outputs.take_and_answer("200");
        outputs
    }

    fn take_and_answer(&self, status: &'static str) {
        let objects = self.objects.clone();
        self.receiver.answer(move |request| {
            let message: Vec<Map<String, Value>> = serde_json::from_slice(&request.body).unwrap();
            for mut object in message {
                // These are times of the worker's own clock.
                object.retain(|key, _| !["startsAt", "endsAt"].contains(&key.as_str()));
                objects.lock().insert(Value::from(object).to_string());
            }
            status
        });
    }

    fn worker(&self, source: &str) -> Sidecar {
        let (sink, plain) = (self.receiver.sink(), self.plain.0.sink());
        let worker = Sidecar::new(&format!(
            "{source}[sinks.out]\n{sink}[sinks.alerts]\n{sink}format = 'alerts'\n[sinks.plain]\n{plain}{TRIGGERS}"
        ));
        worker.add_script("totals.js", SCRIPT);
        worker.started()
    }
}

/// Writes a reading of each device at every step, until `is_over`. Returns the number of steps.
fn feed(kafka: &Kafka, topic: String, seed: u64, is_over: Arc<AtomicBool>) -> JoinHandle<i64> {
    let producer: ThreadedProducer<DefaultProducerContext> =
        kafka.config().set("enable.idempotence", "true").create().unwrap();
    std::thread::spawn(move || {
        let (mut random, mut time) = (fastrand::Rng::with_seed(seed), 0);
        while !is_over.load(SeqCst) {
            for line in 0..LINES {
                let mut points = Vec::new();
                for device in 0..DEVICES_PER_LINE {
                    let device = format!("root.l{line}.d{device}");
                    for measurement in ["mode", "s"].into_iter().skip(usize::from(time % 100 != 0)) {
                        points.push(json!({"device": device, "measurement": measurement, "timestamp": time, "value": random.u8(..100)}));
                    }
                }
                let payload = Value::from(points).to_string();
                producer.send(BaseRecord::<(), _>::to(&topic).partition(line).payload(&payload)).unwrap();
            }
            time += 1;
            std::thread::sleep(PACE);
        }
        producer.flush(Duration::from_secs(60)).unwrap();
        time
    })
}

struct Rig {
    kafka: Kafka,
    brokers: usize,
    topic: String,
    outputs: Outputs,
    workers: Vec<Sidecar>,
    random: fastrand::Rng,
    is_over: Arc<AtomicBool>,
    feed: JoinHandle<i64>,
}

impl Rig {
    fn start(brokers: usize) -> Self {
        let seed = setting("SEED", 1) as u64;
        println!("SEED={seed}");
        let (kafka, is_over) = (Kafka::cluster(brokers), Arc::new(AtomicBool::new(false)));
        let topic = kafka.topic(LINES);
        let feed = feed(&kafka, topic.clone(), seed, is_over.clone());
        let random = fastrand::Rng::with_seed(seed);
        let mut rig = Self {
            kafka,
            brokers,
            topic,
            outputs: Outputs::new(),
            workers: Vec::new(),
            random,
            is_over,
            feed,
        };
        rig.join();
        rig.join();
        rig.wait_for_progress();
        rig
    }

    fn join(&mut self) {
        self.workers.push(self.outputs.worker(&source(&self.kafka, &self.topic)));
    }

    fn take_worker(&mut self) -> Sidecar {
        self.workers.swap_remove(self.random.usize(..self.workers.len()))
    }

    /// Waits until each partition is committed further.
    fn wait_for_progress(&self) {
        let offsets = self.kafka.offsets(&self.topic, LINES);
        let before = offsets();
        wait_until("commits", || offsets().iter().zip(&before).all(|(now, before)| now > before));
    }

    fn wait_for_retries(&self) {
        let retried = || self.workers.iter().map(|worker| worker.metric("points_retried_total")).sum::<f64>();
        let before = retried();
        wait_until("a failed send", || retried() > before);
    }

    fn strike(&mut self, fault: Fault) {
        // This varies the step of a commit that the fault meets.
        std::thread::sleep(Duration::from_millis(self.random.u64(..1200)));
        match fault {
            Join => self.join(),
            Leave => self.take_worker().stop(),
            Crash => {
                let mut worker = self.take_worker();
                worker.kill();
                self.workers.push(worker.started());
            }
            Loss => {
                self.take_worker().kill();
                self.join();
            }
            Freeze => {
                let mut worker = self.take_worker();
                worker.process().signal(Signal::STOP);
                wait_for_balance(&Vec::from_iter(&self.workers), LINES as usize);
                worker.process().signal(Signal::CONT);
                self.workers.push(worker);
            }
            LossWithSinkDown | JoinWithSinkFailing => {
                if let LossWithSinkDown = fault {
                    self.outputs.receiver.answer(|_| "503");
                    self.wait_for_retries();
                    self.take_worker().kill();
                } else {
                    self.outputs.take_and_answer("500");
                    self.wait_for_retries();
                }
                self.join();
                self.workers.last().unwrap().wait_for_some("source_partitions");
                self.outputs.take_and_answer("200");
            }
            BrokerCrash => self.kafka.restart_broker(self.random.usize(..self.brokers), Signal::KILL),
        }
        while self.workers.len() < 2 {
            self.join();
        }
        while self.workers.len() > 4 {
            self.take_worker().stop();
        }
        // The other faults strike a group that is still recovering.
        if self.random.bool() {
            self.wait_for_progress();
        }
    }

    /// Lets the workers finish, and compares their outputs with those of one unbroken worker.
    fn verdict(mut self) -> Result<(), String> {
        self.is_over.store(true, SeqCst);
        let (steps, offsets) = (self.feed.join().unwrap(), self.kafka.offsets(&self.topic, LINES));
        wait_until("the last commits", || offsets() == [steps; LINES as usize]);
        for worker in &mut self.workers {
            worker.process().assert_running();
            assert_eq!(worker.metric("dead_letters"), 0.0);
        }
        let (unbroken, readings) = (Outputs::new(), (steps * DEVICES_PER_LINE) as usize * LINES as usize);
        let source =
            self.kafka.source(&self.topic, "start = 'beginning'").replace("group = '", "group = 'unbroken-");
        let mut worker = unbroken.worker(&source);
        unbroken.plain.1.wait_for(readings);
        worker.wait_for_metric("journal_backlog_bytes", 0);
        worker.stop();
        let (got, expected) = (self.outputs.objects.lock(), unbroken.objects.lock());
        for kind in ["s_sum", "s_rate", "s_with_mode", "\"total", "\"sum", "firing", "resolved"] {
            assert!(
                expected.iter().any(|object| object.contains(kind)),
                "the unbroken worker gave no {kind}"
            );
        }
        let (missing, wrong) =
            (Vec::from_iter(expected.difference(&got)), Vec::from_iter(got.difference(&expected)));
        if let Some(example) = missing.first().or(wrong.first()) {
            return Err(format!(
                "{} outputs are missing and {} wrong, such as {example}",
                missing.len(),
                wrong.len()
            ));
        }
        assert_eq!(self.outputs.plain.1.distinct(), readings);
        println!(
            "{readings} readings, {} repeated; {} other outputs",
            self.outputs.plain.1.duplicates(),
            got.len()
        );
        Ok(())
    }
}

fn torture(brokers: usize, rounds: usize) {
    let (mut rig, began) = (Rig::start(brokers), Instant::now());
    for _ in 0..rounds {
        let mut faults = FAULTS;
        rig.random.shuffle(&mut faults);
        for fault in faults {
            println!("{:>4} s: {fault:?}", began.elapsed().as_secs());
            rig.strike(fault);
        }
    }
    rig.verdict().unwrap();
}

#[test]
fn outputs_equal_those_of_one_unbroken_worker_under_each_kind_of_fault() {
    torture(1, 1);
}

#[test]
#[ignore = "a long form"]
fn three_brokers() {
    torture(3, setting("ROUNDS", 10));
}

#[test]
fn the_oracle_catches_an_offset_that_is_committed_before_its_outputs_are_delivered() {
    let mut rig = Rig::start(1);
    rig.outputs.receiver.answer(|_| "503");
    rig.wait_for_retries();
    rig.workers.clear();
    // This commits what the workers had read, as a worker without a state topic would have.
    let client: BaseConsumer = rig.kafka.config().set("group.id", &rig.topic).create().unwrap();
    let mut ends = TopicPartitionList::new();
    let end = client.fetch_watermarks(&rig.topic, 0, Duration::from_secs(30)).unwrap().1;
    ends.add_partition_offset(&rig.topic, 0, Offset::Offset(end)).unwrap();
    wait_until("the group to be empty", || client.commit(&ends, CommitMode::Sync).is_ok());
    rig.outputs.take_and_answer("200");
    rig.outputs.plain.0.answer(|_| "200");
    rig.join();
    rig.workers[0].wait_for_log("the group's offset was set from outside");
    assert!(rig.verdict().is_err_and(|problem| !problem.starts_with("0 outputs are missing")));
}
