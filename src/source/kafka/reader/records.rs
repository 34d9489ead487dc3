//! Passes the records that a poll brings to the inbox.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use anyhow::{anyhow, bail};
use parking_lot::Mutex;
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{BorrowedMessage, Message};
use tracing::{info, warn};

use super::KafkaReader;
use crate::codec::stream;
use crate::metrics::Warning;
use crate::model::{PartitionId, clock_at};
use crate::source::Incoming;
use crate::source::kafka::member::{GroupMember, KafkaConsumer, PartitionOffset};
use crate::source::kafka::state_topic::{RecordId, RecordOrder};

impl KafkaReader {
    /// Waits up to `wait` for a record, and then takes those that are available, until the group is full.
    pub(super) fn take_available(
        &mut self,
        client: &KafkaConsumer,
        mut wait: Duration,
    ) -> anyhow::Result<()> {
        let mut partition_id = PartitionId::default();
        while let Some(polled) = client.poll(wait) {
            wait = Duration::ZERO;
            match polled {
                Ok(record) => {
                    let has_room = self.take(&record, &mut partition_id, client.context())?;
                    if !has_room {
                        break;
                    }
                }
                Err(KafkaError::MessageConsumptionFatal(_)) => {
                    bail!("{}", client.client().fatal_error().map(|(_, reason)| reason).unwrap_or_default())
                }
                Err(cause) => {
                    let member = client.context();
                    let reason = member.reporter.explain(&cause);
                    if is_refused_join(&cause) && !member.has_joined.load(Relaxed) {
                        *member.refusal.lock() = Some(reason.clone());
                        self.report_health(Err(anyhow!(reason)));
                    } else {
                        self.report_failure(&reason);
                    }
                }
            }
        }
        Ok(())
    }

    /// Passes a record to the inbox, and notes its offset. Returns whether the group has room for more.
    ///
    /// `partition_id` caches the partition of the record before.
    fn take(
        &self,
        record: &BorrowedMessage<'_>,
        partition_id: &mut PartitionId,
        member: &GroupMember,
    ) -> anyhow::Result<bool> {
        let mut state = member.state.as_ref().map(Mutex::lock);
        let mut inbox = self.inbox.lock();
        let topic = record.topic();
        let partition = record.partition();
        let next = record.offset() + 1;
        let is_its_own = |offset: &PartitionOffset| offset.is_of(topic, partition);
        let is_same_partition = inbox.acks().last().is_some_and(is_its_own);
        if !is_same_partition || *partition_id == PartitionId::default() {
            *partition_id = match &state {
                // A partition without a lease could not be restored, which the reader is about to learn.
                Some(state) => match state.lease_of(topic, partition) {
                    Some(lease) => lease,
                    None => return Ok(false),
                },
                None => PartitionId::of(&self.source, topic, partition),
            };
        }
        // Use the record's own time, so that a stream's points keep theirs when it is read again.
        let time = record
            .timestamp()
            .to_millis()
            .map_or_else(|| clock_at(SystemTime::now()), |ms| ms.saturating_mul(1000));
        let payload = record.payload().unwrap_or_default();
        let id =
            RecordId { offset: record.offset(), time: record.timestamp().to_millis(), len: payload.len() };
        match state.as_ref().map_or(RecordOrder::New, |state| state.order_of(*partition_id, id)) {
            RecordOrder::New => {}
            RecordOrder::Repeated => {
                info!(
                    topic,
                    partition, id.offset, "Kafka's client gave the last record again, so it is passed over"
                );
                // The cache is for the partition of the last acknowledgement, and this record adds none.
                *partition_id = PartitionId::default();
                return Ok(true);
            }
            RecordOrder::Rewound => warn!(
                topic,
                partition,
                id.offset,
                "the partition has gone back to an earlier offset, and its records from there on count as new; \
                 check whether the topic was made anew or a broker has lost data"
            ),
        }
        let message = Incoming {
            message: stream::Message { topic, key: record.key(), arrival: time, payload },
            shared: None,
            len: payload.len(),
            can_come_again: true,
            partition_id: *partition_id,
            is_redelivered: false,
        };
        member.runtime.block_on(inbox.take(message))?;
        if let Some(state) = &mut state {
            state.took(*partition_id, id);
        }
        self.check_key(record);
        if is_same_partition && let Some(last) = inbox.acks().last_mut() {
            last.next = next;
        } else {
            PartitionOffset { topic: topic.into(), partition, next }.replace_in(inbox.acks());
        }
        Ok(!inbox.is_group_full())
    }

    /// Reports a stream without a KEY whose records have different keys, since their devices are merged.
    fn check_key(&self, record: &BorrowedMessage<'_>) {
        if let Some(stream) = self
            .settings
            .stream
            .as_ref()
            .filter(|stream| !stream.has_devices() && stream.measurement.is_none())
            && let Some(key) = record.key()
            && self.first_key.get_or_init(|| key.into()) != key
        {
            self.metrics.source.warnings.report(Warning::MissingKey, 1, || {
                format!(
                    "root.{}, which has no KEY though its records' keys differ; meta(key) is that key",
                    stream.name
                )
            });
        }
    }
}

/// Whether the error says that the group does not let this member join.
fn is_refused_join(error: &KafkaError) -> bool {
    matches!(
        error.rdkafka_error_code(),
        Some(
            Code::InvalidSessionTimeout
                | Code::InconsistentGroupProtocol
                | Code::InvalidGroupId
                | Code::GroupAuthorizationFailed
                | Code::GroupMaxSizeReached
        )
    )
}
