//! Reads the committed state of newly assigned partitions, from their caches and the state topic. The calls
//! block.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{bail, ensure};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{Message, Offset, TopicPartitionList};
use tokio_util::sync::CancellationToken;

use super::cache::Cache;
use super::records::{Changes, CommitRecord, Marker, Records};
use super::topic::{TopicFacts, explain};
use crate::model::{clock_at, micros};
use crate::net::kafka::{self, close_within};
use crate::source::kafka::Settings;
use crate::store::Store;

const POLL: Duration = Duration::from_millis(100);

/// The state of one partition, while it is read.
pub struct Restore {
    /// The start of its records' keys.
    prefix: String,
    partition: i32,
    /// Where its state ends, if the group's offset says so. Otherwise it is read to the topic's end.
    marker: Option<Marker>,
    /// The offset in the state topic from which on records are missing from `records`.
    from: Option<i64>,
    is_done: bool,
    pub records: Records,
    /// The records that its cache lacks.
    pub uncached: Changes,
}

impl Restore {
    /// Begins with the cache, if Kafka still has every change since that was written.
    pub fn new(
        prefix: String,
        partition: i32,
        marker: Option<Marker>,
        cache: &Cache,
        store: &Store,
        topic: TopicFacts,
    ) -> anyhow::Result<Self> {
        let mut restore = Self {
            prefix,
            partition,
            marker,
            from: None,
            is_done: false,
            records: Records::new(),
            uncached: Changes::new(),
        };
        if let Some(marker) = marker
            && let Some((records, offset)) = cache.load(store)?
            && let Ok(Some(commit)) = CommitRecord::find_in(&records)
        {
            let is_recent = clock_at(SystemTime::now()) - commit.time < micros(topic.tombstone_retention / 2);
            if commit.lineage == marker.lineage
                && (offset == marker.offset || (offset < marker.offset && is_recent))
            {
                // The cache's last record is read again, which shows that the topic is still the same one.
                restore.from = Some(offset);
                restore.records = records;
            }
        }
        Ok(restore)
    }

    pub fn has_used_cache(&self) -> bool {
        self.from.is_some()
    }

    /// Applies a record of the partition's part of the state topic, if it is one of ours.
    fn take(&mut self, offset: i64, key: &[u8], value: Option<&[u8]>) {
        if self.is_done || self.from.is_some_and(|from| offset < from) {
            return;
        }
        self.is_done = self.marker.is_some_and(|marker| offset >= marker.offset);
        let own_key = key.strip_prefix(self.prefix.as_bytes()).and_then(|key| str::from_utf8(key).ok());
        if let Some(key) = own_key {
            self.uncached.insert(key.into(), value.map(Vec::from));
        }
    }

    /// Applies what was read to `records`, and checks that it is the state which the group's offset belongs
    /// to.
    fn finish(&mut self, state_topic: &str) -> anyhow::Result<()> {
        for (key, value) in &self.uncached {
            match value {
                Some(value) => {
                    self.records.insert(key.clone(), value.clone());
                }
                None => {
                    self.records.remove(key);
                }
            }
        }
        let Some(marker) = self.marker else { return Ok(()) };
        let commit = CommitRecord::find_in(&self.records)?
            .filter(|_| self.uncached.contains_key(super::records::COMMIT_KEY));
        ensure!(
            commit.is_some_and(|commit| commit.lineage == marker.lineage),
            lost_state(state_topic, self.partition)
        );
        Ok(())
    }
}

fn lost_state(state_topic: &str, partition: i32) -> String {
    format!(
        "partition {partition} of the state topic {state_topic} lacks the state that the group's offset belongs to; \
         if that topic was deleted or `state_topic` was changed, stop all workers and reset the group's offsets, \
         which goes on without that state"
    )
}

/// Reads the state of all these partitions. Fails if nothing comes for `patience`, as an open transaction of
/// another worker can hold committed records back for a while.
pub fn read(
    restores: &mut [Restore],
    settings: &Settings,
    state_topic: &str,
    group: &str,
    patience: Duration,
    stop: &CancellationToken,
) -> anyhow::Result<()> {
    let mut config = settings.cluster.config(&[
        ("group.id", group),
        ("enable.auto.commit", "false"),
        ("enable.partition.eof", "true"),
        ("auto.offset.reset", "error"),
        ("fetch.wait.max.ms", "10"),
        ("fetch.queue.backoff.ms", "2"),
        ("queued.max.messages.kbytes", "16384"),
    ])?;
    let consumer: BaseConsumer =
        config.set("isolation.level", "read_committed").create().map_err(kafka::invalid)?;
    let outcome = read_with(&consumer, restores, state_topic, patience, stop);
    close_within(Duration::ZERO, move || drop(consumer));
    outcome?;
    restores.iter_mut().try_for_each(|restore| restore.finish(state_topic))
}

/// Polls the state topic until each restore has come to its end.
fn read_with(
    consumer: &BaseConsumer,
    restores: &mut [Restore],
    state_topic: &str,
    patience: Duration,
    stop: &CancellationToken,
) -> anyhow::Result<()> {
    // The partitions of several input topics can have one number, and so share a partition of the state
    // topic.
    let mut open = BTreeMap::<i32, Vec<&mut Restore>>::new();
    for restore in restores {
        open.entry(restore.partition).or_default().push(restore);
    }
    let mut starts = TopicPartitionList::new();
    for (partition, sharing) in &open {
        let from = sharing.iter().map(|restore| restore.from).min().flatten();
        starts.add_partition_offset(
            state_topic,
            *partition,
            from.map_or(Offset::Beginning, Offset::Offset),
        )?;
    }
    consumer.assign(&starts)?;
    let mut last_progress = Instant::now();
    let mut at_end = None;
    while let Some((first, _)) = open.first_key_value() {
        ensure!(!stop.is_cancelled(), "the source was stopped while it read its state");
        if last_progress.elapsed() > patience {
            match at_end {
                Some(partition) => bail!(lost_state(state_topic, partition)),
                None => bail!("partition {first} of the state topic {state_topic} cannot be read in time"),
            }
        }
        let partition = match consumer.poll(POLL) {
            Some(Ok(record)) => {
                last_progress = Instant::now();
                for restore in open.get_mut(&record.partition()).into_iter().flatten() {
                    restore.take(record.offset(), record.key().unwrap_or_default(), record.payload());
                }
                record.partition()
            }
            Some(Err(KafkaError::PartitionEOF(partition))) => {
                for restore in open.get_mut(&partition).into_iter().flatten() {
                    restore.is_done |= restore.marker.is_none();
                }
                at_end = Some(partition);
                partition
            }
            Some(Err(cause)) => match cause.rdkafka_error_code() {
                Some(Code::TopicAuthorizationFailed) => return Err(explain(cause, state_topic, "READ")),
                Some(Code::AutoOffsetReset) => bail!(lost_state(state_topic, *first)),
                // The library tries again by itself.
                _ => continue,
            },
            None => continue,
        };
        if open.get(&partition).is_none_or(|sharing| sharing.iter().all(|restore| restore.is_done)) {
            open.remove(&partition);
            at_end.take_if(|at_end| *at_end == partition);
        }
    }
    Ok(())
}
