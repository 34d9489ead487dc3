//! Asks the brokers where the partitions end. The calls block.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use super::member::KafkaConsumer;
use crate::model::{Assignment, PartitionId, clock_at};
use crate::net::kafka::{TIMEOUT, close_within, partition_count};

/// The result of one end-offset poll: our partitions, and where each ended at that time.
pub(super) struct EndOffsets {
    /// When the poll began.
    pub time: SystemTime,
    /// How many rebalances had happened by then.
    pub rebalances: u64,
    pub assignment: Assignment,
    /// A configured topic that does not exist, if there is one.
    pub missing_topic: Option<String>,
    /// The offsets from where reading begins at the earliest to the end, by topic and partition.
    extents: BTreeMap<(String, i32), Range<i64>>,
}

impl EndOffsets {
    /// Asks the brokers for the offsets of the partitions that are assigned to this member.
    pub fn take(client: &KafkaConsumer, source: &str, topics: &[String]) -> anyhow::Result<Self> {
        let time = SystemTime::now();
        let rebalances = client.context().rebalances.load(Relaxed);
        let ours = client.assignment()?;
        let mut missing_topic = None;
        let mut extents = BTreeMap::new();
        let mut assignment = Assignment { since: clock_at(time), ..Assignment::default() };
        for topic in topics {
            let count = partition_count(client.client(), topic)?;
            if count.is_none() {
                missing_topic = Some(topic.clone());
            }
            let count = count.unwrap_or(0);
            let mut own =
                BTreeSet::from_iter(ours.elements_for_topic(topic).iter().map(|one| one.partition() as u32));
            // A leased partition has stages of its own, so to any other stage it is as good as another
            // worker's.
            if client.context().state.is_some() {
                own.clear();
            }
            let foreign = (0..count).filter(|partition| !own.contains(partition));
            assignment
                .foreign
                .extend(foreign.map(|partition| PartitionId::of(source, topic, partition as i32)));
            assignment.topics.push((count, own.into_iter().collect()));
        }
        assignment.foreign.sort_unstable();
        if ours.count() > 0 {
            let ends = boundary_offsets(client, &ours, Offset::End)?;
            let oldest = boundary_offsets(client, &ours, Offset::Beginning)?;
            let committed = client.committed_offsets(ours, TIMEOUT)?;
            for end in ends.elements() {
                end.error()?;
                let offset = |list| offset_in(list, end.topic(), end.partition());
                let start = offset(&oldest).max(offset(&committed));
                extents.insert((end.topic().into(), end.partition()), start..offset(&ends));
            }
        }
        Ok(Self { time, rebalances, assignment, missing_topic, extents })
    }

    /// Returns the poll that reading should catch up with. An `earlier` one that is still being read stays,
    /// less what Kafka has deleted since.
    pub fn after(self, earlier: Option<Self>) -> Self {
        let Some(mut earlier) = earlier else { return self };
        for (partition, extent) in &mut earlier.extents {
            extent.start = self.extents.get(partition).map_or(extent.end, |now| now.start);
        }
        earlier
    }

    /// Returns each partition with the offset at which the group would begin to read it.
    pub fn starts(&self) -> impl Iterator<Item = (&str, i32, i64)> {
        self.extents.iter().map(|((topic, partition), extent)| (topic.as_str(), *partition, extent.start))
    }

    /// Returns how many records before these end offsets are still to be read.
    pub fn unread(&self, client: &KafkaConsumer) -> KafkaResult<i64> {
        let positions = client.position()?;
        let unread = |((topic, partition), extent): (&(String, i32), &Range<i64>)| {
            (extent.end - offset_in(&positions, topic, *partition).max(extent.start)).max(0)
        };
        Ok(self.extents.iter().map(unread).sum())
    }
}

/// Returns a partition's offset in the list, or 0 if the list has no numeric offset for it.
pub(super) fn offset_in(list: &TopicPartitionList, topic: &str, partition: i32) -> i64 {
    if let Some(Offset::Offset(offset)) = list.find_partition(topic, partition).map(|one| one.offset()) {
        offset
    } else {
        0
    }
}

/// Asks the brokers for each partition's oldest offset or its end, as `boundary` says.
pub(super) fn boundary_offsets(
    client: &KafkaConsumer,
    partitions: &TopicPartitionList,
    boundary: Offset,
) -> KafkaResult<TopicPartitionList> {
    let mut wanted = partitions.clone();
    wanted.set_all_offsets(boundary)?;
    client.offsets_for_times(wanted, TIMEOUT)
}

/// Commits a topic's end for a group that has not read it yet.
///
/// Left to each member, "the end" would move on whenever a partition changed hands before its first commit.
pub(super) fn begin_at_end(client: &KafkaConsumer, config: &ClientConfig, topic: &str) -> KafkaResult<()> {
    let Some(count) = partition_count(client.client(), topic)? else { return Ok(()) };
    let mut all = TopicPartitionList::new();
    all.add_partition_range(topic, 0, count as i32 - 1);
    let committed = client.committed_offsets(all.clone(), TIMEOUT)?;
    for partition in committed.elements() {
        partition.error()?;
    }
    if committed.elements().iter().any(|one| matches!(one.offset(), Offset::Offset(_))) {
        return Ok(());
    }
    let ends = boundary_offsets(client, &all, Offset::End)?;
    for partition in ends.elements() {
        partition.error()?;
    }
    // A static member that commits before it has joined is fenced, so a client without its id does it.
    let non_member: BaseConsumer = config.clone().remove("group.instance.id").create()?;
    let outcome = non_member.commit(&ends, CommitMode::Sync);
    close_within(Duration::ZERO, move || drop(non_member));
    match outcome {
        // Only a member may commit for a group that has any.
        Err(KafkaError::ConsumerCommit(Code::UnknownMemberId | Code::RebalanceInProgress)) => {
            client.context().begin_when_assigned(&ends);
            Ok(())
        }
        outcome => outcome,
    }
}
