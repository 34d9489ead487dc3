//! Our own record of how far each partition is read.
//!
//! The group's offsets say where reading goes on. But Kafka forgets them after a week without members, and
//! the library then begins at the oldest record without a word. This record tells whether any were missed.

use std::collections::BTreeMap;

use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaResult;
use rdkafka::{Offset, TopicPartitionList};
use tracing::{error, warn};

use super::end_offsets::{boundary_offsets, offset_in};
use super::member::{KafkaConsumer, PartitionOffset};
use crate::journal::Checkpoints;
use crate::net::kafka::TIMEOUT;
use crate::source::SourceWriter;

/// The value of a topic's [`begun_key`].
pub(super) const BEGUN: [u8; 1] = [2];
/// The value of a topic's [`begun_key`] from release 0.1.0. That release recorded no positions.
const BEGUN_WITHOUT_POSITIONS: [u8; 1] = [1];

/// Returns the key of the checkpoint that says that the group has begun to read the topic.
pub(super) fn begun_key(group: &str, topic: &str) -> String {
    format!("/kafka-begun-1/{topic}/{group}")
}

/// The read positions of one consumer group, kept in the journal's checkpoints.
pub(super) struct Positions {
    group: String,
    /// The first unread offset, by topic and partition. A topic's offsets are stored together, as JSON.
    topics: BTreeMap<String, BTreeMap<i32, i64>>,
    /// The topics of which this `data_dir` may also have read partitions that have no position.
    pub incomplete_topics: Vec<String>,
}

/// Returns the key of the checkpoint that holds a topic's positions.
fn key(group: &str, topic: &str) -> String {
    format!("/kafka-positions-1/{topic}/{group}")
}

impl Positions {
    /// Loads the saved positions of the topics.
    pub fn new(group: String, topics: &[String], writer: &SourceWriter, checkpoints: &Checkpoints) -> Self {
        let saved = |topic: &String| {
            let checkpoint = writer.own_checkpoints(checkpoints).find(|(own, _)| *own == key(&group, topic));
            (
                topic.clone(),
                checkpoint.and_then(|(_, json)| serde_json::from_slice(json).ok()).unwrap_or_default(),
            )
        };
        let is_incomplete = |topic: &&String| {
            let begun = begun_key(&group, topic);
            writer
                .own_checkpoints(checkpoints)
                .any(|(key, value)| key == begun && value == BEGUN_WITHOUT_POSITIONS)
        };
        Self {
            topics: topics.iter().map(saved).collect(),
            incomplete_topics: topics.iter().filter(is_incomplete).cloned().collect(),
            group,
        }
    }

    /// Returns each topic and partition that has a position, with that position.
    pub fn all(&self) -> impl Iterator<Item = ((String, i32), i64)> {
        self.topics.iter().flat_map(|(topic, positions)| {
            positions.iter().map(|(partition, next)| ((topic.clone(), *partition), *next))
        })
    }

    /// Counts a gap for each partition whose offset Kafka has forgotten, along with records that we have not
    /// read.
    pub fn check(&mut self, client: &KafkaConsumer, topic: &str, partitions: u32) -> KafkaResult<()> {
        let Some(positions) = self.topics.get(topic).filter(|positions| !positions.is_empty()) else {
            return Ok(());
        };
        let mut known = TopicPartitionList::new();
        for (partition, _) in positions.range(..partitions as i32) {
            known.add_partition(topic, *partition);
        }
        if known.count() == 0 {
            return Ok(());
        }
        let committed = client.committed_offsets(known.clone(), TIMEOUT)?;
        let oldest_offsets = boundary_offsets(client, &known, Offset::Beginning)?;
        let mut gaps = Vec::new();
        for one in committed.elements().iter().filter(|one| one.offset() == Offset::Invalid) {
            one.error()?;
            let partition = one.partition();
            let oldest = offset_in(&oldest_offsets, topic, partition);
            let next = positions.get(&partition).copied().unwrap_or(oldest);
            if oldest > next {
                gaps.push((partition, next, oldest));
            } else if oldest < next {
                warn!(topic, partition, "Kafka has forgotten the group's offset, so records come again");
            }
        }
        for (partition, next, oldest) in gaps {
            client.context().metrics.offsets_reset.inc();
            error!(
                topic,
                partition,
                records = oldest - next,
                "gap: Kafka has forgotten the group's offset, and deleted records that this worker has not read"
            );
            self.advance(client, [(topic, partition, oldest)]);
        }
        Ok(())
    }

    /// Records where the library stands, and has the group commit it in turn with what was taken.
    ///
    /// The library stands past a transaction's marker, which is no record. An offset short of that would seem
    /// lost once Kafka empties the partition.
    pub fn follow(&mut self, client: &KafkaConsumer) -> KafkaResult<()> {
        let positions = client.position()?;
        let positions = positions.elements();
        let known = positions.iter().filter_map(|one| match one.offset() {
            Offset::Offset(next) => Some((one.topic(), one.partition(), next)),
            _ => None,
        });
        let moved = self.advance(client, known);
        let mut inbox = client.context().inbox.lock();
        for offset in moved {
            offset.replace_in(inbox.acks());
        }
        Ok(())
    }

    /// Records where reading begins in partitions from which nothing has been taken.
    pub fn begin<'a>(
        &mut self,
        client: &KafkaConsumer,
        starts: impl Iterator<Item = (&'a str, i32, i64)>,
    ) -> KafkaResult<()> {
        let positions = client.position()?;
        let is_unread = |(topic, partition, _): &(&str, i32, i64)| {
            positions.find_partition(topic, *partition).is_some_and(|one| one.offset() == Offset::Invalid)
        };
        self.advance(client, starts.filter(is_unread));
        Ok(())
    }

    /// Records new offsets, and returns those that have changed. They are stored with the next frame of the
    /// journal.
    fn advance<'a>(
        &mut self,
        client: &KafkaConsumer,
        offsets: impl IntoIterator<Item = (&'a str, i32, i64)>,
    ) -> Vec<PartitionOffset> {
        let mut moved = Vec::new();
        for (topic, partition, next) in offsets {
            let Some(positions) = self.topics.get_mut(topic) else { continue };
            let previous = positions.insert(partition, next);
            if previous != Some(next) {
                moved.push(PartitionOffset { topic: topic.into(), partition, next });
            }
        }
        let has_moved = |topic: &String| moved.iter().any(|offset| *offset.topic == **topic);
        for (topic, positions) in self.topics.iter().filter(|(topic, _)| has_moved(topic)) {
            let json = serde_json::to_vec(positions).unwrap_or_default();
            client.context().inbox.lock().writer.set_checkpoint(&key(&self.group, topic), json);
        }
        moved
    }
}
