//! Gathers what a source reads into journal frames, less the columns that nothing needs.

use std::time::SystemTime;

use tokio::sync::watch;

use super::{Hearing, Watchers};
use crate::journal::{Draft, Journal, Marks, Receipt};
use crate::metrics::SourceMetrics;
use crate::model::{Audience, Batch, Batches, Pattern, Precision, Selection};

const FRAME_LEN: usize = 256 << 10;

/// What the triggers want of a source at present.
#[derive(Debug, Default)]
pub struct Demand {
    pub paths: Vec<Pattern>,
    pub audience: Audience,
}

pub struct Intake {
    pub source: String,
    journal: Journal,
    demand: watch::Receiver<Demand>,
    needed: Selection,
    pub watchers: Watchers,
    pub precision: Precision,
    pub hearing: Hearing,
    audience: Audience,
    batches: Batches,
    marks: Marks,
    /// When the first of `batches` was taken.
    received: SystemTime,
}

impl Intake {
    /// How many frames a source may have on their way to the disk. It bounds memory.
    pub const MAX_OPEN_RECEIPTS: usize = 8;

    pub fn new(
        source: &str,
        journal: Journal,
        mut demand: watch::Receiver<Demand>,
        hearing: Hearing,
        watchers: Watchers,
    ) -> Self {
        demand.mark_changed();
        Self {
            hearing,
            watchers,
            demand,
            audience: Audience::default(),
            source: source.into(),
            journal,
            needed: Selection::new([]),
            precision: Precision::default(),
            batches: Batches::default(),
            marks: Marks::new(),
            received: SystemTime::UNIX_EPOCH,
        }
    }

    pub fn take(&mut self, batch: &Batch<'_>, metrics: &SourceMetrics) {
        if self.demand.has_changed().unwrap_or(false) {
            let Demand { paths, audience } = &*self.demand.borrow_and_update();
            (self.needed, self.audience) = (Selection::new(paths), audience.clone());
        }
        self.watchers.show_batch(&self.source, batch);
        let needed = self.needed.columns(batch);
        let (mut columns, mut points, mut kept) = (0, 0, 0);
        let mut upcoming = needed.iter().peekable();
        for column in batch.columns() {
            points += column.points() as u64;
            kept += upcoming.next_if_eq(&&columns).map_or(0, |_| column.points() as u64);
            columns += 1;
        }
        metrics.points_in.inc_by(points);
        metrics.journalled.inc_by(kept);
        metrics.unmatched.inc_by(points - kept);
        if kept == 0 {
            return;
        }
        if self.batches.is_empty() {
            self.received = SystemTime::now();
        }
        if needed.len() == columns as usize {
            return self.batches.push(batch);
        }
        let chosen = (0..).zip(batch.columns()).filter(|(index, _)| needed.binary_search(index).is_ok());
        let names = chosen.clone().map(|(_, column)| column.name());
        let mut writer = self.batches.begin(batch.device(), names, batch.times());
        chosen.for_each(|(_, column)| writer.copy(&column));
    }

    /// Records where the source would resume once all that was taken so far is in the journal.
    pub fn mark(&mut self, key: &str, value: Vec<u8>) {
        self.marks.insert(format!("{}\0{key}", self.source), value);
    }

    /// This source's marks among all that the journal holds, by the keys given to [`Self::mark`].
    pub fn own_marks<'a>(&self, all: &'a Marks) -> impl Iterator<Item = (&'a str, &'a [u8])> + use<'a> {
        let prefix = format!("{}\0", self.source);
        all.iter().filter_map(move |(key, value)| Some((key.strip_prefix(&prefix)?, value.as_slice())))
    }

    pub fn has_points(&self) -> bool {
        !self.batches.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.batches.as_bytes().len() >= FRAME_LEN
    }

    /// The same as [`Self::MAX_OPEN_RECEIPTS`], but fewer if a large batch has made this frame large.
    pub fn max_open_receipts(&self) -> usize {
        (Self::MAX_OPEN_RECEIPTS * FRAME_LEN).div_ceil(self.batches.as_bytes().len().max(FRAME_LEN))
    }

    /// Appends the points and marks as one frame, if there are any.
    pub fn submit(&mut self) -> Option<Receipt> {
        if self.batches.is_empty() && self.marks.is_empty() {
            return None;
        }
        let received = if self.has_points() { self.received } else { SystemTime::now() };
        let draft = Draft::new(
            &self.source,
            &self.audience,
            self.precision,
            received,
            std::mem::take(&mut self.marks),
            &self.batches,
        );
        self.batches.clear();
        Some(self.journal.append(draft))
    }
}
