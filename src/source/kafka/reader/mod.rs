//! Polls Kafka on a thread of its own, and starts a new consumer after a failure that the library gives up
//! on.

mod records;
mod watermark;

use std::cell::OnceCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::anyhow;
use parking_lot::Mutex;
use rdkafka::ClientConfig;
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::KafkaError;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{Span, info, warn};

use self::watermark::EndOffsetPoller;
use super::Settings;
use super::end_offsets::begin_at_end;
use super::member::{GroupMember, KafkaConsumer, PartitionOffset};
use super::metrics::GroupMetrics;
use super::positions::{BEGUN, Positions, begun_key};
use super::state_topic::{LocalPast, MAX_HAND_OVER, NoInput, StateTopic, StateTopicSetup};
use crate::metrics::{BrokerMetrics, Health};
use crate::net::{self, Address, kafka};
use crate::source::{Connected, FirstAttempt, Inbox, SourceContext, Start, Unavailable};
use crate::throttle::Throttle;

/// How long a poll waits for records when all is synced.
const IDLE_POLL: Duration = Duration::from_millis(100);
/// How long a poll waits for records while a sync is outstanding.
const BUSY_POLL: Duration = Duration::from_millis(2);
/// How long a poll waits for records while a commit to the state topic is under way.
const COMMIT_POLL: Duration = Duration::from_millis(10);
/// How long the reader waits for the journal before it pauses the partitions. Pausing discards what was
/// fetched ahead, so a short wait does without.
const PAUSE_AFTER: Duration = Duration::from_secs(1);
/// How long the consumer has for its last commit and for leaving the group.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

/// A running `kafka` source.
pub struct KafkaReader {
    source: String,
    settings: Settings,
    inbox: Arc<Mutex<Inbox<PartitionOffset>>>,
    metrics: BrokerMetrics,
    group_metrics: GroupMetrics,
    connected_to: Connected,
    /// The topics that this `data_dir` has never read in this group.
    new_topics: Vec<String>,
    /// The positions, which stay as they are while the source has a `state_topic`.
    positions: Positions,
    state_topic: Option<StateTopicSetup>,
    /// The key of the first record that had one, where a stream has no KEY.
    first_key: OnceCell<Vec<u8>>,
    /// Is marked as done once it is settled where reading begins, or that has failed.
    first_attempt: FirstAttempt,
    /// Limits the log lines about failures.
    warnings: Throttle,
}

impl KafkaReader {
    pub fn new(settings: &Settings, context: SourceContext) -> Self {
        let SourceContext { writer, checkpoints, metrics, .. } = &context;
        let source = writer.source.clone();
        let group = settings.group(&source);
        let is_new = |topic: &&String| {
            writer.own_checkpoints(checkpoints).all(|(key, _)| key != begun_key(&group, topic))
        };
        let positions = Positions::new(group.clone(), &settings.topics, writer, checkpoints);
        let state_topic = settings.state_topic.clone().map(|name| StateTopicSetup {
            name,
            source: source.clone(),
            settings: settings.clone(),
            leases: context.leases.clone(),
            store: context.store.clone(),
            dead_letters: context.dead_letters.clone(),
            local: LocalPast::new(&group, &positions, writer, checkpoints),
            stop: context.stop.clone(),
        });
        Self {
            new_topics: settings.topics.iter().filter(is_new).cloned().collect(),
            positions,
            state_topic,
            metrics: metrics.broker_source(&source),
            group_metrics: GroupMetrics::new(metrics, &source),
            connected_to: context.connected_to.clone(),
            first_attempt: context.first_attempt.clone(),
            // Records that are read again step back in time, and must get the times that they had.
            inbox: Arc::new(Mutex::new(Inbox::new(settings.message_decoder(), Duration::ZERO, context))),
            first_key: OnceCell::new(),
            settings: settings.clone(),
            warnings: Throttle::default(),
            source,
        }
    }

    /// Reads on a thread. Returns after `stop`, when all that was taken is synced and committed, or a broker
    /// has kept us waiting too long.
    pub async fn run(mut self, stop: CancellationToken) -> anyhow::Result<()> {
        let runtime = Handle::current();
        let span = Span::current();
        let stopped = stop.clone();
        let hand_over = if self.state_topic.is_some() { MAX_HAND_OVER } else { Duration::ZERO };
        let (done, mut ended) = oneshot::channel::<()>();
        std::thread::Builder::new().name("kafka".into()).spawn(move || {
            span.in_scope(|| self.keep_reading(&runtime, &stop));
            drop(done);
        })?;
        if stopped.run_until_cancelled(&mut ended).await.is_none() {
            // If a broker keeps the thread waiting for longer, the thread is left behind.
            let _ = timeout(hand_over + 2 * CLOSE_TIMEOUT, ended).await;
        }
        Ok(())
    }

    /// Runs one consumer after another until a stop, with a backoff after each failure.
    fn keep_reading(&mut self, runtime: &Handle, stop: &CancellationToken) {
        let mut backoff = net::backoff();
        loop {
            let began = Instant::now();
            let Err(cause) = self.run_consumer(runtime, stop) else { return };
            if stop.is_cancelled() && cause.is::<Unavailable>() {
                return;
            }
            self.report_health(Err(cause));
            if began.elapsed() > net::STABLE_AFTER {
                backoff = net::backoff();
            }
            let wait = backoff.next().unwrap_or_default();
            if runtime.block_on(async { stop.run_until_cancelled(sleep(wait)).await }).is_none() {
                return;
            }
        }
    }

    /// Creates a consumer, reads until a stop or a failure, and then commits and leaves the group.
    fn run_consumer(&mut self, runtime: &Handle, stop: &CancellationToken) -> anyhow::Result<()> {
        let watermark = self.inbox.lock().writer.watermark.clone();
        let state = self.state_topic.clone().map(|setup| StateTopic::open(setup, runtime)).transpose();
        if state.as_ref().is_err_and(anyhow::Error::is::<NoInput>) {
            // All records of a topic that is made later are new, whatever `start` says.
            self.mark_new_topics_as_begun();
        }
        let member = GroupMember {
            state: state?.map(Mutex::new),
            inbox: self.inbox.clone(),
            watermark,
            metrics: self.group_metrics.clone(),
            reporter: kafka::Reporter::default(),
            has_joined: AtomicBool::new(false),
            rebalances: AtomicU64::new(0),
            failure: Mutex::default(),
            refusal: Mutex::default(),
            starts: Mutex::default(),
            runtime: runtime.clone(),
            span: Span::current(),
            warnings: Throttle::default(),
        };
        let config = self.settings.client_config(&self.source)?;
        let client: Arc<KafkaConsumer> =
            Arc::new(config.create_with_context(member).map_err(kafka::invalid)?);
        let mut poller = EndOffsetPoller::default();
        let outcome = self.begin(&client, &config).and_then(|()| self.read(&client, &mut poller, stop));
        let outcome = outcome.map_err(|cause| explained(&client, cause));
        client.context().watermark.down();
        let finished = client.context().finish(&client);
        if let Some(state) = &client.context().state {
            // After a failure, a record that was taken may be neither in the journal nor a dead letter.
            if outcome.is_ok() && finished.is_ok() {
                state.lock().hand_over(&client, None);
            }
            state.lock().give_up(&client, None);
        }
        self.inbox.lock().retain_acks(|_| false);
        kafka::close_within(CLOSE_TIMEOUT, move || {
            if client.context().state.is_none() {
                // The commit fails if there is no new offset.
                let _ = client.commit_consumer_state(CommitMode::Sync);
            }
            if let Some(running) = poller.running {
                // The poll holds the consumer too, so it must end. Its result is no longer needed.
                let _ = running.join();
            }
        });
        self.metrics.source.health.set(Health::Down);
        self.group_metrics.partitions.set(0);
        outcome.and(finished)
    }

    /// Settles where each topic is read from, and subscribes.
    fn begin(&mut self, client: &KafkaConsumer, config: &ClientConfig) -> anyhow::Result<()> {
        let group = self.settings.group(&self.source);
        if let Err(cause) = self.check_topics(client, config) {
            // Only a poll brings the reason for the failure to the reporter.
            while client.poll(BUSY_POLL).is_some() {}
            return Err(cause.into());
        }
        if self.settings.instance_id.is_none() || self.new_topics.len() == self.settings.topics.len() {
            self.mark_new_topics_as_begun();
        }
        client.context().finish(client)?;
        self.subscribe(client)?;
        info!(group, topics = self.settings.topics.join(", "), "subscribed");
        self.report_health(Ok(()));
        Ok(())
    }

    /// Commits the end of each new topic if `start` asks for that, and checks the other topics for gaps.
    fn check_topics(&mut self, client: &KafkaConsumer, config: &ClientConfig) -> Result<(), KafkaError> {
        for topic in &self.settings.topics {
            if self.settings.start == Start::End && self.new_topics.contains(topic) {
                begin_at_end(client, config, topic)?;
            } else if self.state_topic.is_none() {
                let partitions = kafka::partition_count(client.client(), topic)?;
                self.positions.check(client, topic, partitions.unwrap_or_default())?;
            }
        }
        Ok(())
    }

    fn mark_new_topics_as_begun(&mut self) {
        let group = self.settings.group(&self.source);
        let mut inbox = self.inbox.lock();
        for topic in self.new_topics.drain(..) {
            inbox.writer.set_checkpoint(&begun_key(&group, &topic), BEGUN.into());
        }
    }

    /// Subscribes to the topics that are marked as begun.
    fn subscribe(&self, client: &KafkaConsumer) -> anyhow::Result<()> {
        let begun = self.settings.topics.iter().filter(|topic| !self.new_topics.contains(topic));
        Ok(client.subscribe(&Vec::from_iter(begun.map(String::as_str)))?)
    }

    /// Applies a change of the topics, after the member has joined.
    ///
    /// A static member that comes back gets its former partitions, whatever topics it now asks for. Only a
    /// change that it makes as a member starts a rebalance.
    fn change_topics_as_member(&mut self, client: &KafkaConsumer) -> anyhow::Result<()> {
        let is_wanted = |topic: &str| self.settings.topics.iter().any(|own| own == topic);
        if !client.assignment()?.elements().iter().all(|one| is_wanted(one.topic())) {
            client.unsubscribe();
        } else if self.new_topics.is_empty() {
            return Ok(());
        }
        self.mark_new_topics_as_begun();
        self.subscribe(client)
    }

    /// Polls for records until a stop, and pauses the partitions while the inbox has no room, or the source
    /// is too far ahead of its triggers and sinks.
    fn read(
        &mut self,
        client: &Arc<KafkaConsumer>,
        poller: &mut EndOffsetPoller,
        stop: &CancellationToken,
    ) -> anyhow::Result<()> {
        let member = client.context();
        let mut is_paused = false;
        let mut had_joined = false;
        while !stop.is_cancelled() {
            member.store_synced_offsets(
                client,
                if is_paused { IDLE_POLL } else { PAUSE_AFTER },
                Inbox::has_room,
            )?;
            let (has_room, has_unsynced) = {
                let inbox = self.inbox.lock();
                (inbox.has_room(), inbox.has_unsynced())
            };
            let has_room = has_room
                && self.wait_for_triggers(client, if is_paused { IDLE_POLL } else { PAUSE_AFTER })?;
            // Pause on every pass, since a rebalance can bring partitions that are not paused.
            if !has_room {
                client.pause(&client.assignment()?)?;
            } else if is_paused {
                client.resume(&client.assignment()?)?;
            }
            is_paused = !has_room;
            let is_committing = member.state.as_ref().is_some_and(|state| state.lock().is_committing());
            let idle_poll = if is_committing { COMMIT_POLL } else { IDLE_POLL };
            self.take_available(client, if has_unsynced { BUSY_POLL } else { idle_poll })?;
            if let Some(failure) = member.failure.lock().take() {
                return Err(failure);
            }
            if member.has_joined.load(Relaxed) && !had_joined {
                had_joined = true;
                self.change_topics_as_member(client)?;
            }
            member.runtime.block_on(self.inbox.lock().close_group())?;
            if let Some(state) = &member.state {
                self.commit(client, state)?;
            }
            self.poll_end_offsets(client, poller)?;
        }
        match &member.state {
            Some(state) => state.lock().follow_positions(client),
            None => Ok(self.positions.follow(client)?),
        }
    }

    /// Waits up to `wait` while a source with a `state_topic` is too far ahead of its triggers and sinks.
    /// Returns whether it may read on.
    fn wait_for_triggers(&self, client: &KafkaConsumer, wait: Duration) -> anyhow::Result<bool> {
        let Some(state) = &client.context().state else { return Ok(true) };
        let began = Instant::now();
        while !state.lock().may_read(client) {
            if began.elapsed() > wait {
                return Ok(false);
            }
            self.commit(client, state)?;
            std::thread::sleep(BUSY_POLL);
        }
        Ok(true)
    }

    /// Begins a commit to the state topic if one is due and the journal has all that was taken, and advances
    /// the one that is under way.
    fn commit(&self, client: &KafkaConsumer, state: &Mutex<StateTopic>) -> anyhow::Result<()> {
        let mut state = state.lock();
        let head = self.inbox.lock().writer.journal().head();
        if state.is_round_due(head) {
            client.context().store_synced_offsets(client, PAUSE_AFTER, |_| false)?;
            if !self.inbox.lock().has_unsynced() {
                state.follow_positions(client)?;
                state.begin_round(client, |_| true, false);
            }
        }
        state.advance(client, false)
    }

    /// Sets the source's health and its connection from an outcome, and ends the first attempt.
    fn report_health(&mut self, state: anyhow::Result<()>) {
        self.metrics.source.health.set(Health::up_if(state.is_ok()));
        *self.connected_to.lock() = state.is_ok().then(|| Address::list(&self.settings.cluster.brokers));
        if let Err(cause) = state {
            self.report_failure(&format!("{cause:#}"));
        }
        self.first_attempt.done();
    }

    /// Records a failure as the last error, and logs it with a rate limit.
    fn report_failure(&self, cause: &str) {
        self.metrics.source.last_error.set(cause);
        if self.warnings.allows() {
            warn!(cause, "cannot read from Kafka; trying again");
        }
    }
}

/// Replaces a Kafka error with the reporter's explanation of it. Other errors stay as they are.
fn explained(client: &KafkaConsumer, cause: anyhow::Error) -> anyhow::Error {
    match cause.downcast::<KafkaError>() {
        Ok(error) => anyhow!(client.context().reporter.explain(&error)),
        Err(other) => other,
    }
}
