//! Asks the brokers where the partitions end. The calls block.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use anyhow::anyhow;
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::{Offset, TopicPartitionList};

use super::member::Client;
use crate::model::{Assignment, Share};
use crate::net::kafka::{TIMEOUT, partition_count};

/// Our partitions as they were at one time.
pub(super) struct Survey {
    pub time: SystemTime,
    pub rebalances: u64,
    pub assignment: Assignment,
    /// Topic, partition, where reading begins if nothing was read yet, and the end.
    extents: Vec<(String, i32, i64, i64)>,
}

impl Survey {
    pub fn take(client: &Client, source: &str, topics: &[String]) -> anyhow::Result<Self> {
        let (time, rebalances) = (SystemTime::now(), client.context().rebalances.load(Relaxed));
        let (ours, mut assignment) = (client.assignment()?, Assignment::default());
        for topic in topics {
            let count = partition_count(client.client(), topic)?
                .ok_or_else(|| anyhow!("there is no topic {topic}"))?;
            let own =
                BTreeSet::from_iter(ours.elements_for_topic(topic).iter().map(|one| one.partition() as u32));
            let foreign = (0..count).filter(|partition| !own.contains(partition));
            assignment.foreign.extend(foreign.map(|partition| Share::of(source, topic, partition as i32)));
            assignment.topics.push((count, own.into_iter().collect()));
        }
        assignment.foreign.sort_unstable();
        let mut extents = Vec::new();
        if ours.count() > 0 {
            let (ends, positions) = (edges(client, &ours, Offset::End)?, client.position()?);
            let mut starts = Vec::new();
            if positions.elements().iter().any(|one| !matches!(one.offset(), Offset::Offset(_))) {
                starts = vec![
                    edges(client, &ours, Offset::Beginning)?,
                    client.committed_offsets(ours.clone(), TIMEOUT)?,
                ];
            }
            for end in ends.elements() {
                end.error()?;
                let offset = |list| offset_in(list, end.topic(), end.partition());
                let start = starts.iter().map(offset).max().unwrap_or(0);
                extents.push((end.topic().into(), end.partition(), start, offset(&ends)));
            }
        }
        Ok(Self { time, rebalances, assignment, extents })
    }

    /// How many of the records that there were are still to be read.
    pub fn unread(&self, client: &Client) -> KafkaResult<i64> {
        let positions = client.position()?;
        let unread = |(topic, partition, start, end): &(String, i32, i64, i64)| {
            (end - offset_in(&positions, topic, *partition).max(*start)).max(0)
        };
        Ok(self.extents.iter().map(unread).sum())
    }
}

fn offset_in(list: &TopicPartitionList, topic: &str, partition: i32) -> i64 {
    if let Some(Offset::Offset(offset)) = list.find_partition(topic, partition).map(|one| one.offset()) {
        offset
    } else {
        0
    }
}

fn edges(client: &Client, partitions: &TopicPartitionList, edge: Offset) -> KafkaResult<TopicPartitionList> {
    let mut wanted = partitions.clone();
    wanted.set_all_offsets(edge)?;
    client.offsets_for_times(wanted, TIMEOUT)
}

/// Commits a topic's end for a group that has not read it yet.
///
/// Left to each member, "the end" would move on whenever a partition changed hands before its first commit.
pub(super) fn begin_at_end(client: &Client, topic: &str) -> KafkaResult<()> {
    let Some(count) = partition_count(client.client(), topic)? else { return Ok(()) };
    let mut all = TopicPartitionList::new();
    all.add_partition_range(topic, 0, count as i32 - 1);
    let committed = client.committed_offsets(all.clone(), TIMEOUT)?;
    committed.elements().iter().try_for_each(|one| one.error())?;
    if committed.elements().iter().any(|one| matches!(one.offset(), Offset::Offset(_))) {
        return Ok(());
    }
    let ends = edges(client, &all, Offset::End)?;
    ends.elements().iter().try_for_each(|one| one.error())?;
    match client.commit(&ends, CommitMode::Sync) {
        // The group has members, so it has begun.
        Err(KafkaError::ConsumerCommit(Code::UnknownMemberId | Code::RebalanceInProgress)) => Ok(()),
        outcome => outcome,
    }
}
