//! Puts a dead letter back where it failed: to its sink, its trigger's logic, or its source.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::runtime::Handle;
use tokio::time::timeout;

use crate::codec::payload::{self, Decoded};
use crate::codec::stream::{self, sparkplug::Delivery};
use crate::config::Config;
use crate::delivery::sink_handle::SinkHandle;
use crate::journal::{Checkpoints, FrameKind, Journal, PendingFrame, SyncAck};
use crate::lease::{Lease, Leases};
use crate::matching::Selection;
use crate::metrics::{Metrics, PendingWarnings};
use crate::model::{Batches, PartitionId, Precision};
use crate::sink::Message;
use crate::source::{Decoder, PrepareError, SourceWriter, report_warnings};
use crate::store::{DeadLetter, Origin, StoredLetter};
use crate::topology::Topology;

/// How long a resend waits for the journal to sync.
const JOURNAL_TIMEOUT: Duration = Duration::from_secs(30);

/// Resends dead letters, under the configuration that was in force when the resender was made.
pub struct Resender {
    config: Arc<Config>,
    sink_handles: BTreeMap<String, Arc<SinkHandle>>,
    writers: BTreeMap<String, SourceWriter>,
    /// The decoders of the sources that have had a letter. Each knows what its source knew when it was made, and
    /// nothing that it learns goes back to the source.
    decoders: BTreeMap<(String, PartitionId), Decoder>,
    journal: Journal,
    leases: Leases,
    metrics: Metrics,
    /// The sync acknowledgements of the letters that were given to the journal since [`Self::settle`].
    sync_acks: Vec<SyncAck>,
}

/// The reason why a dead letter could not be resent, and stays in the store.
pub struct Kept {
    pub reason: String,
    /// Whether other letters of the same origin would fail in the same way.
    pub is_general: bool,
}

impl<T: Into<String>> From<T> for Kept {
    fn from(reason: T) -> Self {
        Self { reason: reason.into(), is_general: false }
    }
}

impl Topology {
    /// Returns a resender for the sinks and sources that are running now.
    pub fn resender(&self, config: Arc<Config>) -> Resender {
        let writers = config
            .sources
            .keys()
            .filter_map(|name| Some((name.clone(), self.sources.writer(name)?)))
            .collect();
        Resender {
            sink_handles: self.delivery.routes.sink_handles(),
            writers,
            decoders: BTreeMap::new(),
            config,
            journal: self.storage.journal.clone(),
            leases: self.storage.leases.clone(),
            metrics: self.metrics.clone(),
            sync_acks: Vec::new(),
        }
    }
}

impl Resender {
    /// Gives a dead letter back to its origin.
    /// The letter may be removed once [`Self::settle`] has succeeded too.
    pub fn resend(&mut self, stored: &StoredLetter) -> Result<(), Kept> {
        let DeadLetter { origin, payload, lease, .. } = &stored.letter;
        let live = lease
            .map(|lease| {
                self.leases
                    .live(lease)
                    .ok_or("its partition has gone to another worker; resend the letter there")
            })
            .transpose()?;
        // The points go to the state of the partition that they came from.
        let partition_id = lease.unwrap_or_default();
        match origin {
            Origin::Route { trigger, sink } => {
                let sink_handle =
                    self.sink_handles.get(sink).ok_or_else(|| format!("there is no sink {sink} any more; configure a sink of that name, or drop the letter"))?;
                let mut message =
                    Message::from_dead_letter(payload, sink_handle.encoder()).ok_or("the letter is damaged, or does not fit the sink as it is configured now")?;
                message.leases = vec![live; message.points()];
                let sent = Handle::current().block_on(sink_handle.send(trigger, &mut message));
                sent.map_err(|failure| Kept {
                    is_general: !failure.is_about_the_message(),
                    reason: failure.in_full(),
                })
            }
            Origin::Source { is_cut: true, .. } => Err("only the start of the message was kept, since it was above max_message_size; drop the letter".into()),
            Origin::Source { source, topic, key, arrival, .. } => {
                let arrival = arrival.unwrap_or(stored.time.as_microsecond());
                self.resend_to_source(
                    source,
                    live.as_deref(),
                    &stream::Message { topic, key: key.as_deref(), arrival, payload },
                )
            }
            Origin::Trigger { trigger, precision, before } => {
                let mut points = Decoded::default();
                payload::decode(payload, &mut points)?;
                self.resend_to_trigger(
                    trigger,
                    before.as_deref(),
                    (*precision, partition_id),
                    points.batches(),
                )
            }
        }
    }

    /// Waits until the letters that were given to the journal are synced.
    pub fn settle(&mut self) -> Result<(), String> {
        self.sync_acks.extend(self.writers.values_mut().filter_map(SourceWriter::submit));
        wait_for_sync(std::mem::take(&mut self.sync_acks))
    }

    /// Decodes a message again with its source's current decoder, and writes the points to the journal.
    fn resend_to_source(
        &mut self,
        source: &str,
        lease: Option<&Lease>,
        message: &stream::Message<'_>,
    ) -> Result<(), Kept> {
        let settings = self.config.sources.get(source).and_then(|source| source.decoder());
        let writer = self.writers.get_mut(source);
        let (Some(settings), Some(writer)) = (settings, writer) else {
            return Err(format!("there is no source or stream {source} any more; configure one of that name, or drop the letter").into());
        };
        let precision = settings.precision;
        let partition_id = lease.map_or_else(PartitionId::default, |lease| lease.id);
        let decoder = self.decoders.entry((source.into(), partition_id)).or_insert_with(|| {
            let checkpoints = match lease {
                Some(lease) => lease.decoder.lock().clone(),
                None => Decoder::own_checkpoints(writer.own_checkpoints(&self.journal.checkpoints())),
            };
            let saved = checkpoints.iter().map(|(key, value)| (key.as_str(), value.as_slice()));
            Decoder::resume(settings, Duration::ZERO, &Vec::from_iter(saved))
        });
        let metrics = self.metrics.broker_source(source);
        let mut warnings = PendingWarnings::default();
        let decoded = decoder.decode(message, Delivery::Resent, &mut warnings, &mut |part| {
            writer.take_decoded(part, precision, partition_id, &metrics.source);
            if writer.is_full()
                && let Some(sync_ack) = writer.submit()
            {
                wait_for_sync(vec![sync_ack])?;
            }
            Ok(())
        });
        decoded.map_err(|error| match error {
            PrepareError::Malformed(reason) => Kept { reason, is_general: false },
            PrepareError::Unavailable(reason) => Kept { reason, is_general: true },
        })?;
        report_warnings(&warnings, message.topic, &metrics);
        Ok(())
    }

    /// Appends points to the journal for one trigger, or for its sinks if it now only forwards.
    /// `before` is the source of a BEFORE trigger. If the logic fails again, that makes a new letter.
    fn resend_to_trigger(
        &mut self,
        name: &str,
        before: Option<&str>,
        origin: (Precision, PartitionId),
        points: &Batches,
    ) -> Result<(), Kept> {
        let trigger = self.config.triggers.get(name).filter(|trigger| match before {
            Some(source) => trigger.is_before && trigger.selector.sees(source),
            None => !trigger.is_before,
        });
        let trigger =
            trigger.ok_or_else(|| format!("the trigger {name} is gone, or its `event` or `sources` have changed; restore it, or drop the letter"))?;
        let mut selection = Selection::of_kinds([trigger.selector.wanted()]);
        if trigger.logic.is_stopped() {
            return Err(format!("the trigger {name} is stopped; run START TRIGGER first").into());
        }
        if points.iter().any(|batch| selection.columns(&batch).len() < batch.width()) {
            return Err(format!("the path of {name} no longer matches the letter's points").into());
        }
        let frame_kind = if trigger.only_forwards() {
            FrameKind::Output { trigger: name.into(), sinks: trigger.sinks.clone(), alerts: false }
        } else {
            FrameKind::Resent { trigger: name.into() }
        };
        let pending = PendingFrame::new(
            before.unwrap_or_default(),
            &frame_kind,
            origin,
            SystemTime::now(),
            Checkpoints::new(),
            points,
        );
        self.sync_acks.push(self.journal.append(pending));
        Ok(())
    }
}

/// Blocks until the journal has acknowledged all of these syncs, for at most [`JOURNAL_TIMEOUT`].
fn wait_for_sync(sync_acks: Vec<SyncAck>) -> Result<(), String> {
    let synced = futures_util::future::try_join_all(sync_acks);
    match Handle::current().block_on(async { timeout(JOURNAL_TIMEOUT, synced).await }) {
        Ok(Ok(_)) => Ok(()),
        _ => Err("the journal is full or closed; some letters may have been sent, and are kept too".into()),
    }
}
