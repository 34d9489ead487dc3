//! Puts a source's history through one trigger, slice by slice.

use std::time::SystemTime;

use tokio_util::sync::CancellationToken;

use super::{Backfills, Extent};
use crate::config::{Config, Trigger};
use crate::journal::FrameKind;
use crate::matching::Selection;
use crate::model::{Batches, Micros, Precision, clock_at};
use crate::recovery::rerun::Rerun;
use crate::source::{History, HistoryError, HistoryQuery, QueryLock, Slice, SourceSettings};
use crate::trigger::{Arrival, Definition, Output, Pause, Stage, StageContext, StageDefinition};

/// How far a script's time moves on at the end, so that its idle windows close.
const TIME_AFTER_THE_END: Micros = 86_400_000_000;
/// The bytes at which a further frame begins.
const FRAME_LEN: usize = 256 << 10;

/// Says why a trigger cannot be backfilled, if it cannot.
pub fn why_no_backfill(trigger: &Trigger) -> Option<&'static str> {
    if trigger.is_before {
        Some("a BEFORE trigger sees no database")
    } else if trigger.logic.alert.is_some() {
        Some("history raises no alerts, and this trigger makes nothing else")
    } else {
        None
    }
}

/// Says how a trigger's backfill up to the present differs from a run that had been live all along.
pub fn backfill_caveat(trigger: &Trigger) -> Option<&'static str> {
    let logic = &trigger.logic;
    if logic.script.is_some() {
        Some("the script runs over the history with a state of its own, which the live trigger does not get")
    } else if logic.window.is_some() {
        Some(
            "the windows that are open now are left to the live trigger; if it began within them, backfill again once they have closed",
        )
    } else {
        None
    }
}

/// What a trigger has made of one slice.
#[derive(Default)]
pub struct Outputs {
    /// The outputs, with one item for each frame.
    pub frames: Vec<(FrameKind, Precision, Batches)>,
    /// The points that the logic has failed on, each with the reason.
    pub failed: Vec<(String, Precision, Batches)>,
}

impl Output for Outputs {
    fn output(&mut self, frame_kind: &FrameKind, precision: Precision, batches: &Batches) {
        for batch in batches.iter() {
            self.add(frame_kind, precision, |frame| frame.push(&batch));
        }
    }

    fn dead_letter(&mut self, _: &str, reason: String, precision: Precision, points: &Batches) {
        self.failed.push((reason, precision, points.clone()));
    }
}

impl Outputs {
    /// Has `write` add to the last frame if that is of this kind and has room, and otherwise to a new one.
    fn add(&mut self, kind: &FrameKind, precision: Precision, write: impl FnOnce(&mut Batches)) {
        let fits = |(last_kind, last_precision, batches): &(FrameKind, Precision, Batches)| {
            *last_kind == *kind && *last_precision == precision && batches.as_bytes().len() < FRAME_LEN
        };
        if !self.frames.last().is_some_and(fits) {
            self.frames.push((kind.clone(), precision, Batches::default()));
        }
        if let Some((.., batches)) = self.frames.last_mut() {
            write(batches);
        }
    }

    /// Counts the points, once for each sink that gets them.
    pub fn points(&self) -> u64 {
        let of_frame = |(kind, _, batches): &(FrameKind, _, Batches)| {
            let sinks = if let FrameKind::Output { sinks, .. } = kind { sinks.len() } else { 0 };
            sinks * batches.points()
        };
        self.frames.iter().map(of_frame).sum::<usize>() as u64
    }

    pub fn failed_points(&self) -> u64 {
        self.failed.iter().map(|(.., points)| points.points() as u64).sum()
    }
}

/// A source's history on its way through one trigger.
pub struct BackfillRun {
    history: Box<dyn History>,
    /// The series that `latest` names by their paths, which are read before all else.
    followed: Vec<Box<dyn History>>,
    pub query_lock: QueryLock,
    trigger: Trigger,
    source: SourceSettings,
    /// The columns that the trigger's path matches, and those that the extent's does.
    of_trigger: Selection,
    of_extent: Option<Selection>,
    /// The columns that `latest` names.
    of_latest: Selection,
    /// The trigger's logic, with a state of its own. `None` if the trigger only forwards.
    logic: Option<Rerun>,
    /// The time at which all points count as having arrived. It stands still, so that no timer cuts a window short.
    clock: Micros,
    /// The end of the times that are read, in nanoseconds.
    until: i128,
    stop: CancellationToken,
}

impl BackfillRun {
    /// Creates a run that goes on after `cursor`, without connecting yet.
    pub fn new(
        backfills: &Backfills,
        config: &Config,
        (trigger, source): (&Trigger, &str),
        (extent, cursor): (&Extent, Option<String>),
        stop: &CancellationToken,
    ) -> Result<Self, String> {
        let settings = config.sources.get(source).ok_or("the backfill's source is no longer configured")?;
        let clock = clock_at(SystemTime::now());
        let mut nanos = extent.nanos();
        let mut logic = None;
        if !trigger.only_forwards() {
            let whole = trigger.logic.whole_windows(&nanos);
            let mut windows_from = whole.as_ref().map(|whole| whole.start);
            nanos = whole.unwrap_or(nanos);
            if trigger.analysis.looks_back && extent.from.is_some() {
                // A live trigger would remember a value for this long.
                windows_from = Some(nanos.start);
                nanos.start -= trigger.logic.state.expire_after.0.as_nanos() as i128;
            }
            if !trigger.logic.only_filters() {
                nanos.end = nanos.end.min(Precision::Us.nanos(clock));
            }
            let definition =
                Definition { pause: Pause::Never, mutes_alerts: true, windows_from, ..trigger.logic.clone() };
            let definition = StageDefinition::After { sources: None, trigger: definition.into() };
            let context = StageContext {
                feedback: config.feedback.clone(),
                abort: stop.clone(),
                ..StageContext::default()
            };
            logic = Some(Rerun::new(Stage::new(definition, &context)?, stop));
        }
        let query = HistoryQuery {
            paths: [trigger.selector.path.clone()]
                .into_iter()
                .chain(extent.path.clone().map(Into::into))
                .collect(),
            nanos: nanos.clone(),
            cursor,
            max_slice_len: backfills.storage.journal.max_bulk_len(),
            stop: stop.clone(),
        };
        // A value can be much older than the first point that needs it.
        let followed = trigger.analysis.followed_series.iter().map(|series| {
            let nanos = Extent::default().nanos().start..nanos.end;
            settings.history(HistoryQuery {
                paths: vec![series.clone().into()],
                nanos,
                cursor: None,
                ..query.clone()
            })
        });
        Ok(Self {
            followed: followed.collect::<Result<_, _>>()?,
            history: settings.history(query)?,
            query_lock: backfills.query_locks.of(source),
            of_trigger: Selection::of_kinds([trigger.selector.wanted()]),
            of_extent: extent.path.as_ref().map(|path| Selection::of_kinds([(path, trigger.selector.kinds)])),
            of_latest: Selection::new(&trigger.logic.follows),
            trigger: trigger.clone(),
            source: settings.clone(),
            logic,
            clock,
            until: nanos.end,
            stop: stop.clone(),
        })
    }

    /// Whether the run is for this very trigger and source.
    pub(super) fn is_for(&self, trigger: &Trigger, source: &SourceSettings) -> bool {
        self.trigger.logic == trigger.logic
            && self.trigger.selector == trigger.selector
            && self.source == *source
    }

    /// Whether a new run could go on after this slice, though it lacks this one's state.
    pub(super) fn can_resume_after(&self, slice: &Slice) -> bool {
        (slice.ends_devices && self.trigger.logic.group_by.is_empty()) || self.logic.is_none()
    }

    /// Connects, and lists what is to be read.
    pub fn prepare(&mut self) -> Result<(), HistoryError> {
        self.history.prepare()
    }

    /// Queries the next slice, and passes what the trigger makes of it to `take`, which must be quick. Returns `None`
    /// for a slice of a series that `latest` names, which has no outputs.
    ///
    /// For a trigger that passes points on unchanged, the source's log waits until `take` has returned.
    pub fn step<T>(
        &mut self,
        take: impl FnOnce(&Self, Outputs, Slice) -> T,
    ) -> Result<Option<T>, HistoryError> {
        if self.read_followed()? {
            return Ok(None);
        }
        self.history.prepare()?;
        let query_lock = self.query_lock.clone();
        let mut queried = Batches::default();
        let needs_turn = self.trigger.logic.only_filters();
        let (slice, turn) = query_lock.query(needs_turn, &self.stop, || self.history.read(&mut queried))?;
        query_lock.charge(queried.points() as u64, self.source.max_query_rate());
        let outputs = self.run_trigger(&queried, &slice)?;
        let taken = take(self, outputs, slice);
        drop(turn);
        Ok(Some(taken))
    }

    /// Has the logic keep the next slice of the series that `latest` names by their paths. Returns whether there was
    /// one.
    fn read_followed(&mut self) -> Result<bool, HistoryError> {
        let (Some(logic), Some(history)) = (&mut self.logic, self.followed.last_mut()) else {
            return Ok(false);
        };
        history.prepare()?;
        let mut queried = Batches::default();
        let (slice, _) = self.query_lock.query(false, &self.stop, || history.read(&mut queried))?;
        self.query_lock.charge(queried.points() as u64, self.source.max_query_rate());
        logic.keep_followed(Arrival::new(self.clock, slice.precision), queried.as_bytes());
        logic.check().map_err(HistoryError::lasting)?;
        if slice.cursor.is_none() {
            self.followed.pop();
        }
        Ok(true)
    }

    /// Selects a slice's columns, and forwards them or puts them through the logic.
    fn run_trigger(&mut self, queried: &Batches, slice: &Slice) -> Result<Outputs, HistoryError> {
        let mut outputs = Outputs::default();
        let name = &self.trigger.logic.name;
        let to_sinks =
            FrameKind::Output { trigger: name.clone(), sinks: self.trigger.sinks.clone(), alerts: false };
        let mut input = Batches::default();
        for batch in queried.iter() {
            let of_trigger = self.of_trigger.columns(&batch);
            let of_extent = self.of_extent.as_mut().map(|selection| selection.columns(&batch));
            let is_in_extent =
                |column: &u32| of_extent.as_ref().is_none_or(|chosen| chosen.binary_search(column).is_ok());
            let mut columns = Vec::from_iter(of_trigger.iter().copied().filter(is_in_extent));
            if columns.is_empty() && self.of_latest.columns(&batch).is_empty() {
                continue;
            }
            if self.logic.is_some() {
                // Expressions can read the columns that the trigger's path does not match.
                columns = batch.all_columns();
                columns.retain(|column| is_in_extent(column) || of_trigger.binary_search(column).is_err());
                input.push_columns(&batch, &columns);
            } else {
                outputs.add(&to_sinks, slice.precision, |frame| frame.push_columns(&batch, &columns));
            }
        }
        let Some(logic) = &mut self.logic else { return Ok(outputs) };
        logic.take(Arrival::new(self.clock, slice.precision), input.as_bytes(), &mut outputs);
        if slice.ends_devices || slice.cursor.is_none() {
            logic.end_series(self.until, self.clock, &mut outputs);
        }
        if slice.cursor.is_none() {
            logic.wait_until(self.clock + TIME_AFTER_THE_END, &mut outputs);
        }
        logic.check().map_err(HistoryError::lasting)?;
        Ok(outputs)
    }
}
