//! Takes messages in, and says when each may be acknowledged.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit, mpsc};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::prepare::{Patience, Preparation};
use super::{Decoder, DecoderSettings, LastMessage, PrepareError, report_warnings};
use crate::codec::payload::Decoded;
use crate::codec::stream::sparkplug::{Command, Delivery};
use crate::codec::stream::{Message, OwnedMessage, Prepared};
use crate::journal::{Checkpoints, SyncAck};
use crate::metrics::{BrokerMetrics, PendingWarnings, Warning};
use crate::model::{PartitionId, Precision};
use crate::net::{MAX_SMALL_LEN, SAMPLE_LEN};
use crate::source::ack_window::AckWindow;
use crate::source::{SourceContext, SourceWriter};
use crate::store::{DeadLetter, DeadLetters, Origin};
use crate::throttle::Throttle;

/// All sources decode their large messages in turn, which bounds the memory that this takes.
static LARGE_MESSAGE_TURN: Semaphore = Semaphore::const_new(1);

/// The most messages in a group. With [`MAX_GROUP_BYTES`], this bounds a group whose messages add little or
/// nothing to the frame.
const MAX_GROUP_MESSAGES: usize = 4096;
const MAX_GROUP_BYTES: usize = 4 << 20;
/// The longest that a group's messages may wait for a script or a registry. Between groups a source answers its
/// broker, and notices a stop.
const MAX_GROUP_WAIT: Duration = Duration::from_millis(50);

/// A message as a source hands it in.
pub struct Incoming<'a> {
    /// Only the start of its payload is needed if that is longer than `max_message_size`.
    pub message: Message<'a>,
    /// The same payload, if the source has it in a form that needs no copy to outlive the call.
    pub shared: Option<&'a Bytes>,
    /// The length of the whole payload.
    pub len: usize,
    pub partition_id: PartitionId,
    /// Whether the broker has sent the message before, when it had another arrival.
    pub is_redelivered: bool,
    /// Whether the broker sends the message again unless it is acknowledged.
    pub can_come_again: bool,
}

impl Incoming<'_> {
    /// Returns a copy that outlives the call. A small payload is always copied, or it would keep alive the
    /// whole buffer that it was read into.
    fn to_owned(&self) -> OwnedMessage {
        self.message.to_owned_with(match self.shared {
            Some(bytes) if bytes.len() > MAX_SMALL_LEN => bytes.clone(),
            _ => Bytes::copy_from_slice(self.message.payload),
        })
    }

    fn delivery(&self) -> Delivery {
        if self.is_redelivered { Delivery::Repeated } else { Delivery::First }
    }
}

/// The error for a message that cannot be decoded now, through no fault of its own. It must not be acknowledged,
/// nor may any later one.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unavailable(String);

/// A source's turn to decode a large message, once it has needed one.
type Turn = Option<SemaphorePermit<'static>>;

/// The group that is being taken: messages that go into one frame, and are acknowledged together.
#[derive(Default)]
struct OpenGroup {
    /// The group's malformed messages.
    letters: Vec<DeadLetter>,
    messages: usize,
    bytes: usize,
    /// How long the messages' preparation on other threads has taken.
    waited: Duration,
}

/// Decodes messages into the journal in groups, and returns each group's acknowledgements once it is synced.
/// `Ack` is whatever the broker needs, such as a packet id.
pub struct Inbox<Ack> {
    pub writer: SourceWriter,
    pub metrics: BrokerMetrics,
    dead_letters: DeadLetters,
    /// The decoder, whose lock serves only to lend it to a thread for a message that needs one.
    decoder: Arc<Mutex<Decoder>>,
    precision: Precision,
    /// The setting `max_message_size`.
    max_len: u64,
    /// Where a stream's last message is kept.
    last_message: Option<Arc<Mutex<LastMessage>>>,
    stop: CancellationToken,
    /// The buffer that small messages are decoded into.
    scratch: Decoded,
    open: OpenGroup,
    /// The acknowledgements of the open group.
    open_acks: Vec<Ack>,
    /// The groups that are closed and not yet synced.
    unsynced: AckWindow<Ack>,
    /// Limits the log lines about malformed messages.
    log_throttle: Throttle,
}

impl<Ack> Inbox<Ack> {
    /// Creates an inbox. If the messages' times step back by more than `max_step_back`, the timestamps of
    /// rows follow them. Through a smaller step they keep rising.
    pub fn new(settings: DecoderSettings, max_step_back: Duration, context: SourceContext) -> Self {
        let SourceContext { writer, checkpoints, dead_letters, metrics, stop, .. } = context;
        let metrics = metrics.broker_source(&writer.source);
        let saved = Vec::from_iter(writer.own_checkpoints(&checkpoints));
        Self {
            last_message: settings
                .stream
                .is_some()
                .then(|| writer.watchers.keep_last_message(&writer.source)),
            precision: settings.precision,
            max_len: settings.max_len,
            decoder: Arc::new(Decoder::resume(settings, max_step_back, &saved).into()),
            writer,
            metrics,
            dead_letters,
            stop,
            scratch: Decoded::default(),
            open: OpenGroup::default(),
            open_acks: Vec::new(),
            unsynced: AckWindow::new(),
            log_throttle: Throttle::default(),
        }
    }

    /// Begins to decode the messages of a lease, going on from its checkpoints.
    pub fn add_partition(&mut self, lease: PartitionId, saved: &Checkpoints) {
        self.decoder.lock().add_lease(lease, saved);
    }

    pub fn remove_partition(&mut self, lease: PartitionId) {
        self.decoder.lock().remove_lease(lease);
    }

    /// Returns a lease's checkpoints that have changed since the last call.
    pub fn take_checkpoints_of(&mut self, lease: PartitionId) -> Checkpoints {
        let mut decoder = self.decoder.lock();
        decoder.turn_to(lease);
        decoder.take_unsaved()
    }

    /// Whether few enough groups are unsynced that the source may read on.
    pub fn has_room(&self) -> bool {
        self.unsynced.len() < SourceWriter::MAX_OPEN_SYNC_ACKS
    }

    /// Whether the open group should be closed before more is taken.
    pub fn is_group_full(&self) -> bool {
        self.writer.is_full()
            || self.open.messages >= MAX_GROUP_MESSAGES
            || self.open.bytes >= MAX_GROUP_BYTES
            || self.open.waited >= MAX_GROUP_WAIT
    }

    /// Returns how many messages the open group has.
    pub fn open_messages(&self) -> usize {
        self.open.messages
    }

    /// Returns the acknowledgements of the open group, for the source to add to.
    pub fn acks(&mut self) -> &mut Vec<Ack> {
        &mut self.open_acks
    }

    /// Counts a message towards the open group. A source calls this itself for a message that it acknowledges
    /// unread.
    pub fn count(&mut self, len: usize) {
        self.metrics.messages_in.inc();
        self.open.messages += 1;
        self.open.bytes += len;
    }

    /// Decodes a message into the open group, or makes it a dead letter. The error may be [`Unavailable`].
    ///
    /// Waits only for a script, a registry, or a large message, whose parts go to the journal at once. The call must
    /// not be cancelled.
    pub async fn take(&mut self, incoming: Incoming<'_>) -> anyhow::Result<()> {
        let Incoming { message, len, partition_id, .. } = incoming;
        if len == 0 {
            self.count(len);
            self.metrics.dropped_empty.inc();
            return Ok(());
        }
        if len as u64 > self.max_len {
            self.count(len);
            let sample = message.payload.get(..SAMPLE_LEN).unwrap_or(message.payload);
            let is_cut = sample.len() < len;
            let kept = if is_cut { "; only the start is kept" } else { "" };
            let reason = format!("{len} bytes are more than max_message_size{kept}");
            self.note_last(|last| last.begin(&message));
            self.refuse(message.to_owned_with(Bytes::copy_from_slice(sample)), partition_id, reason, is_cut);
            return Ok(());
        }
        let mut warnings = PendingWarnings::default();
        let mut turn = None;
        let quick = {
            let mut decoder = self.decoder.lock();
            decoder.turn_to(partition_id);
            decoder.prepare(&message, incoming.delivery(), Patience::None, &mut warnings)
        };
        let preparation = match quick {
            Ok(Preparation::Slow { unpacks }) => {
                if unpacks {
                    turn = LARGE_MESSAGE_TURN.acquire().await.ok();
                }
                self.prepare_on_a_thread(&incoming, &mut warnings).await?
            }
            done => done,
        };
        let decoded = match preparation {
            Ok(Preparation::Ready(prepared)) => self.decode(&incoming, prepared, turn).await?,
            Ok(Preparation::NoData | Preparation::Slow { .. }) => {
                self.metrics.dropped_no_data.inc();
                Ok(PendingWarnings::default())
            }
            Err(PrepareError::Unavailable(cause)) if incoming.can_come_again => {
                return Err(Unavailable(cause).into());
            }
            Err(PrepareError::Malformed(reason) | PrepareError::Unavailable(reason)) => {
                self.note_last(|last| last.begin(&message));
                Err(reason)
            }
        };
        self.count(len);
        match decoded {
            Ok(of_rows) => warnings.merge(of_rows),
            Err(reason) => self.refuse(incoming.to_owned(), partition_id, reason, false),
        }
        report_warnings(&warnings, message.topic, &self.metrics);
        Ok(())
    }

    async fn prepare_on_a_thread(
        &mut self,
        incoming: &Incoming<'_>,
        warnings: &mut PendingWarnings,
    ) -> anyhow::Result<Result<Preparation, PrepareError>> {
        let began = Instant::now();
        let decoder = self.decoder.clone();
        let stop = self.stop.clone();
        let message = incoming.to_owned();
        let delivery = incoming.delivery();
        let preparing = spawn_blocking(move || {
            let mut warnings = PendingWarnings::default();
            let outcome =
                decoder.lock().prepare(&message.borrowed(), delivery, Patience::Until(&stop), &mut warnings);
            (outcome, warnings)
        });
        let (outcome, of_thread) = preparing.await?;
        warnings.merge(of_thread);
        self.open.waited += began.elapsed();
        Ok(outcome)
    }

    /// Decodes a prepared message into the open group. The inner error says why it is unreadable.
    async fn decode(
        &mut self,
        incoming: &Incoming<'_>,
        prepared: Prepared,
        turn: Turn,
    ) -> anyhow::Result<Result<PendingWarnings, String>> {
        let Incoming { message, partition_id, .. } = *incoming;
        let payload = prepared.payload_of(&message);
        self.note_last(|last| last.begin(&Message { payload, ..message }));
        let times_given = self.decoder.lock().times_given();
        let is_small = payload.len() <= MAX_SMALL_LEN && turn.is_none();
        let small = if is_small {
            self.decoder.lock().decode_small(&message, &prepared, &mut self.scratch)
        } else {
            None
        };
        let (decoded, prepared) = match small {
            Some(Ok(warnings)) => {
                if let Some(last) = &self.last_message {
                    last.lock().add_points(&mut self.scratch);
                }
                self.writer.take_decoded(
                    &mut self.scratch,
                    self.precision,
                    partition_id,
                    &self.metrics.source,
                );
                (Ok(warnings), prepared)
            }
            Some(refused) => return Ok(refused),
            None => self.decode_large(incoming, prepared, turn).await?,
        };
        Ok(decoded.map(|mut warnings| {
            if incoming.is_redelivered {
                let count = self.decoder.lock().times_given() - times_given;
                warnings.add(Warning::Redelivered, count, || "a row".into());
            }
            self.writer.watchers.show_message(&self.writer.source, &message, prepared);
            warnings
        }))
    }

    /// Decodes a message on a thread, and submits its parts as they come. Gives `prepared` back.
    async fn decode_large(
        &mut self,
        incoming: &Incoming<'_>,
        prepared: Prepared,
        turn: Turn,
    ) -> anyhow::Result<(Result<PendingWarnings, String>, Prepared)> {
        // The turn is held until the whole message is decoded.
        let _turn = if turn.is_some() { turn } else { LARGE_MESSAGE_TURN.acquire().await.ok() };
        let partition_id = incoming.partition_id;
        let message = incoming.to_owned();
        let decoder = self.decoder.clone();
        let (sender, mut parts) = mpsc::channel(1);
        let decoding = spawn_blocking(move || {
            let mut send =
                |part: &mut Decoded| sender.blocking_send(std::mem::take(part)).map_err(|_| String::new());
            (decoder.lock().decode_in_parts(&message.borrowed(), &prepared, &mut send), prepared)
        });
        let mut last_sync_ack: Option<SyncAck> = None;
        while let Some(mut part) = parts.recv().await {
            self.note_last(|last| last.add_points(&mut part));
            for (batch, precision) in part.each(self.precision) {
                self.writer.follow_clock();
                self.writer.set_origin(precision, partition_id);
                self.writer.take(&batch, &self.metrics.source);
                if !self.writer.is_full() {
                    continue;
                }
                let Some(sync_ack) = self.writer.submit() else { continue };
                if let Some(earlier) = last_sync_ack.replace(sync_ack) {
                    earlier.await.context("the journal has closed")?;
                }
            }
        }
        self.unsynced.push(last_sync_ack, Vec::new());
        Ok(decoding.await?)
    }

    /// Changes the record of a stream's last message.
    fn note_last(&self, change: impl FnOnce(&mut LastMessage)) {
        if let Some(last) = &self.last_message {
            change(&mut last.lock());
        }
    }

    /// Adds a malformed message to the group's dead letters. `is_cut` says that it has only its payload's start.
    fn refuse(&mut self, message: OwnedMessage, partition_id: PartitionId, reason: String, is_cut: bool) {
        let OwnedMessage { topic, key, payload, arrival } = message;
        self.metrics.source.last_error.set(&reason);
        self.note_last(|last| last.refusal = Some(reason.clone()));
        let origin =
            Origin::Source { source: self.writer.source.clone(), topic, is_cut, key, arrival: Some(arrival) };
        let lease = Some(partition_id).filter(|id| id.is_leased());
        self.open.letters.push(DeadLetter { origin, reason, payload, lease });
    }

    /// Returns the messages that the stream wants published, which ask Sparkplug's edge nodes for their births.
    pub fn take_commands(&mut self) -> Vec<Command> {
        self.decoder.lock().take_commands()
    }

    /// Submits the open group to the journal, and stores its dead letters.
    pub async fn close_group(&mut self) -> anyhow::Result<()> {
        let unsaved = {
            let mut decoder = self.decoder.lock();
            if decoder.is_at_a_lease() { Checkpoints::new() } else { decoder.take_unsaved() }
        };
        for (key, checkpoint) in unsaved {
            self.writer.set_checkpoint(&key, checkpoint);
        }
        let letters = std::mem::take(&mut self.open).letters;
        let acks = std::mem::take(&mut self.open_acks);
        let sync_ack = self.writer.submit();
        if let Some(DeadLetter { reason, origin, .. }) = letters.first().cloned() {
            let ids = self.dead_letters.add(letters).await?;
            let stored = ids.iter().flatten().count();
            self.metrics.dead_lettered.inc_by(stored as u64);
            // The reason can quote the payload, at any length.
            let reason = format!("{reason:.200}");
            if let Some(Some(id)) = ids.first()
                && self.log_throttle.allows()
            {
                let topic = if let Origin::Source { topic, .. } = &origin { topic.as_str() } else { "" };
                warn!(id, topic, reason, "a malformed message is dead-lettered");
            }
            let dropped = (ids.len() - stored) as u64;
            if dropped > 0 {
                self.metrics.dropped_unreadable.inc_by(dropped);
                self.metrics.source.warnings.report(Warning::DeadLettersFull, dropped, || reason);
            }
        }
        self.unsynced.push(sync_ack, acks);
        Ok(())
    }

    pub fn has_unsynced(&self) -> bool {
        !self.unsynced.is_empty()
    }

    /// Waits until the oldest group is synced, and returns its acknowledgements. Cancelling this loses
    /// nothing.
    pub async fn next_acks(&mut self) -> anyhow::Result<Vec<Ack>> {
        Ok(self.unsynced.next().await?)
    }

    /// Forgets the acknowledgements that `is_kept` rejects, so that the broker sends their messages again.
    pub fn retain_acks(&mut self, is_kept: impl Fn(&Ack) -> bool) {
        self.open_acks.retain(&is_kept);
        self.unsynced.retain(is_kept);
    }
}
