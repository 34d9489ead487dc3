//! The consumer's context: handles librdkafka's callbacks for rebalances, commits and logs, all on the thread
//! that polls.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, Rebalance, RebalanceProtocol};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::{ClientContext, Offset, TopicPartitionList};
use tokio::runtime::Handle;
use tokio::time::{Instant, timeout_at};
use tracing::{Span, debug, error, info, warn};

use super::metrics::GroupMetrics;
use super::state_topic::StateTopic;
use crate::net::kafka::Reporter;
use crate::source::{Inbox, WatermarkTracker};
use crate::throttle::Throttle;

/// The longest wait for the journal's sync before partitions are given up. Their next owner waits meanwhile.
const REVOKE_SYNC_WAIT: Duration = Duration::from_secs(2);

/// How long a new topic's start offsets stay valid. A partition that comes to us later has been another
/// member's.
const FIRST_ASSIGNMENT_WAIT: Duration = Duration::from_secs(120);

/// The acknowledgement for Kafka: all records of a partition before `next` are taken.
pub(super) struct PartitionOffset {
    pub topic: Arc<str>,
    pub partition: i32,
    pub next: i64,
}

impl PartitionOffset {
    pub fn is_of(&self, topic: &str, partition: i32) -> bool {
        (&*self.topic, self.partition) == (topic, partition)
    }

    /// Makes this the only acknowledgement of its partition.
    pub fn replace_in(self, acks: &mut Vec<Self>) {
        acks.retain(|earlier| !earlier.is_of(&self.topic, self.partition));
        acks.push(self);
    }
}

pub(super) type KafkaConsumer = BaseConsumer<GroupMember>;

/// The state of one membership in the consumer group, which the reader and the callbacks share.
pub(super) struct GroupMember {
    pub inbox: Arc<Mutex<Inbox<PartitionOffset>>>,
    pub watermark: WatermarkTracker,
    pub metrics: GroupMetrics,
    pub reporter: Reporter,
    /// Whether the member holds an assignment from the group, even an empty one.
    pub has_joined: AtomicBool,
    /// How many rebalances have begun.
    pub rebalances: AtomicU64,
    /// An error from within a rebalance. Reading must not go on after it, or later offsets would pass what
    /// was lost.
    pub failure: Mutex<Option<anyhow::Error>>,
    /// Why the group does not let us join. The library keeps trying.
    pub refusal: Mutex<Option<String>>,
    /// Where partitions of new topics are to begin, if that could not be committed. Each offset comes with
    /// the time at which it expires.
    pub starts: Mutex<Vec<(PartitionOffset, Instant)>>,
    /// The partitions' state and commits, if the source has a `state_topic`.
    pub state: Option<Mutex<StateTopic>>,
    pub runtime: Handle,
    pub span: Span,
    /// Limits the log lines about failed commits.
    pub warnings: Throttle,
}

impl GroupMember {
    /// Has the library commit the offsets that are synced. Waits for further syncs until `is_enough` holds,
    /// but no longer than `wait`. With a `state_topic` this only waits, since a transaction commits the
    /// offsets.
    pub fn store_synced_offsets(
        &self,
        client: &KafkaConsumer,
        wait: Duration,
        is_enough: fn(&Inbox<PartitionOffset>) -> bool,
    ) -> anyhow::Result<()> {
        let mut inbox = self.inbox.lock();
        let deadline = Instant::now() + wait;
        while inbox.has_unsynced() {
            let synced = if is_enough(&inbox) {
                inbox.next_acks().now_or_never()
            } else {
                self.runtime.block_on(async { timeout_at(deadline, inbox.next_acks()).await.ok() })
            };
            let Some(synced) = synced.transpose()? else { break };
            if self.state.is_some() {
                continue;
            }
            let mut offsets = TopicPartitionList::new();
            for PartitionOffset { topic, partition, next } in synced {
                offsets.add_partition_offset(&topic, partition, Offset::Offset(next))?;
            }
            // Storing fails for partitions that are no longer ours.
            let _ = client.store_offsets(&offsets);
        }
        Ok(())
    }

    /// Remembers where partitions are to begin once they are assigned to this member.
    pub fn begin_when_assigned(&self, starts: &TopicPartitionList) {
        for start in starts.elements() {
            let Offset::Offset(next) = start.offset() else { continue };
            let offset = PartitionOffset { topic: start.topic().into(), partition: start.partition(), next };
            self.starts.lock().push((offset, Instant::now() + FIRST_ASSIGNMENT_WAIT));
        }
    }

    /// Has the library begin the partitions where `begin_when_assigned` said, and the group commit that.
    fn set_starts(&self, assigned: &TopicPartitionList) {
        let mut starts = self.starts.lock();
        for (start, until) in std::mem::take(&mut *starts) {
            if until < Instant::now() {
                continue;
            }
            match assigned.find_partition(&start.topic, start.partition) {
                Some(mut partition) => {
                    // The offset came from the broker, so it is valid.
                    let _ = partition.set_offset(Offset::Offset(start.next));
                    self.inbox.lock().acks().push(start);
                }
                None => starts.push((start, until)),
            }
        }
    }

    /// Closes the open group, waits a limited time for all syncs, and has the library commit what is synced.
    pub fn finish(&self, client: &KafkaConsumer) -> anyhow::Result<()> {
        self.runtime.block_on(self.inbox.lock().close_group())?;
        self.store_synced_offsets(client, REVOKE_SYNC_WAIT, |_| false)
    }
}

impl ClientContext for GroupMember {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, text: &str) {
        // The library tells of a reset in no other way.
        if facility == "OFFSET" && text.contains("offset reset") && !matches!(level, RDKafkaLogLevel::Debug) {
            self.metrics.offsets_reset.inc();
            error!(parent: &self.span, cause = text, "gap: Kafka no longer has our offset; reading goes on from its oldest record; check that the topic's retention outlasts a stop or a backlog");
        }
        self.reporter.log(level, facility, text);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.reporter.error(error, reason);
    }
}

impl ConsumerContext for GroupMember {
    fn pre_rebalance(&self, client: &KafkaConsumer, rebalance: &Rebalance<'_>) {
        self.watermark.down();
        self.rebalances.fetch_add(1, Relaxed);
        let revoked = match rebalance {
            Rebalance::Assign(assigned) => {
                self.set_starts(assigned);
                if let Some(state) = &self.state
                    && let Err(cause) = self.span.in_scope(|| state.lock().assign(client, assigned))
                {
                    *self.failure.lock() = Some(cause);
                }
                return;
            }
            Rebalance::Revoke(revoked) => revoked,
            Rebalance::Error(_) => return,
        };
        let finished = self.finish(client);
        if let Some(state) = &self.state {
            let _entered = self.span.enter();
            if client.assignment_lost() || finished.is_err() || self.failure.lock().is_some() {
                warn!("the partitions are lost, so their next owner repeats what came since the last commit");
                state.lock().give_up(client, Some(revoked));
            } else {
                state.lock().hand_over(client, Some(revoked));
            }
        }
        if let Err(cause) = finished {
            *self.failure.lock() = Some(cause);
        }
        // A late acknowledgement would move the offset back, if the partition came to us again.
        self.inbox
            .lock()
            .retain_acks(|offset| revoked.find_partition(&offset.topic, offset.partition).is_none());
        if client.assignment_lost() || matches!(client.rebalance_protocol(), RebalanceProtocol::Eager) {
            self.has_joined.store(false, Relaxed);
        }
    }

    fn post_rebalance(&self, client: &KafkaConsumer, rebalance: &Rebalance<'_>) {
        let (change, partitions) = match rebalance {
            Rebalance::Assign(partitions) => ("partitions are assigned", partitions),
            Rebalance::Revoke(partitions) => ("partitions are revoked", partitions),
            Rebalance::Error(cause) => {
                warn!(parent: &self.span, %cause, "a rebalance of the consumer group failed");
                return;
            }
        };
        if let Rebalance::Assign(_) = rebalance {
            self.has_joined.store(true, Relaxed);
            self.refusal.lock().take();
            // A partition that left us while it was paused comes back paused.
            // The reader pauses it again if need be.
            let _ = client.resume(partitions);
        }
        self.metrics.partitions.set(client.assignment().map_or(0, |all| all.count() as i64));
        if partitions.count() > 0 {
            self.metrics.reassignments.inc();
            let names =
                partitions.elements().into_iter().map(|one| format!("{}/{}", one.topic(), one.partition()));
            info!(parent: &self.span, partitions = Vec::from_iter(names).join(" "), "{change}");
        }
    }

    fn commit_callback(&self, result: KafkaResult<()>, _: &TopicPartitionList) {
        let Err(cause) = result else { return };
        match cause.rdkafka_error_code() {
            Some(Code::NoOffset | Code::RebalanceInProgress | Code::IllegalGeneration) => {
                debug!(parent: &self.span, %cause, "offsets are not committed");
            }
            _ if self.warnings.allows() => {
                warn!(parent: &self.span, %cause, "offsets are not committed, so records may come again");
            }
            _ => {}
        }
    }
}
