//! The metrics of triggers and of their stages.

use std::sync::Arc;

use parking_lot::Mutex;
use prometheus::{IntCounter, IntGauge};

use super::{LastError, Merges, Metrics, Mirrored, Warnings};
use crate::trace::Tracer;

/// Why a trigger's logic left out a point or a window.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Skip {
    Where,
    Having,
    Null,
    Mismatch,
    Late,
    Future,
    Dropped,
    Replaced,
}

impl Skip {
    /// The values of the `reason` label, in the order of the variants.
    pub const ALL: [&str; 8] =
        ["where", "having", "null", "mismatch", "late", "future", "dropped", "replaced"];

    /// Says why, for a trace, and names the setting that has decided.
    pub fn explanation(self) -> (&'static str, Option<&'static str>) {
        match self {
            Self::Where => ("`where` is not true for the point", Some("where")),
            Self::Having => ("`having` is not true for the window", Some("having")),
            Self::Null => ("`select` gives NULL", Some("select")),
            Self::Mismatch => ("a value is of the wrong kind for an expression", None),
            Self::Late => ("the point is out of order, or repeats a timestamp", None),
            Self::Future => ("the point is more than max_ahead in the future", Some("max_ahead")),
            Self::Dropped => ("the script has dropped the point", None),
            Self::Replaced => {
                ("the window has a point with this timestamp already, and counts only the newer", None)
            }
        }
    }
}

/// The metrics of a trigger that has logic.
#[derive(Clone)]
pub struct TriggerMetrics {
    pub points_in: IntCounter,
    pub points_out: IntCounter,
    pub windows: IntCounter,
    /// The skipped points or windows, indexed by [`Skip`].
    pub skipped: [IntCounter; Skip::ALL.len()],
    pub dead_lettered: IntCounter,
    pub script_errors: IntCounter,
    pub alerts_firing: IntGauge,
    pub state_entries: IntGauge,
    pub state_size: IntGauge,
    /// Entries of state that were forgotten because of `state.max_size`.
    pub evicted_for_room: IntCounter,
    pub expired: IntCounter,
    /// How many instances of the trigger's stage are set aside.
    pub set_aside: Mirrored<u32>,
    /// Notices a group whose series come from several partitions, each of which can have a state of its own.
    pub group_partitions: Arc<Mutex<Merges>>,
    pub warnings: Warnings,
    pub last_error: LastError,
    pub tracer: Tracer,
}

impl TriggerMetrics {
    /// Returns all counters, in a fixed order.
    pub fn counters(&self) -> impl Iterator<Item = &IntCounter> {
        let Self {
            points_in,
            points_out,
            windows,
            dead_lettered,
            script_errors,
            evicted_for_room,
            expired,
            ..
        } = self;
        [points_in, points_out, windows, dead_lettered, script_errors, evicted_for_room, expired]
            .into_iter()
            .chain(&self.skipped)
    }

    /// Returns the gauges of the state and of the alerts, in a fixed order.
    pub fn gauges(&self) -> [&IntGauge; 3] {
        [&self.state_entries, &self.state_size, &self.alerts_firing]
    }
}

impl Default for TriggerMetrics {
    fn default() -> Self {
        Metrics::default().trigger("")
    }
}

/// The metrics of a stage's own position in the journal.
#[derive(Clone)]
pub struct StageMetrics {
    /// Journal bytes that the stage has yet to read.
    pub lag: IntGauge,
    pub dropped_journal_full: IntCounter,
}

impl Metrics {
    /// Returns a trigger's last error.
    pub fn last_error_of(&self, trigger: &str) -> LastError {
        self.labelled(&[("trigger", trigger)]).last_error()
    }

    /// Returns whether `stop_if_exception` has halted a trigger, as a shared state.
    pub fn trigger_halted(&self, name: &str) -> Mirrored<bool> {
        self.labelled(&[("trigger", name)])
            .mirrored("trigger_halted", "1 once stop_if_exception has halted it.")
    }

    /// Returns how many instances of a trigger's stage are set aside, as a shared state.
    pub fn trigger_set_aside(&self, name: &str) -> Mirrored<u32> {
        self.labelled(&[("trigger", name)]).mirrored(
            "trigger_set_aside",
            "1 while its state cannot be restored, or its script cannot be run.",
        )
    }

    pub fn trigger(&self, name: &str) -> TriggerMetrics {
        let trigger = self.labelled(&[("trigger", name)]);
        let evictions = |reason| {
            trigger.reason(reason).counter("trigger_evictions_total", "Entries of state that were forgotten.")
        };
        TriggerMetrics {
            points_in: trigger.counter("trigger_points_in_total", "Points that a trigger's logic took."),
            points_out: trigger.counter("trigger_points_out_total", "Points that a trigger's logic put out."),
            windows: trigger.counter("trigger_windows_total", "Windows that were closed."),
            skipped: Skip::ALL.map(|reason| {
                trigger
                    .reason(reason)
                    .counter("trigger_skipped_total", "Points or windows that a trigger's logic left out.")
            }),
            dead_lettered: trigger
                .counter("trigger_dead_lettered_total", "Points that a trigger's logic failed on."),
            script_errors: trigger.counter(
                "trigger_script_errors_total",
                "Failures of a script that had no point to dead-letter.",
            ),
            alerts_firing: trigger.gauge("trigger_alerts_firing", "Alerts that are firing."),
            state_entries: trigger
                .gauge("trigger_state_entries", "Series, devices and alerts in a trigger's state."),
            state_size: trigger.gauge("trigger_state_bytes", "Their size, as state.max_size counts it."),
            evicted_for_room: evictions("max_size"),
            expired: evictions("expired"),
            set_aside: self.trigger_set_aside(name),
            group_partitions: Arc::default(),
            warnings: self.warnings("trigger", name),
            last_error: trigger.last_error(),
            tracer: self.tracer.clone(),
        }
    }

    pub fn stage(&self, name: &str) -> StageMetrics {
        let stage = self.labelled(&[("trigger", name)]);
        StageMetrics {
            lag: stage.gauge("trigger_lag_bytes", "Journal bytes that a trigger's logic has yet to read."),
            dropped_journal_full: stage.reason("journal_full").counter(
                "trigger_points_dropped_total",
                "Points that left the journal before a trigger's logic read them.",
            ),
        }
    }
}
