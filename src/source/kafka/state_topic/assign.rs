//! Begins the leases of newly assigned partitions, each with its committed state and offset.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use anyhow::Context;
use rdkafka::consumer::Consumer;
use rdkafka::{Offset, TopicPartitionList};
use tracing::{info, warn};

use super::cache::Cache;
use super::partition::{CacheBacklog, OwnedPartition, SavedRows};
use super::records::{ChangeSet, CommitRecord, DECODER, Marker, key_prefix};
use super::restore::{self, Restore};
use super::{StateTopic, topic};
use crate::lease::{Lease, LocalState, SavedStates};
use crate::model::{Assignment, PartitionId, clock_at};
use crate::net::kafka::partition_count;
use crate::source::kafka::end_offsets::{boundary_offsets, offset_in};
use crate::source::kafka::member::KafkaConsumer;

impl StateTopic {
    /// Restores the partitions, and has the library read each from the offset that its state belongs to.
    pub fn assign(&mut self, client: &KafkaConsumer, assigned: &TopicPartitionList) -> anyhow::Result<()> {
        let Some(highest) = assigned.elements().iter().map(|one| one.partition()).max() else {
            return Ok(());
        };
        let began = Instant::now();
        if highest as u32 >= self.facts.partitions {
            self.facts.partitions = partition_count(client.client(), &self.name)?.unwrap_or(0);
            topic::check_partitions(&self.name, self.facts.partitions, highest as u32 + 1)?;
        }
        // This waits until any transaction of the partitions' last owner has ended.
        let committed = client
            .committed_offsets(assigned.clone(), self.patience())
            .context("cannot read the group's offsets")?;
        let mut restores = Vec::new();
        for one in committed.elements() {
            one.error()?;
            let prefix = key_prefix(&self.group, one.topic());
            let cache = Cache::new(&self.name, &prefix, one.partition());
            restores.push(Restore::new(
                prefix,
                one.partition(),
                Marker::decode(one.metadata()),
                &cache,
                &self.store,
                self.facts,
            )?);
        }
        restore::read(&mut restores, &self.settings, &self.name, &self.group, self.patience(), &self.stop)?;

        let oldest = boundary_offsets(client, assigned, Offset::Beginning)?;
        let counts = self
            .settings
            .topics
            .iter()
            .map(|topic| Ok(partition_count(client.client(), topic)?.unwrap_or(0)));
        let counts = counts.collect::<anyhow::Result<Vec<u32>>>()?;
        let records: usize = restores.iter().map(|restore| restore.records.len()).sum();
        let from_kafka: usize = restores.iter().map(|restore| restore.uncached.len()).sum();
        let mut without_state = Vec::new();
        for (one, restore) in committed.elements().iter().zip(restores) {
            let topic = one.topic();
            let partition = one.partition();
            let mut wanted =
                assigned.find_partition(topic, partition).context("a partition is no longer assigned")?;
            let commit = CommitRecord::find_in(&restore.records)?;
            // Reading begins at the first of these that is known: the group's offset, the state's own, the
            // start of a new topic, and the partition's oldest record.
            let next = match (one.offset(), commit, wanted.offset()) {
                (Offset::Offset(next), ..)
                | (_, Some(CommitRecord { next, .. }), _)
                | (.., Offset::Offset(next)) => next,
                _ => offset_in(&oldest, topic, partition),
            };
            let is_local = self.local.position(topic, partition) == Some(next);
            if let Some(commit) = commit.filter(|commit| commit.next != next && !is_local) {
                warn!(
                    topic,
                    partition,
                    state_at = commit.next,
                    reading_from = next,
                    "the group's offset was set from outside; the state is kept, so results that span the jump can be wrong"
                );
            }
            let has_state =
                commit.is_some() || self.local.state_of(topic, partition, None) != LocalState::None;
            if !has_state && next > offset_in(&oldest, topic, partition) {
                without_state.push(format!("{topic}/{partition}"));
            }
            wanted.set_offset(Offset::Offset(next))?;
            let assignment = self.assignment_of(topic, partition, &counts);
            self.begin_lease(client, (topic, partition), next, assignment, restore)?;
        }
        if !without_state.is_empty() {
            warn!(
                partitions = without_state.join(" "),
                "neither the state topic nor data_dir has a state for these partitions, so windows and alerts begin empty at the group's offset; unless the group is new, check the first results"
            );
        }
        let seconds = began.elapsed().as_secs_f64();
        info!(partitions = assigned.count(), records, from_kafka, seconds, "the partitions' state is read");
        Ok(())
    }

    /// Returns an assignment of just one partition. `counts` are the partitions of each topic.
    fn assignment_of(&self, own_topic: &str, partition: i32, counts: &[u32]) -> Assignment {
        let mut assignment = Assignment { since: clock_at(SystemTime::now()), ..Assignment::default() };
        assignment.key_depth = self.settings.key_depth.map(|depth| depth.0);
        for (topic, count) in self.settings.topics.iter().zip(counts) {
            let own = (topic == own_topic).then_some(partition as u32);
            let foreign = (0..*count).filter(|other| Some(*other) != own);
            assignment
                .foreign
                .extend(foreign.map(|other| PartitionId::of(&self.source, topic, other as i32)));
            assignment.topics.push((*count, own.into_iter().collect()));
        }
        assignment.foreign.sort_unstable();
        assignment
    }

    /// Hands a partition's state to the decoder, the dead letters and the stages.
    fn begin_lease(
        &mut self,
        client: &KafkaConsumer,
        (topic, partition): (&str, i32),
        next: i64,
        assignment: Assignment,
        restore: Restore,
    ) -> anyhow::Result<()> {
        let commit = CommitRecord::find_in(&restore.records)?;
        let SavedRows { mut by_stage, mut decoder, letters } = SavedRows::read(&restore.records)?;
        by_stage.retain(|stage, _| self.leases.is_read_by(&self.source, stage));
        let mut rows = ChangeSet::new(&restore.records);
        let local_state = self.local.state_of(topic, partition, commit);
        if let LocalState::Adopt(_) = local_state {
            rows.remove_others(DECODER, &BTreeSet::new());
            decoder.clone_from(&self.local.decoder);
            for (key, value) in &decoder {
                rows.set(DECODER, key, Some(value));
            }
        }
        let mut saved = SavedStates::default();
        saved.by_stage = by_stage;
        let mut inbox = client.context().inbox.lock();
        let lease = Arc::new(Lease {
            id: PartitionId::of(&self.source, topic, partition).leased(),
            source: self.source.clone(),
            partition: format!("{topic}/{partition}"),
            from: inbox.writer.journal().head(),
            began: assignment.since,
            assignment,
            local_state,
            saved: saved.into(),
            decoder: decoder.clone().into(),
            session: self.session.clone(),
            has_ended: false.into(),
        });
        inbox.add_partition(lease.id, &decoder);
        let prefix = key_prefix(&self.group, topic);
        let cache = Cache::new(&self.name, &prefix, partition);
        let mut owned = OwnedPartition {
            lease: lease.clone(),
            topic: topic.into(),
            partition,
            prefix,
            lineage: commit.map_or_else(|| fastrand::u64(..), |commit| commit.lineage),
            next,
            last_record: None,
            at_barrier: None,
            committed: next,
            has_committed: false,
            rows,
            cache_backlog: Some(CacheBacklog {
                cache,
                replaces: !restore.has_used_cache(),
                changes: restore.uncached,
            }),
            letters: [].into(),
        };
        owned.import_letters(letters, &self.dead_letters)?;
        self.owned.push(owned);
        self.leases.begin(lease);
        Ok(())
    }
}
