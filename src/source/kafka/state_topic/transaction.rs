//! Commits records of the state topic together with the group's offsets. The calls block.
//!
//! The offsets go with this member's generation of the group. So Kafka refuses the whole transaction of a
//! worker that has lost its place in the group, whatever that worker believes.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use rdkafka::consumer::ConsumerGroupMetadata;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};
use rdkafka::{ClientConfig, ClientContext, Message, Offset, TopicPartitionList};

use super::records::{COMMIT_KEY, Changes, CommitRecord, Marker};
use super::topic::explain;
use crate::model::{PartitionId, clock_at};
use crate::net::kafka::{self, close_within};
use crate::source::kafka::Settings;

/// The time between two looks at the records that are on their way.
const POLL: Duration = Duration::from_millis(1);

/// One partition's part of a commit.
pub struct PartitionCommit {
    pub lease: PartitionId,
    pub topic: String,
    pub partition: i32,
    /// The start of its records' keys.
    pub prefix: String,
    /// The offset to commit.
    pub next: i64,
    pub lineage: u64,
    pub changes: Changes,
}

/// Keeps what the brokers have answered to a transaction's records.
#[derive(Default)]
struct Deliveries {
    /// The offset of each commit record, with its number among the partitions, counted from 1.
    offsets: Mutex<Vec<(usize, i64)>>,
    error: Mutex<Option<KafkaError>>,
}

impl ClientContext for Deliveries {}

impl ProducerContext for Deliveries {
    /// A commit record's number among the partitions, counted from 1. Any other record has zero.
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, number: usize) {
        match result {
            Ok(_) if number == 0 => {}
            Ok(record) => self.offsets.lock().push((number, record.offset())),
            Err((error, _)) => {
                self.error.lock().get_or_insert_with(|| error.clone());
            }
        }
    }
}

/// One worker's transactional producer.
pub struct Committer {
    config: ClientConfig,
    state_topic: String,
    timeout: Duration,
    /// The producer, which is `None` before the first transaction, and after one whose outcome is unknown.
    producer: Option<BaseProducer<Deliveries>>,
}

impl Committer {
    /// Prepares a producer, which connects for its first transaction. `id` must be this worker's alone. Kafka
    /// aborts a transaction that has been open for `timeout`.
    pub fn new(settings: &Settings, state_topic: &str, id: &str, timeout: Duration) -> anyhow::Result<Self> {
        let config = settings.cluster.config(&[
            ("transactional.id", id),
            ("transaction.timeout.ms", &timeout.as_millis().to_string()),
            ("compression.type", "lz4"),
            ("queue.buffering.max.kbytes", "16384"),
            ("retry.backoff.ms", "10"),
            ("allow.auto.create.topics", "false"),
        ])?;
        Ok(Self { config, state_topic: state_topic.into(), timeout, producer: None })
    }

    /// Commits all partitions or none, and adds each one's commit record to its changes. Returns the offsets
    /// of those records. After a failure, the same partitions can be given again.
    pub fn commit(
        &mut self,
        partitions: &mut [PartitionCommit],
        group: &ConsumerGroupMetadata,
    ) -> anyhow::Result<Vec<i64>> {
        let producer = match self.producer.take() {
            Some(producer) => producer,
            None => self.connect()?,
        };
        let outcome = self.transact(&producer, partitions, group);
        // A new producer's start settles a transaction that could not be aborted.
        if outcome.is_ok() || self.abort(&producer) {
            self.producer = Some(producer);
        } else {
            close_within(Duration::ZERO, move || drop(producer));
        }
        outcome.map_err(|cause| match cause.downcast() {
            Ok(error) => explain(error, &self.state_topic, "WRITE"),
            Err(other) => other,
        })
    }

    fn connect(&self) -> anyhow::Result<BaseProducer<Deliveries>> {
        let producer: BaseProducer<Deliveries> =
            self.config.create_with_context(Deliveries::default()).map_err(kafka::invalid)?;
        producer
            .init_transactions(self.timeout)
            .map_err(|cause| explain(cause, &self.state_topic, "WRITE"))?;
        Ok(producer)
    }

    /// Aborts the open transaction, and returns whether the producer can go on.
    fn abort(&self, producer: &BaseProducer<Deliveries>) -> bool {
        producer.in_flight_count() == 0 && producer.abort_transaction(kafka::TIMEOUT).is_ok()
    }

    fn transact(
        &self,
        producer: &BaseProducer<Deliveries>,
        partitions: &mut [PartitionCommit],
        group: &ConsumerGroupMetadata,
    ) -> anyhow::Result<Vec<i64>> {
        let deadline = Instant::now() + self.timeout;
        let deliveries = producer.context();
        deliveries.offsets.lock().clear();
        deliveries.error.lock().take();
        producer.begin_transaction()?;
        for (number, part) in (1..).zip(&mut *partitions) {
            part.changes.remove(COMMIT_KEY);
            for (key, value) in &part.changes {
                self.send(producer, part, key, value.as_deref(), 0, deadline)?;
            }
            let commit =
                CommitRecord { next: part.next, lineage: part.lineage, time: clock_at(SystemTime::now()) }
                    .encode();
            self.send(producer, part, COMMIT_KEY, Some(&commit), number, deadline)?;
            part.changes.insert(COMMIT_KEY.into(), Some(commit));
        }
        while producer.in_flight_count() > 0 {
            wait_for_brokers(producer, deadline)?;
        }
        let refusal = deliveries.error.lock().take();
        if let Some(error) = refusal {
            return Err(cause_of(error, producer).into());
        }

        let mut ends = std::mem::take(&mut *deliveries.offsets.lock());
        ends.sort_unstable();
        ensure!(
            ends.len() == partitions.len() && ends.iter().all(|(_, end)| *end >= 0),
            "Kafka did not say where the state ends"
        );
        let mut offsets = TopicPartitionList::new();
        for (part, (_, end)) in partitions.iter().zip(&ends) {
            let mut entry = offsets.add_partition(&part.topic, part.partition);
            entry.set_offset(Offset::Offset(part.next))?;
            entry.set_metadata(Marker { lineage: part.lineage, offset: *end }.encode());
        }
        producer.send_offsets_to_transaction(&offsets, group, self.timeout)?;
        producer.commit_transaction(self.timeout)?;
        Ok(ends.into_iter().map(|(_, end)| end).collect())
    }

    /// Queues one record, and waits while the library's queue is full.
    fn send(
        &self,
        producer: &BaseProducer<Deliveries>,
        part: &PartitionCommit,
        key: &str,
        value: Option<&[u8]>,
        number: usize,
        deadline: Instant,
    ) -> anyhow::Result<()> {
        let full_key = [&part.prefix, key].concat();
        let mut record = BaseRecord::<str, [u8], usize>::with_opaque_to(&self.state_topic, number);
        record = record.partition(part.partition).key(&full_key);
        record.payload = value;
        loop {
            match producer.send(record) {
                Ok(()) => return Ok(()),
                Err((KafkaError::MessageProduction(Code::QueueFull), unsent)) => record = unsent,
                Err((error @ KafkaError::MessageProduction(Code::MessageSizeTooLarge), _)) => {
                    return Err(anyhow::anyhow!("{error}"))
                        .context(format!("the key {key:.100?} of a trigger's state is too long"));
                }
                Err((error, _)) => return Err(cause_of(error, producer).into()),
            }
            wait_for_brokers(producer, deadline)?;
        }
    }
}

/// Returns why the transaction has failed, since its records are then refused or discarded without that
/// reason. The library gives it as the answer to any step, and refuses this one in any case.
fn cause_of(error: KafkaError, producer: &BaseProducer<Deliveries>) -> KafkaError {
    producer
        .begin_transaction()
        .err()
        .filter(|cause| cause.rdkafka_error_code() != Some(Code::State))
        .unwrap_or(error)
}

/// Serves the brokers' answers for a moment.
fn wait_for_brokers(producer: &BaseProducer<Deliveries>, deadline: Instant) -> anyhow::Result<()> {
    ensure!(Instant::now() < deadline, "the brokers did not take the state within `session_timeout`");
    producer.poll(POLL);
    Ok(())
}

impl Drop for Committer {
    fn drop(&mut self) {
        if let Some(producer) = self.producer.take() {
            close_within(Duration::ZERO, move || drop(producer));
        }
    }
}
