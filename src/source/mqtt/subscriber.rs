//! The MQTT client of a source: keeps the connection and the subscriptions alive, and passes messages to the
//! inbox.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use rumqttc::{
    Packet, PubAck, PubComp, PubRec, Publish, QoS, SubAck, Subscribe, SubscribeFilter, SubscribeReasonCode,
    Unsubscribe,
};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use super::Settings;
use super::gathering::Gathering;
use super::pace::ReadPace;
use crate::codec::stream::Message;
use crate::codec::stream::sparkplug::Command;
use crate::metrics::Health;
use crate::model::{PartitionId, clock_at};
use crate::net::{self, Connection, Dialer, MqttVersion, Reason, Received};
use crate::setting::Invalid;
use crate::source::{Connected, FirstAttempt, Inbox, Incoming, SourceContext, Unavailable};
use crate::throttle::Throttle;

/// The key of the checkpoint that holds the [`Session`].
const SESSION_KEY: &str = "/mqtt-session-1";
/// How long the broker has to close the connection after our DISCONNECT.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a broker may be silent while it owes us a SUBACK.
const SUBSCRIBE_TIMEOUT: Duration = Duration::from_secs(5);
/// The largest step back of our clock through which arrival times keep rising.
const MAX_STEP_BACK: Duration = Duration::from_secs(60);

/// A persistent session at the broker: its client id and its subscriptions. Stored as JSON in a checkpoint.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Session {
    client_id: String,
    filters: Vec<String>,
    /// Whether the session was last used with MQTT 5.
    #[serde(default)]
    is_v5: bool,
}

/// A running `mqtt` source.
pub struct Subscriber {
    settings: Settings,
    /// One dialer for each broker. The first is in use, and one that fails goes to the back.
    dialers: VecDeque<Dialer>,
    connected_to: Connected,
    inbox: Inbox<Packet>,
    gathering: Gathering,
    /// The session that the settings ask for.
    wanted: Session,
    /// The session that the broker holds, as of the last SUBACK.
    saved_session: Option<Session>,
    /// The signal that the first attempt to subscribe has ended, either way.
    first_attempt: FirstAttempt,
    /// Whether the last SUBACK refused a subscription.
    refused: bool,
    awaits_suback: bool,
    /// When each unanswered ping was sent. A ping's answer follows all that the broker had sent by then.
    open_pings: VecDeque<SystemTime>,
}

impl Subscriber {
    pub fn new(settings: &Settings, context: SourceContext) -> Result<Self, Invalid> {
        let saved = context.writer.own_checkpoints(&context.checkpoints).find(|(key, _)| *key == SESSION_KEY);
        let client_id = match &settings.client_id {
            Some(client_id) => client_id.clone(),
            None => format!("afterwrite-{}-{:08x}", context.writer.source, context.instance),
        };
        Ok(Self {
            dialers: settings.dialers()?.into(),
            connected_to: context.connected_to.clone(),
            first_attempt: context.first_attempt.clone(),
            wanted: Session { client_id, filters: settings.topics.clone(), is_v5: false },
            saved_session: saved.and_then(|(_, checkpoint)| serde_json::from_slice(checkpoint).ok()),
            inbox: Inbox::new(settings.message_decoder(), MAX_STEP_BACK, context),
            gathering: Gathering::default(),
            settings: settings.clone(),
            refused: false,
            awaits_suback: false,
            open_pings: VecDeque::new(),
        })
    }

    /// Reads messages, and reconnects after each failure. Returns after `stop`, when all that was taken is
    /// synced and acknowledged.
    pub async fn run(mut self, stop: CancellationToken) {
        let mut backoff = net::backoff();
        let log_throttle = Throttle::default();
        for attempts in 1.. {
            let began = Instant::now();
            let outcome = self.run_connection(&stop).await;
            // The broker does not send the open group's messages of QoS 0 again.
            let outcome = outcome.and(self.close_group().await);
            // A packet id means nothing on another connection.
            self.inbox.retain_acks(|_| false);
            self.open_pings.clear();
            self.inbox.writer.watermark.down();
            self.inbox.metrics.source.health.set(Health::Down);
            self.connected_to.lock().take();
            let Err(cause) = outcome else { return };
            let Some(dialer) = self.dialers.pop_front() else { return };
            let cause = format!("{cause:#}");
            self.inbox.metrics.source.last_error.set(&cause);
            if log_throttle.allows() {
                warn!(broker = %dialer.broker, cause, "not connected to the broker; trying again");
            }
            self.dialers.push_back(dialer);
            if attempts >= self.dialers.len() {
                self.first_attempt.done();
            }
            if began.elapsed() > net::STABLE_AFTER {
                backoff = net::backoff();
            }
            if stop.run_until_cancelled(sleep(backoff.next().unwrap_or_default())).await.is_none() {
                return;
            }
        }
    }

    /// Ends the session for good, so that no broker goes on queueing for it.
    pub async fn end_session(mut self) {
        self.inbox.writer.set_checkpoint(SESSION_KEY, Vec::new());
        let synced = self.inbox.writer.submit();
        for dialer in &self.dialers {
            if let Err(cause) = dialer.end_session(&self.wanted.client_id).await {
                warn!(%cause, client_id = self.wanted.client_id, "the broker may still hold our session, and queue messages for it; remove that client id's session at the broker");
            }
        }
        if let Some(synced) = synced {
            // Nothing is left to do if the journal has closed.
            let _ = synced.await;
        }
    }

    /// Connects to the first broker, subscribes, and reads until a stop or a failure.
    async fn run_connection(&mut self, stop: &CancellationToken) -> anyhow::Result<()> {
        let keep_alive = Duration::from_secs(self.settings.keep_alive.0.as_secs());
        let dialer = self.dialers.front_mut().context("there is no broker")?;
        // Some brokers, such as AWS IoT Core, resume a session only in the version that has made it.
        if let Some(saved) =
            self.saved_session.as_ref().filter(|saved| saved.client_id == self.wanted.client_id)
            && self.settings.protocol_version == MqttVersion::Auto
        {
            dialer.version = if saved.is_v5 { MqttVersion::V5 } else { MqttVersion::V3 };
        }
        let connecting = dialer.connect(&self.wanted.client_id, true, keep_alive);
        let Some(mut connection) = stop.run_until_cancelled(connecting).await.transpose()? else {
            return Ok(());
        };
        self.wanted.is_v5 = connection.is_v5;
        let keep_alive = connection.terms.keep_alive.unwrap_or(keep_alive);
        if let Some(expiry) = connection.terms.session_expiry {
            let expiry = humantime::format_duration(expiry);
            warn!(%expiry, "the broker keeps our session only for a limited time, so a longer stop loses messages; raise the broker's limit on session expiry");
        }
        if !connection.terms.session_present && self.saved_session.is_some() {
            self.saved_session = None;
            self.inbox.metrics.sessions_lost.inc();
            error!(
                "gap: the broker no longer has our session; what was published meanwhile, if anything, was not forwarded; check that the broker keeps sessions across its restarts, and for long enough"
            );
        }
        *self.connected_to.lock() = Some(dialer.broker.to_string());
        self.subscribe(&mut connection).await?;

        let mut pings = interval_at(Instant::now() + keep_alive / 2, keep_alive / 2);
        pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut silent_pings = 0;
        let mut pace = ReadPace::default();
        let watermark = self.inbox.writer.watermark.clone();
        let max_len = self.settings.message_decoder().max_len as usize;
        let mut last_received = Instant::now();
        self.awaits_suback = true;
        loop {
            let has_room = self.inbox.has_room();
            let silent_at = self.gathering.silent_at();
            tokio::select! {
                biased;
                () = stop.cancelled() => return self.disconnect(connection).await,
                acks = self.inbox.next_acks(), if self.inbox.has_unsynced() => self.send(&mut connection, acks?).await?,
                _ = pings.tick() => {
                    // Without room we do not read, so silence proves nothing.
                    silent_pings = if has_room { silent_pings + 1 } else { 0 };
                    ensure!(silent_pings <= 3, "the broker does not answer pings");
                    self.ping(&mut connection).await?;
                    if self.refused {
                        self.subscribe(&mut connection).await?;
                    }
                }
                () = watermark.asked(), if self.open_pings.is_empty() => self.ping(&mut connection).await?,
                packet = async { pace.wait().await; connection.read_within(max_len).await }, if has_room => {
                    silent_pings = 0;
                    let before = self.inbox.acks().len();
                    let taken = self.take_available(packet?, &mut connection, max_len).await;
                    let in_group = self.inbox.acks().len();
                    let gather_time = self.inbox.writer.gather_time();
                    if pace.took(in_group - before, in_group, self.inbox.is_group_full(), gather_time) {
                        connection.pause();
                    }
                    if self.inbox.open_messages() > 0 {
                        last_received = Instant::now();
                    }
                    // A watermark may advance only once all that came before it is submitted.
                    if !matches!(taken, Ok(None)) || !self.may_gather(gather_time) {
                        self.close_group().await?;
                    }
                    if taken.as_ref().is_err_and(anyhow::Error::is::<Unavailable>) {
                        // The broker sends that message again on the next connection, but not those before it.
                        self.disconnect(connection).await?;
                        return if stop.is_cancelled() { Ok(()) } else { taken.map(drop) };
                    }
                    if let Some(time) = taken? {
                        watermark.caught_up_to(time);
                    }
                }
                Some(()) = OptionFuture::from(silent_at.map(sleep_until)) => self.close_group().await?,
                () = async { sleep_until(last_received + SUBSCRIBE_TIMEOUT).await }, if has_room && self.awaits_suback => {
                    bail!("the broker does not answer the subscription{}", self.settings.qos.advice());
                }
            }
        }
    }

    /// Whether the open group may wait for further messages, just after a read.
    fn may_gather(&mut self, longest: Duration) -> bool {
        self.gathering.may_wait(self.inbox.open_messages(), longest, Instant::now())
            && !self.inbox.is_group_full()
    }

    async fn close_group(&mut self) -> anyhow::Result<()> {
        self.gathering.closed(self.inbox.open_messages(), Instant::now());
        self.inbox.close_group().await
    }

    async fn ping(&mut self, connection: &mut Connection) -> anyhow::Result<()> {
        self.open_pings.push_back(SystemTime::now());
        self.send(connection, vec![Packet::PingReq]).await
    }

    /// Subscribes to the wanted filters, and unsubscribes from those that are no longer wanted.
    async fn subscribe(&mut self, connection: &mut Connection) -> anyhow::Result<()> {
        let known = self.saved_session.iter().flat_map(|known| &known.filters);
        let removed: Vec<_> = known.filter(|filter| !self.wanted.filters.contains(filter)).cloned().collect();
        let mut packets = Vec::new();
        if !removed.is_empty() {
            packets.push(Packet::Unsubscribe(Unsubscribe { pkid: 1, topics: removed }));
        }
        let filters = self
            .wanted
            .filters
            .iter()
            .map(|filter| SubscribeFilter::new(filter.clone(), self.settings.qos.into()));
        packets.push(Packet::Subscribe(Subscribe { pkid: 2, filters: filters.collect() }));
        self.send(connection, packets).await
    }

    /// Handles `first` and the packets that can be read without waiting, until the group is full. Returns the
    /// new watermark, if it has advanced.
    async fn take_available(
        &mut self,
        first: Received,
        connection: &mut Connection,
        max_len: usize,
    ) -> anyhow::Result<Option<SystemTime>> {
        let mut replies = Vec::new();
        let mut caught_up_to = None;
        let mut next = Some(first);
        while let Some(received) = next.take() {
            match &received.packet {
                Packet::Publish(message) => self.take(message, received.skipped).await?,
                Packet::PubRel(release) => replies.push(Packet::PubComp(PubComp::new(release.pkid))),
                Packet::SubAck(reply) => {
                    self.handle_suback(reply, received.refusal);
                    caught_up_to = Some(SystemTime::now());
                }
                Packet::PingResp => caught_up_to = self.open_pings.pop_front(),
                _ => {}
            }
            if !self.inbox.is_group_full() && replies.len() < usize::from(u16::MAX) {
                next = connection.read_within(max_len).now_or_never().transpose()?;
            }
        }
        // Sparkplug wants a command at QoS 0, and not retained.
        let publish =
            |Command { topic, payload }| Packet::Publish(Publish::new(topic, QoS::AtMostOnce, payload));
        replies.extend(self.inbox.take_commands().into_iter().map(publish));
        self.send(connection, replies).await?;
        if caught_up_to.is_some() && self.inbox.metrics.source.health.get() != Health::Up {
            return Ok(None);
        }
        Ok(caught_up_to)
    }

    /// Passes a message to the inbox, and queues its acknowledgement. `skipped` bytes of the payload were not
    /// read.
    async fn take(&mut self, message: &Publish, skipped: usize) -> anyhow::Result<()> {
        let Publish { topic, payload, qos, pkid, retain, .. } = message;
        let len = payload.len() + skipped;
        if *retain && !self.settings.retained {
            self.inbox.count(len);
            self.inbox.metrics.dropped_retained.inc();
        } else {
            let incoming = Incoming {
                message: Message { topic, key: None, arrival: clock_at(SystemTime::now()), payload },
                shared: Some(payload),
                len,
                can_come_again: *qos != QoS::AtMostOnce,
                partition_id: PartitionId::default(),
                is_redelivered: message.dup,
            };
            self.inbox.take(incoming).await?;
        }
        match qos {
            QoS::AtMostOnce => {}
            QoS::AtLeastOnce => self.inbox.acks().push(Packet::PubAck(PubAck::new(*pkid))),
            QoS::ExactlyOnce => self.inbox.acks().push(Packet::PubRec(PubRec::new(*pkid))),
        }
        Ok(())
    }

    /// Handles a SUBACK: logs each filter's outcome, saves the session, and sets the health.
    fn handle_suback(&mut self, reply: &SubAck, refusal: Option<Reason>) {
        self.awaits_suback = false;
        let was_refused = self.refused;
        self.refused = reply.return_codes.contains(&SubscribeReasonCode::Failure);
        // A refused subscription is tried again with each ping, but reported only once.
        let is_repeated_refusal = was_refused && self.refused;
        if !is_repeated_refusal {
            self.report_subscriptions(reply, refusal);
        }
        if self.saved_session.as_ref() != Some(&self.wanted) {
            self.saved_session = Some(self.wanted.clone());
            if let Ok(checkpoint) = serde_json::to_vec(&self.wanted) {
                self.inbox.writer.set_checkpoint(SESSION_KEY, checkpoint);
            }
        }
        self.inbox.metrics.source.health.set(Health::up_if(!self.refused));
        self.first_attempt.done();
    }

    /// Logs the broker's answer for each filter.
    fn report_subscriptions(&self, reply: &SubAck, refusal: Option<Reason>) {
        let reason = refusal.map(|reason| format!(" ({reason})")).unwrap_or_default();
        for (filter, code) in self.wanted.filters.iter().zip(&reply.return_codes) {
            match code {
                SubscribeReasonCode::Failure => {
                    let problem = format!("the broker refuses the subscription to {filter}{reason}");
                    self.inbox.metrics.source.last_error.set(&problem);
                    error!(filter, "the broker refuses a subscription{reason}; check this user's rights");
                }
                SubscribeReasonCode::Success(QoS::AtMostOnce) => {
                    warn!(
                        filter,
                        "subscribed at QoS 0, which can lose messages; check `qos`, and what the broker allows"
                    );
                }
                SubscribeReasonCode::Success(_) => {
                    info!(filter, client_id = self.wanted.client_id, "subscribed");
                }
            }
        }
    }

    /// Sends packets, and fails if the broker does not read them within `keep_alive`.
    async fn send(&mut self, connection: &mut Connection, packets: Vec<Packet>) -> anyhow::Result<()> {
        Ok(timeout(self.settings.keep_alive.0, connection.send(packets))
            .await
            .context("the broker does not read what is sent to it within `keep_alive`")??)
    }

    /// Acknowledges all that was taken once it is synced, and disconnects.
    async fn disconnect(&mut self, mut connection: Connection) -> anyhow::Result<()> {
        self.inbox.writer.watermark.down();
        self.close_group().await?;
        while self.inbox.has_unsynced() {
            let acks = self.inbox.next_acks().await?;
            self.send(&mut connection, acks).await?;
        }
        self.send(&mut connection, vec![Packet::Disconnect]).await?;
        // Closing with unread bytes resets the connection, and the broker could miss the last
        // acknowledgements. So read until the broker closes it. After the timeout we close it anyway.
        let _ = timeout(CLOSE_TIMEOUT, async { while connection.read().await.is_ok() {} }).await;
        Ok(())
    }
}
