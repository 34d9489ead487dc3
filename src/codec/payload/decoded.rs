//! The output of a decoder, and the context that a decoder gets from its caller.

use super::row::RowMemory;
use crate::model::{Batch, Batches, PointWriter, Precision};

/// A decoder offers its output to the [`Context`] whenever it has this many bytes.
const PART_LEN: usize = 512 << 10;

/// The services that a decoder needs from its caller.
pub trait Context {
    /// Returns the timestamp for a device's next row, if that row has none. `None` refuses such rows.
    fn arrival_time(&mut self, device: &str) -> Option<i64>;

    /// Reports the timestamp that a stream's row carried itself.
    fn note_own_time(&mut self, _device: &str, _timestamp: i64) {}

    /// Notes a value under a key, and returns the one that was last noted there, if that is remembered. By this
    /// a stream finds rows that merge with earlier ones.
    fn swap_note(&mut self, _key: u64, _value: u64) -> Option<u64> {
        None
    }

    /// Reports a text that was dropped or has lost its quotes, because IoTDB reads it so.
    fn note_changed_text(&mut self, _device: &str, _measurement: &str) {}

    /// Offers the batches decoded so far. The context may take and clear them, so that a large message needs
    /// little memory.
    fn take_part(&mut self, part: &mut Decoded) -> Result<(), String>;
}

/// A context that keeps a message's points together, and refuses rows without a timestamp.
pub struct WholeMessage;

impl Context for WholeMessage {
    fn arrival_time(&mut self, _: &str) -> Option<i64> {
        None
    }

    fn take_part(&mut self, _: &mut Decoded) -> Result<(), String> {
        Ok(())
    }
}

/// The batches of one message, with the units of their timestamps. Callers keep it from message to message to
/// save allocations.
#[derive(Debug, Default)]
pub struct Decoded {
    pub(super) writer: PointWriter,
    pub(super) rows: RowMemory,
    /// The byte offset in the batches at which each unit begins. `None` stands for the source's unit.
    units: Vec<(usize, Option<Precision>)>,
}

impl Decoded {
    pub fn clear(&mut self) {
        self.batches().clear();
        self.units.clear();
    }

    pub fn batches(&mut self) -> &mut Batches {
        self.writer.batches()
    }

    /// Offers the output to `context`, if it has reached [`PART_LEN`]. A decoder calls this between batches.
    #[inline]
    pub fn offer_part(&mut self, context: &mut dyn Context) -> Result<(), String> {
        if self.writer.len() < PART_LEN { Ok(()) } else { context.take_part(self) }
    }

    /// Sets the unit of the timestamps that are added from now on. `None` stands for the source's unit.
    #[inline]
    pub(super) fn set_precision(&mut self, precision: Option<Precision>) {
        if precision != self.units.last().and_then(|(_, last)| *last) {
            let start = self.batches().as_bytes().len();
            self.units.push((start, precision));
        }
    }

    /// Iterates over the batches, each with its timestamps' unit, or with `default` where the message states
    /// none.
    pub fn each(&mut self, default: Precision) -> impl Iterator<Item = (Batch<'_>, Precision)> {
        let mut units = self.units.iter().peekable();
        let mut unit = None;
        let mut at = 0;
        self.writer.batches().iter().map(move |batch| {
            while let Some((_, next)) = units.next_if(|(start, _)| *start <= at) {
                unit = *next;
            }
            at += batch.encoded_len();
            (batch, unit.unwrap_or(default))
        })
    }
}
