//! What a `data_dir` has from before its source had a `state_topic`, and whether that is newer than Kafka's state.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::records::CommitRecord;
use crate::journal::Checkpoints;
use crate::lease::LocalState;
use crate::source::kafka::positions::Positions;
use crate::source::{Decoder, SourceWriter};

/// The beginning of the keys of the checkpoints that say which local states Kafka's has replaced.
const REPLACED: &str = "/kafka-replaced-1/";

/// The local past of one source.
#[derive(Clone)]
pub struct LocalPast {
    group: String,
    /// The first unread offset of each topic and partition that it has read.
    positions: BTreeMap<(String, i32), i64>,
    /// The topics of which the source may also have read partitions that have no position.
    incomplete_topics: Vec<String>,
    /// The checkpoints of the source's decoder.
    pub decoder: Checkpoints,
    /// The [`REPLACED`] checkpoints, each with the position of the state that was replaced. Clones share them.
    replaced: Arc<Mutex<Checkpoints>>,
}

impl LocalPast {
    pub fn new(group: &str, positions: &Positions, writer: &SourceWriter, checkpoints: &Checkpoints) -> Self {
        let replaced = writer.own_checkpoints(checkpoints).filter(|(key, _)| key.starts_with(REPLACED));
        Self {
            group: group.into(),
            positions: positions.all().collect(),
            incomplete_topics: positions.incomplete_topics.clone(),
            decoder: Decoder::own_checkpoints(writer.own_checkpoints(checkpoints)),
            replaced: Arc::new(Mutex::new(replaced.map(|(key, value)| (key.into(), value.into())).collect())),
        }
    }

    pub(super) fn position(&self, topic: &str, partition: i32) -> Option<i64> {
        self.positions.get(&(topic.into(), partition)).copied()
    }

    /// Returns the offset up to which a partition's local state goes, if there can be such a state. An
    /// unknown offset counts as 0, so that any state in Kafka is newer.
    fn end_of_state(&self, topic: &str, partition: i32) -> Option<i64> {
        let may_have_read = self.incomplete_topics.iter().any(|own| own == topic);
        self.position(topic, partition).or(may_have_read.then_some(0))
    }

    /// Decides what becomes of a partition's local state, given the last commit to the state topic.
    ///
    /// The offsets alone cannot decide that, since a reset of the group takes Kafka's back behind the local one.
    pub(super) fn state_of(&self, topic: &str, partition: i32, commit: Option<CommitRecord>) -> LocalState {
        let Some(own) = self.end_of_state(topic, partition) else { return LocalState::None };
        let (key, value) = self.checkpoint(topic, partition, own);
        let is_replaced = self.replaced.lock().get(&key) == Some(&value);
        if !is_replaced && commit.is_none_or(|commit| commit.next < own) {
            LocalState::Adopt(own as u64)
        } else {
            LocalState::Discard
        }
    }

    /// Records that a commit to the state topic has replaced a partition's local state, if it has one.
    pub(super) fn mark_replaced(&self, topic: &str, partition: i32, writer: &mut SourceWriter) {
        let Some(own) = self.end_of_state(topic, partition) else { return };
        let (key, value) = self.checkpoint(topic, partition, own);
        let former = self.replaced.lock().insert(key.clone(), value.clone());
        if former.as_ref() != Some(&value) {
            writer.set_checkpoint(&key, value);
        }
    }

    /// Returns the key and the value of the checkpoint for a replaced state.
    fn checkpoint(&self, topic: &str, partition: i32, position: i64) -> (String, Vec<u8>) {
        (format!("{REPLACED}{topic}/{partition}/{}", self.group), position.to_string().into())
    }
}
