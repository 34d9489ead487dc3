//! What one message holds.

use crate::model::{Batch, Batches, PointWriter, Precision};

/// It is kept from message to message to save allocations.
#[derive(Debug, Default)]
pub struct Decoded {
    pub(super) writer: PointWriter,
    /// Where in the batches each stated unit begins, or `None` for that of the source.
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

    /// For what is added from now on.
    #[inline]
    pub(super) fn set_precision(&mut self, precision: Option<Precision>) {
        if precision != self.units.last().and_then(|(_, last)| *last) {
            let start = self.batches().as_bytes().len();
            self.units.push((start, precision));
        }
    }

    /// Each batch with its timestamps' unit.
    pub fn each(&mut self, default: Precision) -> impl Iterator<Item = (Batch<'_>, Precision)> {
        let (mut units, mut unit, mut at) = (self.units.iter().peekable(), None, 0);
        self.writer.batches().iter().map(move |batch| {
            while let Some((_, next)) = units.next_if(|(start, _)| *start <= at) {
                unit = *next;
            }
            at += batch.encoded_len();
            (batch, unit.unwrap_or(default))
        })
    }
}
