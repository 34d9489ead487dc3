//! Keeps each partition's state in a compacted topic, and commits it together with the group's offset.
//!
//! `assign` begins a partition's lease with what `restore` has read, and each `round` commits its changes in
//! a `transaction`. `records` has the format, `cache` the copy in `data_dir`, and `topic` the checks at the
//! start. `partition` holds what the next commit must write, `arrival` finds records that come twice, and
//! `read_ahead` keeps a hand-over short. Only the transaction runs outside the thread that polls.

mod assign;
mod cache;
mod local_past;
mod partition;
mod read_ahead;
mod records;
mod repeats;
mod restore;
mod round;
mod topic;
mod transaction;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use parking_lot::Mutex;
use rdkafka::TopicPartitionList;
use rdkafka::consumer::Consumer;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::Settings;
use super::member::KafkaConsumer;
use crate::lease::{Leases, Session};
use crate::model::PartitionId;
use crate::store::{DeadLetters, Store};
use crate::throttle::Throttle;
pub(super) use local_past::LocalPast;
use partition::OwnedPartition;
use read_ahead::ReadAhead;
pub(super) use repeats::{RecordId, RecordOrder};
use round::Round;
pub(super) use topic::NoInput;
use topic::TopicFacts;
use transaction::Committer;

/// The longest that a hand-over waits for the backlog. The partitions' next owner waits meanwhile.
pub(super) const MAX_HAND_OVER: Duration = Duration::from_secs(60);
/// The longest that a hand-over waits for a sink that fails.
const MAX_WAIT_FOR_FAILING_SINK: Duration = Duration::from_secs(2);
const HAND_OVER_POLL: Duration = Duration::from_millis(2);
/// Commits that have failed for this long make the source count as down. A rebalance can fail one in passing.
const FAILURE_TOLERANCE: Duration = Duration::from_secs(3);

/// What each [`StateTopic`] of one source is made from.
#[derive(Clone)]
pub(super) struct StateTopicSetup {
    pub name: String,
    pub source: String,
    pub settings: Settings,
    pub leases: Leases,
    pub store: Arc<Store>,
    pub dead_letters: DeadLetters,
    pub local: LocalPast,
    pub stop: CancellationToken,
}

/// The partitions of one membership in the group, and their commits. Dropping it ends their leases.
pub(super) struct StateTopic {
    name: String,
    source: String,
    group: String,
    settings: Settings,
    facts: TopicFacts,
    leases: Leases,
    store: Arc<Store>,
    dead_letters: DeadLetters,
    local: LocalPast,
    stop: CancellationToken,
    session: Arc<Session>,
    committer: Arc<Mutex<Committer>>,
    owned: Vec<OwnedPartition>,
    round: Round,
    read_ahead: ReadAhead,
    /// Since when transactions have failed, and why the last did.
    commit_failure: Option<(Instant, String)>,
    stall_logs: Throttle,
}

/// Checks the state topic for `check --connect`. One that is missing passes, since the start makes it.
pub(super) async fn probe(settings: Settings, name: String) -> Result<(), String> {
    let runtime = Handle::current();
    let checked =
        tokio::task::spawn_blocking(move || topic::prepare(&settings, &name, false, &runtime)).await;
    checked.map_err(|cause| cause.to_string())?.map(drop).map_err(|cause| format!("{cause:#}"))
}

impl StateTopic {
    /// Makes or checks the topic.
    pub fn open(setup: StateTopicSetup, runtime: &Handle) -> anyhow::Result<Self> {
        let StateTopicSetup { name, source, settings, leases, store, dead_letters, local, stop } = setup;
        let facts = topic::prepare(&settings, &name, true, runtime)?;
        let facts = facts.with_context(|| format!("the state topic {name} is not ready yet"))?;
        let group = settings.group(&source);
        let worker = settings.instance_id.clone().unwrap_or_else(|| format!("{:08x}", store.instance));
        let id = format!("afterwrite-{group}-{source}-{worker}");
        Ok(Self {
            // The group counts its timeout from our last heartbeat, which can be a third of it ago.
            session: Session::start(settings.session_timeout.0 * 2 / 3)?,
            committer: Arc::new(
                Committer::new(&settings, &name, &id, transaction_timeout(&settings))?.into(),
            ),
            owned: Vec::new(),
            round: Round::new(),
            read_ahead: ReadAhead::default(),
            commit_failure: None,
            stall_logs: Throttle::default(),
            name,
            source,
            group,
            settings,
            facts,
            leases,
            store,
            dead_letters,
            local,
            stop,
        })
    }

    /// How long another worker's open transaction can keep us waiting. Brokers look for expired ones every 10
    /// s.
    fn patience(&self) -> Duration {
        transaction_timeout(&self.settings) + Duration::from_secs(20)
    }

    /// Returns the id of a partition's lease, if the partition is ours.
    pub fn lease_of(&self, topic: &str, partition: i32) -> Option<PartitionId> {
        self.owned.iter().find(|owned| owned.is(topic, partition)).map(|owned| owned.lease.id)
    }

    /// Returns how a record relates to the last one that its lease has taken.
    pub fn order_of(&self, lease: PartitionId, record: RecordId) -> RecordOrder {
        RecordOrder::of(
            record,
            self.owned.iter().find(|owned| owned.lease.id == lease).and_then(|owned| owned.last_record),
        )
    }

    /// Records that a lease has taken all records up to this one.
    pub fn took(&mut self, lease: PartitionId, record: RecordId) {
        if let Some(owned) = self.owned.iter_mut().find(|owned| owned.lease.id == lease) {
            owned.next = record.offset + 1;
            owned.last_record = Some(record);
        }
    }

    /// Whether the triggers and sinks are near enough for the source to read on.
    pub fn may_read(&mut self, client: &KafkaConsumer) -> bool {
        let inbox = client.context().inbox.lock();
        let head = inbox.writer.journal().head();
        let is_for_before_stage = inbox.writer.is_for_before_stage();
        drop(inbox);
        self.read_ahead.allows(&self.leases, &self.source, head, is_for_before_stage)
    }

    /// Whether a round is under way that waits for neither a failing sink nor a trigger that is set aside.
    pub fn is_committing(&self) -> bool {
        !self.round.is_idle() && self.round.failing_since.is_none()
    }

    /// Returns why commits fail, if they have for a while.
    pub fn failure(&self) -> Option<String> {
        let lasting = self.commit_failure.as_ref().filter(|(since, _)| since.elapsed() > FAILURE_TOLERANCE);
        lasting.map(|(_, cause)| cause.clone())
    }

    /// Delivers and commits all that was read of the `revoked` partitions, or of all, and then ends their
    /// leases. If that cannot be done in time, the next owner reads again from the last commit.
    pub fn hand_over(&mut self, client: &KafkaConsumer, revoked: Option<&TopicPartitionList>) {
        let is_revoked = |owned: &OwnedPartition| {
            revoked.is_none_or(|list| list.find_partition(&owned.topic, owned.partition).is_some())
        };
        let partitions = Vec::from_iter(
            self.owned.iter().filter(|owned| is_revoked(owned)).map(|owned| &*owned.lease.partition),
        );
        let partitions = partitions.join(" ");
        if partitions.is_empty() {
            return;
        }
        let began = Instant::now();
        let mut commit_all = || {
            self.wait_until(client, began, |state| {
                state.round.is_idle() && !client.context().inbox.lock().has_unsynced()
            })?;
            self.begin_round(client, is_revoked, true);
            self.wait_until(client, began, |state| state.round.is_idle())
        };
        match commit_all() {
            Ok(()) => {
                info!(partitions, seconds = began.elapsed().as_secs_f64(), "the partitions are handed over");
            }
            Err(cause) => warn!(
                partitions,
                cause = format!("{cause:#}"),
                "the partitions are given up without a last commit, so their next owner repeats what came since the one before"
            ),
        }
        self.give_up(client, revoked);
    }

    /// Advances the round until `is_done`, or fails with what it still waits for.
    fn wait_until(
        &mut self,
        client: &KafkaConsumer,
        began: Instant,
        is_done: impl Fn(&Self) -> bool,
    ) -> anyhow::Result<()> {
        loop {
            client.context().store_synced_offsets(client, HAND_OVER_POLL, |_| false)?;
            self.advance(client, true)?;
            if is_done(self) {
                return Ok(());
            }
            let deadline =
                self.leases.stop_deadline().unwrap_or(began + MAX_HAND_OVER).min(began + MAX_HAND_OVER);
            let has_failed =
                self.round.failing_since.is_some_and(|since| since.elapsed() > MAX_WAIT_FOR_FAILING_SINK);
            if let Some(failure) = self.failure() {
                anyhow::bail!(failure);
            }
            if has_failed || Instant::now() >= deadline {
                let awaited = if self.round.is_idle() { "room in the journal" } else { &self.round.awaited };
                anyhow::bail!("the commit still waits for {awaited}");
            }
            std::thread::sleep(HAND_OVER_POLL);
        }
    }

    /// Ends the leases of the `revoked` partitions, or of all, without a commit.
    ///
    /// A transaction that is under way may still succeed, but only within this generation of the group, and
    /// so before the next owner reads the offset.
    pub fn give_up(&mut self, client: &KafkaConsumer, revoked: Option<&TopicPartitionList>) {
        let is_revoked = |owned: &mut OwnedPartition| {
            revoked.is_none_or(|list| list.find_partition(&owned.topic, owned.partition).is_some())
        };
        let ended = Vec::from_iter(self.owned.extract_if(.., is_revoked));
        for owned in &ended {
            client.context().inbox.lock().remove_partition(owned.lease.id);
        }
        self.end_leases(&ended);
        if self.owned.is_empty() {
            self.commit_failure = None;
            client.context().metrics.uncommitted.set(0);
        }
    }

    fn end_leases(&self, ended: &[OwnedPartition]) {
        for owned in ended {
            self.leases.end(&owned.lease);
        }
        if !ended.is_empty()
            && let Err(cause) =
                self.dead_letters.forget(&Vec::from_iter(ended.iter().map(|owned| owned.lease.id)))
        {
            warn!(
                cause = format!("{cause:#}"),
                "the dead letters of partitions that have left stay listed until a restart"
            );
        }
    }
}

impl Drop for StateTopic {
    fn drop(&mut self) {
        self.end_leases(&self.owned);
    }
}

/// The time for one transaction. A partition's next owner waits as long for that of a worker which has died.
fn transaction_timeout(settings: &Settings) -> Duration {
    settings.session_timeout.0.clamp(Duration::from_secs(5), Duration::from_secs(900))
}
