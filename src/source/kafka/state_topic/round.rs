//! Takes one round of committing through its steps: a barrier, delivery, and a transaction.
//!
//! Only one round is under way at a time. While a sink is down, that round waits, and later changes stay with
//! the stages.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use rdkafka::Offset;
use rdkafka::consumer::Consumer;
use tracing::warn;

use super::partition::{CacheBacklog, OwnedPartition};
use super::transaction::PartitionCommit;
use super::{StateTopic, transaction_timeout};
use crate::lease::Barrier;
use crate::model::PartitionId;
use crate::source::kafka::member::KafkaConsumer;
use crate::store::Store;

/// The least and the most time between two rounds. That is about how much is read again after a crash.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_secs(30);
/// The time between rounds is this many times what the last one's state has cost, so that a large state is
/// written less often.
const INTERVAL_FACTOR: u32 = 10;
/// The time between rounds while the journal does not grow.
const IDLE_INTERVAL: Duration = Duration::from_secs(10);
/// The wait after a transaction has failed.
const RETRY_WAIT: Duration = Duration::from_millis(200);
/// A round that has taken this long is reported, with what it waits for.
const STALL_WARNING_AFTER: Duration = Duration::from_secs(30);

/// The step that a round is at.
pub(super) enum Step {
    /// No round is under way. The last one has ended with the journal at this offset.
    Idle { head: u64 },
    /// The stages have yet to answer.
    Barrier(Arc<Barrier>),
    /// The outputs before this offset have yet to be settled.
    Delivery { end: u64 },
    /// A thread makes the transaction. After a failure, the round goes back to `Delivery`.
    Transaction { end: u64, thread: JoinHandle<Transacted>, began: Instant },
}

/// The state of the current round, or the time of the next.
pub(super) struct Round {
    pub step: Step,
    began: Instant,
    /// The time before which neither a round nor a transaction begins.
    due: Instant,
    /// The time that the round has spent on the state.
    cost: Duration,
    /// What the round waits for, in words.
    pub awaited: String,
    /// Since when the round has waited for a sink that fails, or a trigger that is set aside.
    pub failing_since: Option<Instant>,
}

impl Round {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            step: Step::Idle { head: 0 },
            began: now,
            due: now,
            cost: Duration::ZERO,
            awaited: String::new(),
            failing_since: None,
        }
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.step, Step::Idle { .. })
    }
}

/// The outcome of a transaction's thread, with the partitions that it was given.
pub(super) struct Transacted {
    partitions: Vec<(PartitionCommit, Option<CacheBacklog>)>,
    outcome: anyhow::Result<()>,
    took: Duration,
}

impl StateTopic {
    /// Whether a round should begin.
    pub fn is_round_due(&self, head: u64) -> bool {
        let Step::Idle { head: last_head } = self.round.step else { return false };
        let may_have_changes = head != last_head
            || self.owned.iter().any(|owned| !owned.has_committed || owned.next != owned.committed)
            || self.round.began.elapsed() > IDLE_INTERVAL;
        may_have_changes && !self.owned.is_empty() && Instant::now() >= self.round.due
    }

    /// Moves the partitions' offsets past the markers of transactions, which are no records. All records that
    /// the library has given out must have been taken.
    pub fn follow_positions(&mut self, client: &KafkaConsumer) -> anyhow::Result<()> {
        let positions = client.position()?;
        for owned in &mut self.owned {
            if let Some(Offset::Offset(next)) =
                positions.find_partition(&owned.topic, owned.partition).map(|one| one.offset())
            {
                owned.next = owned.next.max(next);
            }
        }
        Ok(())
    }

    /// Begins a round for the chosen partitions. All that the source has taken must be synced.
    pub fn begin_round(
        &mut self,
        client: &KafkaConsumer,
        is_chosen: impl Fn(&OwnedPartition) -> bool,
        is_final: bool,
    ) {
        let mut inbox = client.context().inbox.lock();
        let mut leases = Vec::new();
        for owned in self.owned.iter_mut().filter(|owned| is_chosen(owned)) {
            owned.meet_barrier(inbox.take_checkpoints_of(owned.lease.id), &self.dead_letters);
            leases.push(owned.lease.id);
        }
        let head = inbox.writer.journal().head();
        let is_for_before_stage = inbox.writer.is_for_before_stage();
        let barrier = self.leases.post_barrier(&self.source, leases, head, is_for_before_stage, is_final);
        self.round = Round { step: Step::Barrier(barrier), ..Round::new() };
    }

    /// Takes the round as far as it can go without waiting. With `flushes`, outputs do not linger. Fails if
    /// the leases are no longer valid.
    pub fn advance(&mut self, client: &KafkaConsumer, flushes: bool) -> anyhow::Result<()> {
        self.check_session()?;
        let head = || client.context().inbox.lock().writer.journal().head();
        if let Step::Barrier(barrier) = &self.round.step {
            match barrier.take_result() {
                Ok(result) => {
                    let began = Instant::now();
                    let mut by_lease = BTreeMap::<PartitionId, Vec<_>>::new();
                    for snapshot in &result.snapshots {
                        by_lease.entry(snapshot.lease).or_default().push(snapshot);
                    }
                    for owned in self.owned.iter_mut().filter(|owned| owned.at_barrier.is_some()) {
                        owned.take_snapshots(&by_lease.remove(&owned.lease.id).unwrap_or_default());
                    }
                    self.round.cost = result.cost + began.elapsed();
                    self.round.step = Step::Delivery { end: result.end };
                }
                Err(stage) => {
                    if barrier.is_stuck() {
                        self.round.failing_since.get_or_insert_with(Instant::now);
                    }
                    self.round.awaited = format!("the trigger {stage}");
                }
            }
        }
        if let Step::Delivery { end } = self.round.step
            && Instant::now() >= self.round.due
            && self.is_delivered(end, flushes)
        {
            // The points of a session that is over are discarded, which looks the same as their delivery.
            self.check_session()?;
            self.begin_transaction(client, end)?;
        }
        if let Step::Transaction { thread, began, .. } = &self.round.step {
            if thread.is_finished() {
                self.end_transaction(client)?;
            } else if began.elapsed() > transaction_timeout(&self.settings) + self.patience() {
                // After a broker's crash, the library can outwait the time that a call was given.
                self.session.end("Kafka has not answered a transaction".into());
            }
        }
        // A round whose partitions have all gone has nothing left to wait for.
        let have_all_left = self.owned.iter().all(|owned| owned.at_barrier.is_none());
        if have_all_left && matches!(self.round.step, Step::Barrier(_) | Step::Delivery { .. }) {
            self.end_round(head());
        }
        if !self.round.is_idle()
            && self.round.began.elapsed() > STALL_WARNING_AFTER
            && self.stall_logs.allows()
        {
            warn!(
                waits_for = self.round.awaited,
                seconds = self.round.began.elapsed().as_secs(),
                "the group's offsets are not committed; if a partition moves now, its records since then are read again"
            );
        }
        let uncommitted: i64 = self.owned.iter().map(|owned| owned.next - owned.committed).sum();
        client.context().metrics.uncommitted.set(uncommitted);
        Ok(())
    }

    fn check_session(&self) -> anyhow::Result<()> {
        self.session.check().map_err(|reason| anyhow!("{reason}; reading goes on from the last commit"))
    }

    /// Whether all points and outputs of the source before this offset of the journal are settled. Also notes
    /// what the round waits for.
    fn is_delivered(&mut self, end: u64, flushes: bool) -> bool {
        let Some(progress) = self.leases.delivery_progress(&self.source, flushes) else { return false };
        let is_delivered = progress.settled_before >= end;
        match progress.failing_sink.filter(|_| !is_delivered) {
            Some(sink) => {
                self.round.failing_since.get_or_insert_with(Instant::now);
                self.round.awaited = format!("the sink {sink}, which fails");
            }
            None => {
                self.round.failing_since = None;
                self.round.awaited = if is_delivered { "Kafka" } else { "the sinks" }.into();
            }
        }
        is_delivered
    }

    /// Starts the transaction's thread, unless there is nothing to commit.
    fn begin_transaction(&mut self, client: &KafkaConsumer, end: u64) -> anyhow::Result<()> {
        // This thread also serves the rebalances, so the partitions are ours in this generation of the group.
        let group = client.group_metadata().context("the consumer has no group")?;
        let mut commits = Vec::new();
        let mut caches = Vec::new();
        for owned in &mut self.owned {
            match owned.begin_commit(&self.dead_letters)? {
                Some(commit) => {
                    commits.push(commit);
                    caches.push(owned.cache_backlog.take());
                }
                None => owned.at_barrier = None,
            }
        }
        if commits.is_empty() {
            return Ok(());
        }
        let committer = self.committer.clone();
        let store = self.store.clone();
        let span = tracing::Span::current();
        let transact = move || {
            let _entered = span.enter();
            let began = Instant::now();
            let outcome = committer.lock().commit(&mut commits, &group);
            let mut partitions = Vec::from_iter(commits.into_iter().zip(caches));
            if let Ok(ends) = &outcome {
                update_caches(&mut partitions, ends, &store);
            }
            Transacted { partitions, outcome: outcome.map(drop), took: began.elapsed() }
        };
        self.round.step = Step::Transaction {
            end,
            thread: std::thread::Builder::new().name("commit".into()).spawn(transact)?,
            began: Instant::now(),
        };
        Ok(())
    }

    /// Waits for the transaction's thread, if there is one. A failure gives the partitions their changes
    /// back.
    pub(super) fn end_transaction(&mut self, client: &KafkaConsumer) -> anyhow::Result<()> {
        let Step::Transaction { end, .. } = self.round.step else { return Ok(()) };
        let Step::Transaction { thread, .. } =
            std::mem::replace(&mut self.round.step, Step::Delivery { end })
        else {
            return Ok(());
        };
        let Transacted { partitions, outcome, took } =
            thread.join().ok().context("the thread that commits to the state topic has failed")?;
        let have_all_left = self.owned.iter().all(|owned| owned.at_barrier.is_none());
        for (commit, cache_backlog) in partitions {
            let Some(owned) = self.owned.iter_mut().find(|owned| owned.lease.id == commit.lease) else {
                continue;
            };
            owned.cache_backlog = cache_backlog;
            if outcome.is_ok() {
                if !owned.has_committed {
                    let writer = &mut client.context().inbox.lock().writer;
                    self.local.mark_replaced(&owned.topic, owned.partition, writer);
                }
                owned.committed = commit.next;
                owned.has_committed = true;
                owned.at_barrier = None;
            } else {
                owned.rows.unsent = commit.changes;
            }
        }
        let member = client.context();
        match outcome {
            Ok(()) => {
                member.metrics.commits.inc();
                self.commit_failure = None;
                self.round.cost += took;
                self.end_round(member.inbox.lock().writer.journal().head());
            }
            // The partitions have left meanwhile, so the failure says nothing about those that we have now.
            Err(_) if have_all_left => {}
            Err(cause) => {
                let since = self.commit_failure.take().map_or_else(Instant::now, |(since, _)| since);
                self.commit_failure = Some((since, format!("cannot commit to the state topic: {cause:#}")));
                self.round.due = Instant::now() + RETRY_WAIT;
            }
        }
        Ok(())
    }

    fn end_round(&mut self, head: u64) {
        self.round.step = Step::Idle { head };
        self.round.due =
            Instant::now() + (self.round.cost * INTERVAL_FACTOR).clamp(MIN_INTERVAL, MAX_INTERVAL);
    }
}

/// Writes what was committed to the partitions' caches. `ends` are the offsets of their commit records.
fn update_caches(partitions: &mut [(PartitionCommit, Option<CacheBacklog>)], ends: &[i64], store: &Store) {
    let mut updates = Vec::new();
    for ((commit, backlog), end) in partitions.iter_mut().zip(ends) {
        if let Some(CacheBacklog { cache, replaces, changes }) = backlog {
            updates.push(cache.update(
                std::mem::take(replaces),
                [&std::mem::take(changes), &commit.changes],
                *end,
            ));
        }
    }
    if let Err(cause) = store.save_stages(&updates) {
        warn!(
            cause = format!("{cause:#}"),
            "cannot cache the state, so a restart reads more of it from Kafka"
        );
        for (_, backlog) in partitions {
            *backlog = None;
        }
    }
}
