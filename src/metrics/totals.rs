//! Sums up the series of each source, trigger or sink.

use std::collections::BTreeMap;

use jiff::Timestamp;
use prometheus::{Gauge, IntCounter, IntGauge};

use super::{Health, LastError, Metrics, Mirrored, Occurrences, Warnings};

/// The sums over all series of one source, trigger or sink.
#[derive(Debug, Clone, Default)]
pub struct Totals {
    pub health: Health,
    /// Points that were read from a source.
    pub read: u64,
    /// Those of them that a trigger needed.
    pub journalled: u64,
    /// Points that a trigger's logic took.
    pub taken: u64,
    /// Points that were matched, for the route that has most.
    pub matched: u64,
    pub delivered: u64,
    /// The points or windows that a trigger's logic left out, by the reasons that have any.
    pub skipped: BTreeMap<String, u64>,
    pub alerts_firing: u64,
    /// The failures of a trigger's script that have left no dead letter.
    pub script_errors: u64,
    /// The gaps that were counted since the start, by the reasons that have any.
    pub gaps: BTreeMap<String, u64>,
    /// For a source that stores its gaps, those that are not healed.
    pub open_gaps: Option<u64>,
    /// Points that left the journal before they were delivered, or read by a trigger's logic.
    pub dropped: u64,
    /// The lag of the route that is furthest behind.
    pub lag_seconds: f64,
    /// How long the oldest send that is under way has waited.
    pub unanswered_seconds: f64,
    pub last_error: Option<(Timestamp, String)>,
    pub warnings: Vec<Occurrences>,
}

impl Metrics {
    /// Returns the totals for each value of a label. Unlike asking for a series, this creates none.
    pub fn totals(&self, label: &str) -> BTreeMap<String, Totals> {
        let mut all = BTreeMap::<String, Totals>::new();
        self.each(|labels, name, value| {
            let Some(owner) = labels.get(label) else { return };
            let totals = all.entry(owner.clone()).or_default();
            let count = value.downcast_ref().map_or(0, IntCounter::get);
            let seconds = value.downcast_ref().map_or(0.0, Gauge::get);
            let with_reason =
                || labels.get("reason").filter(|_| count > 0).map(|reason| (reason.clone(), count));
            match name {
                "source_up" | "sink_up" => {
                    totals.health = value.downcast_ref().map(Mirrored::get).unwrap_or_default();
                }
                "points_in_total" => totals.read += count,
                "trigger_points_in_total" => totals.taken += count,
                "points_matched_total" => totals.matched = totals.matched.max(count),
                "points_delivered_total" => totals.delivered += count,
                "points_journalled_total" => totals.journalled += count,
                "trigger_script_errors_total" => totals.script_errors += count,
                "trigger_skipped_total" => totals.skipped.extend(with_reason()),
                "trigger_alerts_firing" => {
                    totals.alerts_firing = value.downcast_ref().map_or(0, IntGauge::get) as u64;
                }
                "gaps_total" => totals.gaps.extend(with_reason()),
                "gaps_open" => {
                    totals.open_gaps = value.downcast_ref().map(|gauge| IntGauge::get(gauge) as u64);
                }
                "points_dropped_total" | "trigger_points_dropped_total" => totals.dropped += count,
                "lag_seconds" => totals.lag_seconds = totals.lag_seconds.max(seconds),
                "unanswered_seconds" => totals.unanswered_seconds = totals.unanswered_seconds.max(seconds),
                // The series without a name is the last error.
                "" => totals.last_error = value.downcast_ref().and_then(LastError::dated),
                _ => {
                    if let Some(warnings) = value.downcast_ref::<Warnings>() {
                        totals.warnings.extend(warnings.all());
                    }
                }
            }
        });
        all
    }
}
