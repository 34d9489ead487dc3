//! Workers with a `state_topic`, whose state and progress follow the Kafka partition.

mod definitions;
mod moves;
mod topic;
mod torture;
mod upgrade;

use std::ops::Range;
use std::sync::Arc;

use serde_json::json;

use crate::kafka::{QUICK, wait_for_balance};
use crate::support::*;

/// A trigger's keys for the sum of every four points.
const SUMS: &str = "window = { size = 4 }\nselect = 'sum(value)'\n";

/// A topic, and the workers' source for it.
struct Hub {
    kafka: Arc<Kafka>,
    topic: String,
    partitions: i32,
}

impl Hub {
    fn new(partitions: i32) -> Self {
        let kafka = Kafka::shared();
        Self { topic: kafka.topic(partitions), kafka, partitions }
    }

    fn state_topic(&self) -> String {
        format!("{}-state", self.topic)
    }

    fn source(&self) -> String {
        source(&self.kafka, &self.topic)
    }

    /// The configuration of a worker with the sink `out` and the trigger `all`.
    fn config(&self, sink: &str, trigger: &str) -> String {
        Sidecar::route(&self.source(), sink, trigger)
    }

    /// Starts a worker that is to own all partitions, and waits until it does.
    #[track_caller]
    fn alone(&self, config: &str) -> Sidecar {
        let worker = Sidecar::new(config).started();
        worker.wait_for_metric("source_partitions", self.partitions as usize);
        worker
    }

    /// Writes the series `root.d<partition>.s` to each partition. A point's value is its time.
    fn write(&self, times: Range<i64>) {
        for partition in 0..self.partitions {
            let lines = crate::kafka::points(&format!("root.d{partition}"), times.clone());
            self.kafka.produce(&self.topic, partition, &lines);
        }
    }

    fn write_point(&self, partition: i32, device: &str, measurement: &str, time: i64, value: i64) {
        let point = json!({"device": device, "measurement": measurement, "timestamp": time, "value": value});
        self.kafka.produce(&self.topic, partition, &format!("{point}\n"));
    }

    fn offsets(&self) -> Vec<i64> {
        self.kafka.offsets(&self.topic, self.partitions)()
    }

    /// Waits until the group has this offset for each partition.
    #[track_caller]
    fn wait_for_commit(&self, offset: i64) {
        let offsets = self.kafka.offsets(&self.topic, self.partitions);
        wait_until(&format!("the offset {offset}"), || offsets().iter().all(|own| *own == offset));
    }
}

fn source(kafka: &Kafka, topic: &str) -> String {
    kafka.source(topic, &format!("{QUICK}\nstate_topic = '{topic}-state'"))
}

/// Returns each point as `device@timestamp=value`, sorted.
fn described(points: &[Point]) -> Vec<String> {
    let mut all = Vec::from_iter(
        points.iter().map(|point| format!("{}@{}={}", point.device, point.timestamp, point.value)),
    );
    all.sort();
    all
}
