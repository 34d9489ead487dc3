//! Workers with a `state_topic`: beside one without, four beside one, and the time of a move.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::backlog::{Backlog, run_until};
use crate::counter::Counter;
use crate::report::{Report, Row, Run, Target};
use crate::support::{Kafka, Sidecar, wait_until};

const PARTITIONS: i32 = 12;
const WINDOWS: &str = "window.size = 100\nselect = 'avg(value)'\nbatch_size = 1000";

/// A topic that workers read again and again, each time as a new group.
struct Hub<'a> {
    kafka: &'a Kafka,
    topic: String,
    counter: Counter,
}

impl<'a> Hub<'a> {
    fn new(kafka: &'a Kafka) -> Self {
        Self { kafka, topic: kafka.topic(PARTITIONS), counter: Counter::start() }
    }

    fn fill(&self, backlog: Backlog) {
        let mut sidecar = backlog.before(&self.kafka.sink(&self.topic), "batch_size = 5000");
        run_until(&mut sidecar, "points_delivered_total", backlog.points());
    }

    /// Returns the configuration of a new group's workers.
    fn config(&self, has_state_topic: bool, trigger: &str) -> String {
        let group = Kafka::name();
        let state = if has_state_topic { format!("state_topic = '{group}-state'") } else { String::new() };
        if has_state_topic {
            self.kafka.create_with(&format!("{group}-state"), PARTITIONS, &[("cleanup.policy", "compact")]);
        }
        let source = format!(
            "[sources.hub]\n{}topics = ['{}']\ngroup = '{group}'\nstart = 'beginning'\nsession_timeout = '2m'\n{state}",
            Kafka::at(self.kafka.port),
            self.topic
        );
        Sidecar::route(&source, &self.counter.receiver.sink(), trigger)
    }

    /// Runs one worker over the topic, until it has delivered all outputs and committed.
    fn read(&self, config: &str, points: usize, outputs: usize) -> Run {
        rustix::fs::sync();
        let (start, mut worker) = (Instant::now(), Sidecar::new(config).started());
        let time = self.counter.finish(outputs, start, worker.process()).time;
        Run { points, time, ..cost_once_committed(&mut [worker]) }
    }
}

/// Returns the sum of the workers' CPU time and the largest peak of their memory.
fn cost_once_committed(workers: &mut [Sidecar]) -> Run {
    let mut run = Run { points: 0, time: Duration::ZERO, cpu: Duration::ZERO, peak_memory: 0 };
    for worker in workers {
        worker.wait_for_metric("source_uncommitted_messages", 0);
        run.cpu += worker.process().cpu_time_with_children();
        run.peak_memory = run.peak_memory.max(worker.process().peak_memory_with_children());
    }
    run
}

pub fn run(report: &mut Report) {
    let (kafka, backlog) = (Kafka::start(), Backlog::usual(100));
    let (hub, points) = (Hub::new(&kafka), backlog.points());
    hub.fill(backlog);
    // These runs also warm the broker up.
    report.growth("A worker with `state_topic`: windows", Backlog::WAYS, |factors| {
        let (hub, backlog) = (Hub::new(&kafka), Backlog::small(100, factors));
        hub.fill(backlog);
        hub.read(&hub.config(true, WINDOWS), backlog.points(), backlog.points() / 100)
    });
    for (case, trigger, outputs) in
        [("forwarding", "batch_size = 1000", points), ("windows", WINDOWS, points / 100)]
    {
        report.rounds(|| {
            let [with, without] =
                [true, false].map(|has| hub.read(&hub.config(has, trigger), points, outputs));
            [Row::rate(
                &format!("A worker with `state_topic`: {case}"),
                with,
                without.time,
                Target::AtLeast(0.7),
            )]
        });
    }
    for (case, are_busy, target) in [
        ("Four busy workers, beside one", true, Target::AtMost(1.2)),
        ("Four workers that share a load which one could take", false, Target::None),
    ] {
        report.rounds(|| {
            [Row::cpu(case, [4, 1].map(|count| as_a_group(&kafka, backlog, count, are_busy)), target)]
        });
    }
    report.rounds(|| [change_of_owner(&kafka)]);
}

/// Has a balanced group of workers read the backlog that a sidecar publishes. If they `are_busy`, they are held until
/// all of it is in Kafka.
fn as_a_group(kafka: &Kafka, backlog: Backlog, count: usize, are_busy: bool) -> Run {
    let hub = Hub::new(kafka);
    let config = hub.config(true, WINDOWS);
    let mut workers = Vec::from_iter((0..count).map(|_| Sidecar::new(&config).started()));
    for worker in &workers {
        worker.wait_for_metric("source_partitions", PARTITIONS as usize / count);
    }
    let before = cost_once_committed(&mut workers).cpu;
    for worker in workers.iter_mut().filter(|_| are_busy) {
        worker.process().signal(Signal::STOP);
    }
    hub.fill(backlog);
    for worker in &mut workers {
        worker.process().signal(Signal::CONT);
    }
    wait_until("every window", || hub.counter.points() == backlog.points() / 100);
    let run = cost_once_committed(&mut workers);
    kafka.delete(&[&hub.topic]);
    Run { points: backlog.points(), cpu: run.cpu - before, ..run }
}

/// Times the move of all partitions to a worker with an empty `data_dir`: from the signal that stops their owner, whose
/// every window has just changed, until the next owner has closed all those windows.
fn change_of_owner(kafka: &Kafka) -> Row {
    const SERIES: usize = 100_000;
    let hub = Hub::new(kafka);
    let write = |time: i64| {
        for partition in 0..PARTITIONS {
            let devices = (partition as usize..SERIES / 10).step_by(PARTITIONS as usize);
            let record = |device| {
                let points = (0..10).map(|number| {
                    json!({"device": format!("root.plant.d{device}"), "measurement": format!("s{number}"), "timestamp": time, "value": 0.5})
                });
                format!("{}\n", Value::from_iter(points))
            };
            kafka.produce(&hub.topic, partition, &String::from_iter(devices.map(record)));
        }
    };
    let config = hub.config(true, "window.time = '1m'\nselect = 'avg(value)'\nbatch_size = 1000");
    let mut old = Sidecar::new(&config).started();
    old.wait_for_metric("source_partitions", PARTITIONS as usize);
    write(1_767_225_600_000);
    old.wait_for_metric("points_in_total", SERIES);
    let start = Instant::now();
    old.stop();
    let handed_over = start.elapsed();
    write(1_767_225_660_000);
    let (start, mut new) = (Instant::now(), Sidecar::new(&config).started());
    let time = handed_over + hub.counter.finish(SERIES, start, new.process()).time;
    Row::new(
        "100,000 series change owner, beside the limit",
        "s",
        [time.as_secs_f64(), 5.0],
        Target::AtMost(1.0),
    )
}
