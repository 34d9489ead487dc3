//! Takes messages in, and says when each may be acknowledged.

use std::collections::VecDeque;

use anyhow::Context;
use bytes::Bytes;
use tracing::warn;

use super::Decoder;
use crate::journal::Receipt;
use crate::metrics::BrokerMetrics;
use crate::model::payload::Decoded;
use crate::model::{Micros, Share};
use crate::source::Intake;
use crate::store::{DeadLetter, DeadLetters, Origin};
use crate::stream::Misfits;
use crate::throttle::Throttle;

/// These bound a group whose messages add little or nothing to the frame.
const MAX_GROUP_MESSAGES: usize = 4096;
const MAX_GROUP_BYTES: usize = 4 << 20;
/// So much of an oversized message is kept as its dead letter.
const OVERSIZED_SAMPLE_LEN: usize = 64 << 10;

pub struct Incoming<'a> {
    pub topic: &'a str,
    pub payload: &'a [u8],
    /// For a stream whose rows have none.
    pub time: Micros,
    pub share: Share,
}

/// Messages that go into one frame, and are acknowledged together.
#[derive(Default)]
struct Group {
    letters: Vec<DeadLetter>,
    messages: usize,
    bytes: usize,
}

pub struct Inbox<Ack> {
    pub intake: Intake,
    pub metrics: BrokerMetrics,
    dead_letters: DeadLetters,
    decoder: Decoder,
    scratch: Decoded,
    open: Group,
    open_acks: Vec<Ack>,
    /// Oldest first, so that acknowledgements leave in arrival order.
    unsynced: VecDeque<(Option<Receipt>, Vec<Ack>)>,
    warnings: Throttle,
}

impl<Ack> Inbox<Ack> {
    pub fn new(decoder: Decoder, intake: Intake, dead_letters: DeadLetters, metrics: BrokerMetrics) -> Self {
        let (scratch, open, open_acks, unsynced, warnings) = Default::default();
        Self { intake, metrics, dead_letters, decoder, scratch, open, open_acks, unsynced, warnings }
    }

    pub fn has_room(&self) -> bool {
        self.unsynced.len() < Intake::MAX_OPEN_RECEIPTS
    }

    pub fn is_group_full(&self) -> bool {
        self.intake.is_full()
            || self.open.messages >= MAX_GROUP_MESSAGES
            || self.open.bytes >= MAX_GROUP_BYTES
    }

    /// Those of the group that is being taken.
    pub fn acks(&mut self) -> &mut Vec<Ack> {
        &mut self.open_acks
    }

    /// For a message that is acknowledged unread.
    pub fn count(&mut self, payload: &[u8]) {
        self.metrics.messages_in.inc();
        self.open.messages += 1;
        self.open.bytes += payload.len();
    }

    pub fn take(&mut self, message: Incoming<'_>) {
        let Incoming { topic, mut payload, time, .. } = message;
        self.count(payload);
        if payload.is_empty() {
            return self.metrics.dropped_empty.inc();
        }
        self.scratch.clear();
        let is_oversized = payload.len() as u64 > self.decoder.max_len;
        let is_cut = is_oversized && payload.len() > OVERSIZED_SAMPLE_LEN;
        let reason = if is_oversized {
            let kept = if is_cut { "; only the start is kept" } else { "" };
            let reason = format!("{} bytes are more than max_message_size{kept}", payload.len());
            payload = payload.get(..OVERSIZED_SAMPLE_LEN).unwrap_or(payload);
            reason
        } else {
            match self.decoder.decode(payload, time, &mut self.scratch) {
                Ok(misfits) => return self.accept(message, misfits),
                Err(reason) => reason,
            }
        };
        self.metrics.source.last_error.set(&reason);
        let origin = Origin::Source { source: self.intake.source.clone(), topic: topic.into(), is_cut };
        self.open.letters.push(DeadLetter { origin, reason, payload: Bytes::copy_from_slice(payload) });
    }

    fn accept(&mut self, Incoming { topic, payload, share, .. }: Incoming<'_>, misfits: Misfits) {
        if let Some(reason) = misfits.first {
            self.metrics.misfits.inc_by(misfits.count);
            self.metrics.source.last_error.set(&reason);
            if self.warnings.allows() {
                warn!(topic, reason, "a value is left out; strict validation would dead-letter its message");
            }
        }
        self.intake.watchers.show_message(&self.intake.source, topic, payload);
        self.intake.take_decoded(&mut self.scratch, self.decoder.precision, share, &self.metrics.source);
    }

    /// Sends what was taken on its way to the disk.
    pub async fn close_group(&mut self) -> anyhow::Result<()> {
        let (Group { letters, .. }, acks) =
            (std::mem::take(&mut self.open), std::mem::take(&mut self.open_acks));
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
    pub async fn next_acks(&mut self) -> anyhow::Result<Vec<Ack>> {
        let synced = match self.unsynced.front_mut() {
            Some((Some(receipt), _)) => receipt.await,
            _ => Ok(()),
        };
        let (_, acks) = self.unsynced.pop_front().unwrap_or_default();
        synced.map(|()| acks).context("the journal has closed")
    }

    /// The others are never given, so the broker sends their messages again.
    pub fn retain_acks(&mut self, is_kept: impl Fn(&Ack) -> bool) {
        self.open_acks.retain(&is_kept);
        self.unsynced.iter_mut().for_each(|(_, acks)| acks.retain(&is_kept));
    }
}
