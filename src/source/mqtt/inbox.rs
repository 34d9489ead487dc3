//! Takes messages in, and says when each may be acknowledged.

use std::collections::VecDeque;
use std::time::SystemTime;

use anyhow::Context;
use rumqttc::{Packet, PubAck, PubRec, Publish, QoS};
use tracing::warn;

use super::Settings;
use crate::journal::Receipt;
use crate::metrics::BrokerMetrics;
use crate::model::{Batches, clock_at};
use crate::source::Intake;
use crate::store::{DeadLetter, DeadLetters, Origin};
use crate::stream::Misfits;
use crate::throttle::Throttle;

/// These bound a group whose messages add little or nothing to the frame.
const MAX_GROUP_MESSAGES: usize = 4096;
const MAX_GROUP_BYTES: usize = 4 << 20;
/// So much of an oversized message is kept as its dead letter.
const OVERSIZED_SAMPLE_LEN: usize = 64 << 10;

/// Messages that go into one frame, and are acknowledged together.
#[derive(Default)]
struct Group {
    acks: Vec<Packet>,
    letters: Vec<DeadLetter>,
    messages: usize,
    bytes: usize,
}

pub(super) struct Inbox {
    pub intake: Intake,
    pub metrics: BrokerMetrics,
    dead_letters: DeadLetters,
    settings: Settings,
    scratch: Batches,
    open: Group,
    /// Oldest first, so that acknowledgements leave in arrival order.
    unsynced: VecDeque<(Option<Receipt>, Vec<Packet>)>,
    warnings: Throttle,
}

impl Inbox {
    pub fn new(
        settings: &Settings,
        mut intake: Intake,
        dead_letters: DeadLetters,
        metrics: BrokerMetrics,
    ) -> Self {
        intake.precision = settings.precision;
        Self {
            intake,
            metrics,
            dead_letters,
            settings: settings.clone(),
            scratch: Batches::default(),
            open: Group::default(),
            unsynced: VecDeque::new(),
            warnings: Throttle::default(),
        }
    }

    pub fn has_room(&self) -> bool {
        self.unsynced.len() < Intake::MAX_OPEN_RECEIPTS
    }

    pub fn is_group_full(&self) -> bool {
        self.intake.is_full()
            || self.open.messages >= MAX_GROUP_MESSAGES
            || self.open.bytes >= MAX_GROUP_BYTES
    }

    pub fn take(&mut self, message: Publish) {
        self.metrics.messages_in.inc();
        self.open.messages += 1;
        self.open.bytes += message.payload.len();
        self.open.acks.extend(match message.qos {
            QoS::AtMostOnce => None,
            QoS::AtLeastOnce => Some(Packet::PubAck(PubAck::new(message.pkid))),
            QoS::ExactlyOnce => Some(Packet::PubRec(PubRec::new(message.pkid))),
        });
        if message.retain && !self.settings.retained {
            return self.metrics.dropped_retained.inc();
        } else if message.payload.is_empty() {
            return self.metrics.dropped_empty.inc();
        }
        self.scratch.clear();
        let Publish { topic, mut payload, .. } = message;
        let is_cut = payload.len() as u64 > self.settings.max_message_size.0;
        let reason = if is_cut {
            let reason =
                format!("{} bytes are more than max_message_size; only the start is kept", payload.len());
            payload.truncate(OVERSIZED_SAMPLE_LEN);
            reason
        } else {
            match self.settings.decode(&payload, clock_at(SystemTime::now()), &mut self.scratch) {
                Ok(misfits) => return self.accept(&topic, &payload, misfits),
                Err(reason) => reason,
            }
        };
        self.metrics.last_error.set(&reason);
        let origin = Origin::Source { source: self.intake.source.clone(), topic, is_cut };
        self.open.letters.push(DeadLetter { origin, reason, payload });
    }

    fn accept(&mut self, topic: &str, payload: &[u8], misfits: Misfits) {
        if let Some(reason) = misfits.first {
            self.metrics.misfits.inc_by(misfits.count);
            self.metrics.last_error.set(&reason);
            if self.warnings.allows() {
                warn!(topic, reason, "a value is left out; strict validation would dead-letter its message");
            }
        }
        self.intake.watchers.show_message(&self.intake.source, topic, payload);
        self.scratch.iter().for_each(|batch| self.intake.take(&batch, &self.metrics.source));
    }

    /// Sends what was taken on its way to the disk.
    pub async fn close_group(&mut self) -> anyhow::Result<()> {
        let Group { acks, letters, .. } = std::mem::take(&mut self.open);
        let receipt = self.intake.submit();
        if let Some(DeadLetter { reason, origin, .. }) = letters.first().cloned() {
            let ids = self.dead_letters.add(letters).await?;
            let stored = ids.iter().flatten().count();
            self.metrics.dead_lettered.inc_by(stored as u64);
            self.metrics.dropped_unreadable.inc_by((ids.len() - stored) as u64);
            // The reason can quote the payload, at any length.
            let reason = format!("{reason:.200}");
            match ids.first() {
                _ if !self.warnings.allows() => {}
                Some(Some(id)) => warn!(id, ?origin, reason, "a malformed message is dead-lettered"),
                _ => warn!(
                    ?origin,
                    reason, "a malformed message is dropped: the dead letters are at their max_size"
                ),
            }
        }
        if receipt.is_some() || !acks.is_empty() {
            self.unsynced.push_back((receipt, acks));
        }
        Ok(())
    }

    pub fn has_unsynced(&self) -> bool {
        !self.unsynced.is_empty()
    }

    /// Waits until the oldest group is synced, and returns its acknowledgements. It may be cancelled.
    pub async fn next_acks(&mut self) -> anyhow::Result<Vec<Packet>> {
        let synced = match self.unsynced.front_mut() {
            Some((Some(receipt), _)) => receipt.await,
            _ => Ok(()),
        };
        let (_, acks) = self.unsynced.pop_front().unwrap_or_default();
        synced.map(|()| acks).context("the journal has closed")
    }

    /// A packet id means nothing on another connection. The broker sends those messages again.
    pub fn forget_acks(&mut self) {
        self.open.acks.clear();
        self.unsynced.iter_mut().for_each(|(_, acks)| acks.clear());
    }
}
