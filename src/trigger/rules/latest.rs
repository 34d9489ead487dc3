//! Keeps the last values that `latest` names, and has alerts judged anew when one changes.
//!
//! A followed series has a row of its own in the state table, with its value as the row's `previous`.

use std::collections::{BTreeMap, BTreeSet};

use super::alerts::AlertRow;
use super::history::History;
use super::input::InputSeries;
use super::program::{LATEST_PREFIX, Program, subject_of};
use super::series::SeriesState;
use super::step::Evaluation;
use crate::expression::{Followed, Latest, Reading, Scope, is_nan};
use crate::model::{Batch, Column, Kind, path};
use crate::trigger::Arrival;
use crate::trigger::table::{Place, StateTable};

type Table = StateTable<SeriesState>;

fn key_of(followed: &Followed, device: &str) -> String {
    match followed {
        Followed::Sibling(name) => [LATEST_PREFIX, device, ".", name].concat(),
        Followed::Series(series) => [LATEST_PREFIX, series].concat(),
    }
}

/// Returns the value that the row of a followed series holds.
fn stored(table: &mut Table, place: Place) -> Option<Latest> {
    let (_, row) = table.get(place)?;
    Some(Latest { nanos: row.latest?, value: row.earlier.as_ref()?.previous.as_ref()?.value.clone() })
}

/// Returns the values that `latest` names for a series of this device.
pub fn values_for(device: &str, program: &Program, table: &mut Table) -> Vec<Option<Latest>> {
    let value = |followed| stored(table, table.find(&key_of(followed, device))?);
    program.needs.followed.iter().map(value).collect()
}

/// How far a change of the followed values reaches.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Device,
    Everywhere,
}

/// The followed values while one batch is evaluated.
pub struct Following<'a> {
    device: &'a str,
    /// For each followed series, its column if the batch has it.
    columns: Vec<Option<Column<'a>>>,
    pub values: Vec<Option<Latest>>,
}

impl<'a> Following<'a> {
    pub fn new(batch: &Batch<'a>, program: &Program, table: &mut Table) -> Self {
        let device = batch.device();
        let column = |followed: &Followed| {
            let name = match followed {
                Followed::Sibling(name) => name.as_str(),
                Followed::Series(series) => {
                    Some(path::split_last(series)).filter(|(own, _)| *own == device)?.1
                }
            };
            batch.column(name).filter(|column| column.kind == Kind::Value)
        };
        let columns = program.needs.followed.iter().map(column).collect();
        Self { device, columns, values: values_for(device, program, table) }
    }

    /// Takes the values of one row of the batch, unless they are older than the known ones. Returns how far that
    /// reaches, if a value has changed. A value from the future does not make later ones look old.
    #[inline]
    pub fn advance(&mut self, row: usize, nanos: i128, arrival: Arrival, program: &Program) -> Option<Reach> {
        let mut reach = None;
        for ((column, known), followed) in
            self.columns.iter().zip(&mut self.values).zip(&program.needs.followed)
        {
            let Some(value) = column.and_then(|column| column.get(row)).filter(|value| !is_nan(value)) else {
                continue;
            };
            if known
                .as_ref()
                .is_some_and(|known| known.nanos > nanos && arrival.at_most_now(known.nanos) == known.nanos)
            {
                continue;
            }
            if known.as_ref().is_none_or(|known| known.value != value) {
                let is_sibling = matches!(followed, Followed::Sibling(_));
                reach = reach.max(Some(if is_sibling { Reach::Device } else { Reach::Everywhere }));
            }
            *known = Some(Latest { nanos, value: value.owned() });
        }
        reach
    }

    /// Gives a backfill the batch's points of the series that `latest` names by their paths.
    pub fn keep_history(
        &self,
        batch: &Batch<'_>,
        arrival: Arrival,
        program: &Program,
        history: &mut History,
    ) {
        for (index, (column, followed)) in self.columns.iter().zip(&program.needs.followed).enumerate() {
            let (Some(column), Followed::Series(_)) = (column, followed) else { continue };
            for (row, timestamp) in batch.times().enumerate() {
                if let Some(value) = column.get(row).filter(|value| !is_nan(value)) {
                    history.add_followed(
                        index,
                        Latest { nanos: arrival.precision.nanos(timestamp), value: value.owned() },
                    );
                }
            }
        }
    }

    /// Writes the values to the table. That counts as a use, so a value that seldom changes does not expire.
    pub fn store(&self, program: &Program, table: &mut Table, arrival: Arrival) {
        for (followed, latest) in program.needs.followed.iter().zip(&self.values) {
            let Some(Latest { nanos, value }) = latest else { continue };
            let place = table.touch(&key_of(followed, self.device), arrival);
            if let Some((_, row)) = table.get(place) {
                row.latest = Some(*nanos);
                let reading = Reading { timestamp: arrival.precision.of_nanos(*nanos), value: value.clone() };
                row.earlier.get_or_insert_default().previous = Some(reading);
            }
            table.settle(place);
        }
    }
}

/// The keys of the rows whose alerts depend on `latest`, by device. Some of the rows may be gone.
#[derive(Default)]
pub struct Dependents {
    by_device: BTreeMap<String, BTreeSet<String>>,
    len: usize,
}

impl Dependents {
    /// Adds the key of a row. Once most keys are those of rows that are gone, drops those keys.
    pub fn add(&mut self, place: Place, table: &mut Table) {
        let Some((key, row)) = table.get(place) else { return };
        let subject = row.subject(key);
        let (device, _) = subject_of(&subject);
        if self.by_device.get(device).is_some_and(|keys| keys.contains(key)) {
            return;
        }
        self.by_device.entry(device.into()).or_default().insert(key.into());
        self.len += 1;
        if self.len > 2 * table.len() + 64 {
            self.by_device.retain(|_, keys| {
                keys.retain(|key| table.find(key).is_some());
                !keys.is_empty()
            });
            self.len = self.by_device.values().map(BTreeSet::len).sum();
        }
    }

    /// Returns the rows that a change at this device reaches, in the order of their keys.
    pub fn reached(&self, reach: Reach, device: &str, table: &Table) -> Vec<Place> {
        let keys = match reach {
            Reach::Device => BTreeSet::from_iter(self.by_device.get(device).into_iter().flatten()),
            Reach::Everywhere => self.by_device.values().flatten().collect(),
        };
        keys.into_iter().filter_map(|key| table.find(key)).collect()
    }
}

impl Evaluation<'_> {
    /// Judges a row's alert by its last point or window and the present values of `latest`, which have changed at
    /// the time `nanos`.
    pub fn judge_anew(&mut self, place: Place, nanos: i128, table: &mut Table) {
        let program = self.program;
        let is_foreign = table.is_foreign(place) == Some(true);
        let Some((key, row)) = table.get(place).filter(|_| !is_foreign) else { return };
        let Some(judged) = row.notes.as_ref().and_then(|notes| notes.judged.clone()) else { return };
        let subject = row.subject(key);
        let precision = row.precision;
        let (device, measurement) = subject_of(&subject);
        let input_series = InputSeries::new(device, measurement, program);
        let latest = values_for(device, program, table);
        let alert_place = match &input_series.group {
            Some(group) => table.find(&group.key),
            None => Some(place),
        };
        let Some(place) = alert_place else { return };
        let Some((_, SeriesState { alert, notes, .. })) = table.get(place) else { return };
        let scope = Scope {
            // A followed series with a fast clock must not shorten the alert's `for`.
            timestamp: judged.timestamp.max(precision.of_nanos(self.arrival.at_most_now(nanos))),
            previous: judged.earlier.previous.as_ref(),
            kept: judged.earlier.kept.as_ref(),
            precision,
            value: judged.value.as_ref(),
            aggregates: &judged.aggregates,
            latest: &latest,
            ..input_series.scope()
        };
        let batch_arrival = self.arrival;
        self.arrival.precision = precision;
        self.about(&input_series, Some(scope.timestamp), |evaluation| {
            if let Err(fault) = evaluation.judge(&input_series, &scope, Some(AlertRow { alert, notes })) {
                evaluation.mismatch(fault, &Scope { value: None, ..scope });
            }
        });
        self.arrival = batch_arrival;
        table.settle(place);
    }
}
