//! Turns one message into batches, in bounded memory.
//!
//! A message counts whole or not at all. One whose points are few is decoded at once. Any other is
//! decoded twice: first to check it, and then in parts that go to the journal one after the other.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio_util::sync::CancellationToken;

use super::prepare::{Patience, Preparation, Preparer};
use super::{Arrivals, PrepareError, StreamDefinition};
use crate::codec::payload::{self, Context, Decoded};
use crate::codec::stream::sparkplug::{Command, Delivery, EdgeNodes, KEY_PREFIX};
use crate::codec::stream::{Message, Prepared};
use crate::journal::Checkpoints;
use crate::metrics::{PendingWarnings, Warning};
use crate::model::{Micros, PartitionId, Precision};

/// The most bytes that one message's points may take. Each batch repeats its device, so a small message could
/// otherwise grow without bound.
const MAX_POINTS_LEN: usize = 256 << 20;
/// Arrival times that are this far ahead of the clock are reported.
const NOTABLE_LEAD: Duration = Duration::from_secs(60);

/// The most notes that are kept for finding merged rows. Past this they are all forgotten.
const MAX_NOTES: usize = 100_000;
/// The key of the checkpoint that holds the state of [`Arrivals`].
const ARRIVALS_KEY: &str = "/arrival-times-1";

/// The settings by which a source decodes its messages.
#[derive(Clone)]
pub struct DecoderSettings {
    /// The unit of timestamps that do not state their own.
    pub precision: Precision,
    /// The stream that reads the messages, in place of the usual payload formats.
    pub stream: Option<Arc<StreamDefinition>>,
    /// The setting `max_message_size`, in bytes.
    pub max_len: u64,
}

/// Decodes the messages of one source.
pub struct Decoder {
    settings: DecoderSettings,
    /// `None` without a stream, as the usual payloads need no preparation.
    preparer: Option<Preparer>,
    memory: DecoderMemory,
    /// The lease whose births and arrival times are in use, or the default for a source without leases.
    current: PartitionId,
    /// The births and arrival times of the other leases.
    others: HashMap<PartitionId, (EdgeNodes, Arrivals)>,
}

/// What the rows of earlier messages mean for later ones.
struct DecoderMemory {
    arrivals: Arrivals,
    /// The notes of [`Context::swap_note`].
    notes: HashMap<u64, u64>,
}

/// Receives each part of a message's points.
type TakePart<'a> = &'a mut dyn FnMut(&mut Decoded) -> Result<(), String>;

/// One pass over a message.
struct DecodePass<'a> {
    precision: Precision,
    arrival: Micros,
    /// `None` while the message is only checked.
    memory: Option<&'a mut DecoderMemory>,
    warnings: PendingWarnings,
    take_part: TakePart<'a>,
}

impl Context for DecodePass<'_> {
    fn arrival_time(&mut self, device: &str) -> Option<i64> {
        let Some(memory) = &mut self.memory else { return Some(0) };
        let (timestamp, lead) = memory.arrivals.next(device, self.arrival, self.precision);
        if lead >= NOTABLE_LEAD {
            self.warnings.add(Warning::AheadOfClock, 1, || device.into());
        }
        Some(timestamp)
    }

    fn note_own_time(&mut self, device: &str, timestamp: i64) {
        let seconds = (self.precision.nanos(timestamp) / 1000 - i128::from(self.arrival)) / 1_000_000;
        if looks_like_a_zone_offset(seconds) {
            let hours = seconds as f64 / 3600.0;
            self.warnings.add(Warning::TimeZone, 1, || format!("{device}, which is {hours:+.1} h off"));
        }
    }

    fn swap_note(&mut self, key: u64, value: u64) -> Option<u64> {
        let notes = &mut self.memory.as_mut()?.notes;
        if notes.len() >= MAX_NOTES {
            notes.clear();
        }
        notes.insert(key, value)
    }

    fn note_changed_text(&mut self, device: &str, measurement: &str) {
        self.warnings.add(Warning::TextChanged, 1, || format!("{device}.{measurement}"));
    }

    fn take_part(&mut self, part: &mut Decoded) -> Result<(), String> {
        (self.take_part)(part)?;
        part.clear();
        Ok(())
    }
}

/// Whether a difference in seconds is a time zone's offset, give or take a device's drift and the message's
/// time in transit.
fn looks_like_a_zone_offset(seconds: i128) -> bool {
    const HALF_HOUR: i128 = 1800;
    const TOLERANCE: i128 = 30;
    let shifted = seconds.abs() + TOLERANCE;
    (2..=28).contains(&(shifted / HALF_HOUR)) && shifted % HALF_HOUR <= 2 * TOLERANCE
}

impl Decoder {
    /// Makes a decoder that knows of no earlier message.
    pub fn new(settings: DecoderSettings) -> Self {
        Self::resume(settings, Duration::ZERO, &[])
    }

    /// Makes a decoder that goes on from a source's checkpoints. If the messages' times step back by more than
    /// `max_step_back`, the timestamps of rows follow them. Through a smaller step they keep rising.
    pub fn resume(settings: DecoderSettings, max_step_back: Duration, saved: &[(&str, &[u8])]) -> Self {
        let max_len = usize::try_from(settings.max_len).unwrap_or(usize::MAX);
        let preparer =
            settings.stream.clone().map(|stream| Preparer::new(stream, max_len, saved.iter().copied()));
        let arrivals = saved.iter().find(|(key, _)| *key == ARRIVALS_KEY).map(|(_, checkpoint)| *checkpoint);
        let arrivals = Arrivals::new(max_step_back, arrivals.unwrap_or_default());
        let memory = DecoderMemory { arrivals, notes: HashMap::default() };
        Self { settings, preparer, memory, current: PartitionId::default(), others: HashMap::default() }
    }

    /// Picks a decoder's own checkpoints from those of its source.
    pub fn own_checkpoints<'a>(of_source: impl Iterator<Item = (&'a str, &'a [u8])>) -> Checkpoints {
        let own = of_source.filter(|(key, _)| *key == ARRIVALS_KEY || key.starts_with(KEY_PREFIX));
        own.map(|(key, value)| (key.into(), value.into())).collect()
    }

    /// Begins to keep births and arrival times for a lease, going on from its checkpoints.
    pub(super) fn add_lease(&mut self, lease: PartitionId, saved: &Checkpoints) {
        let entries = saved.iter().map(|(key, value)| (key.as_str(), value.as_slice()));
        let arrivals = Arrivals::new(Duration::ZERO, saved.get(ARRIVALS_KEY).map_or(&[], Vec::as_slice));
        // Only a source that can publish asks for rebirths, and none of those has leases.
        self.others.insert(lease, (EdgeNodes::new(entries, false), arrivals));
    }

    pub(super) fn remove_lease(&mut self, lease: PartitionId) {
        if self.current == lease {
            self.turn_to(PartitionId::default());
        }
        self.others.remove(&lease);
    }

    /// Uses the births and arrival times of this lease from now on. Any other id changes nothing.
    pub(super) fn turn_to(&mut self, lease: PartitionId) {
        if lease == self.current || self.others.is_empty() {
            return;
        }
        let Some((mut edge_nodes, mut arrivals)) = self.others.remove(&lease) else { return };
        if let Some(preparer) = &mut self.preparer {
            std::mem::swap(&mut preparer.edge_nodes, &mut edge_nodes);
        }
        std::mem::swap(&mut self.memory.arrivals, &mut arrivals);
        let previous = std::mem::replace(&mut self.current, lease);
        self.others.insert(previous, (edge_nodes, arrivals));
    }

    /// Whether the checkpoints in use are a lease's, which the journal does not keep.
    pub(super) fn is_at_a_lease(&self) -> bool {
        self.current.is_leased()
    }

    pub fn precision(&self) -> Precision {
        self.settings.precision
    }

    /// Returns how many rows have been given the time of their arrival.
    pub(super) fn times_given(&self) -> u64 {
        self.memory.arrivals.given
    }

    /// Returns the checkpoints that have changed, which must be stored with the points so far.
    pub fn take_unsaved(&mut self) -> Checkpoints {
        let mut unsaved = self.preparer.as_mut().map(|one| one.edge_nodes.take_unsaved()).unwrap_or_default();
        if let Some(checkpoint) = self.memory.arrivals.take_unsaved() {
            unsaved.insert(ARRIVALS_KEY.into(), checkpoint);
        }
        unsaved
    }

    /// Returns the messages that the source should publish.
    pub fn take_commands(&mut self) -> Vec<Command> {
        self.preparer.as_mut().map(|one| one.edge_nodes.take_commands()).unwrap_or_default()
    }

    /// Does the steps that a message needs once, before it is decoded. `warnings` counts even if the
    /// message is refused.
    pub(super) fn prepare(
        &mut self,
        message: &Message<'_>,
        delivery: Delivery,
        patience: Patience<'_>,
        warnings: &mut PendingWarnings,
    ) -> Result<Preparation, PrepareError> {
        match &mut self.preparer {
            Some(preparer) => preparer.prepare(message, delivery, patience, warnings),
            None => Ok(Preparation::Ready(Prepared::default())),
        }
    }

    /// Prepares and decodes a message, for a caller that may block. `take_part` gets nothing unless the whole
    /// message is readable, and `warnings` counts in any case.
    pub fn decode(
        &mut self,
        message: &Message<'_>,
        delivery: Delivery,
        warnings: &mut PendingWarnings,
        take_part: TakePart<'_>,
    ) -> Result<(), PrepareError> {
        let never = CancellationToken::new();
        if let Preparation::Ready(prepared) =
            self.prepare(message, delivery, Patience::Until(&never), warnings)?
        {
            warnings.merge(self.decode_in_parts(message, &prepared, take_part)?);
        }
        Ok(())
    }

    /// Decodes a message at once, replacing what `out` holds. Returns `None` if the message has too many
    /// points, and needs [`Self::decode_in_parts`].
    pub(super) fn decode_small(
        &mut self,
        message: &Message<'_>,
        prepared: &Prepared,
        out: &mut Decoded,
    ) -> Option<Result<PendingWarnings, String>> {
        let mut is_large = false;
        let outcome = self.settings.pass(message, prepared, Some(&mut self.memory), out, &mut |_| {
            is_large = true;
            Err(String::new())
        });
        if is_large { None } else { Some(outcome) }
    }

    /// Checks a message, and then decodes it in parts. `take_part` gets nothing unless the whole message is
    /// readable.
    pub(super) fn decode_in_parts(
        &mut self,
        message: &Message<'_>,
        prepared: &Prepared,
        take_part: TakePart<'_>,
    ) -> Result<PendingWarnings, String> {
        let mut part = Decoded::default();
        let mut len = 0;
        self.settings.pass(message, prepared, None, &mut part, &mut |part| {
            len += part.batches().as_bytes().len();
            if len > MAX_POINTS_LEN {
                return Err(format!(
                    "a message's points may take at most {} MiB; send smaller messages",
                    MAX_POINTS_LEN >> 20
                ));
            }
            Ok(())
        })?;
        let warnings = self.settings.pass(message, prepared, Some(&mut self.memory), &mut part, take_part)?;
        take_part(&mut part)?;
        Ok(warnings)
    }
}

impl DecoderSettings {
    /// Decodes the message once. Full parts go to `take_part`, and the rest stays in `out`.
    fn pass(
        &self,
        message: &Message<'_>,
        prepared: &Prepared,
        memory: Option<&mut DecoderMemory>,
        out: &mut Decoded,
        take_part: TakePart<'_>,
    ) -> Result<PendingWarnings, String> {
        let warnings = PendingWarnings::default();
        let mut pass =
            DecodePass { precision: self.precision, arrival: message.arrival, memory, warnings, take_part };
        out.clear();
        match &self.stream {
            Some(stream) => {
                let of_rows = stream.points(message, prepared, out, &mut pass)?;
                pass.warnings.merge(of_rows);
            }
            None => payload::decode_with(message.payload, out, &mut pass)?,
        }
        Ok(pass.warnings)
    }
}
