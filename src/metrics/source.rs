//! The metrics that several types of source share.
//!
//! A type of source defines any further metrics in its own folder, with [`Metrics::labelled`].

use prometheus::{IntCounter, IntGauge};

use super::{Health, Labelled, LastError, Metrics, Mirrored, Warnings};
use crate::trace::Tracer;

/// The metrics that every source has.
#[derive(Clone)]
pub struct SourceMetrics {
    pub health: Mirrored<Health>,
    pub points_in: IntCounter,
    /// Points that were handed to the journal.
    pub journalled: IntCounter,
    /// Points that were left out of the journal because nothing needs them.
    pub unmatched: IntCounter,
    pub deletes: IntCounter,
    /// Deletes that the source's `store` cannot apply.
    pub deletes_dropped: IntCounter,
    pub warnings: Warnings,
    pub last_error: LastError,
    pub tracer: Tracer,
}

/// The metrics of a source that reads messages from a broker.
#[derive(Clone)]
pub struct BrokerMetrics {
    pub source: SourceMetrics,
    pub messages_in: IntCounter,
    pub dead_lettered: IntCounter,
    pub dropped_retained: IntCounter,
    pub dropped_empty: IntCounter,
    /// Sparkplug's commands and states of hosts, which have no readings.
    pub dropped_no_data: IntCounter,
    /// Malformed messages that were dropped because the dead letters are full.
    pub dropped_unreadable: IntCounter,
    pub sessions_lost: IntCounter,
    /// Holes in the sequence numbers of Sparkplug's edge nodes.
    pub sequence_gaps: IntCounter,
    /// Values that a lenient stream left out, as they do not fit their type.
    pub misfits: IntCounter,
}

impl Metrics {
    pub fn source(&self, name: &str) -> SourceMetrics {
        let source = self.labelled(&[("source", name)]);
        SourceMetrics {
            health: source.mirrored("source_up", "1 while the source can be read."),
            points_in: source.counter("points_in_total", "Points read from a source."),
            journalled: source.counter("points_journalled_total", "Points handed to the journal."),
            unmatched: source.filtered("unmatched"),
            deletes: source.counter("deletes_in_total", "Deletes read from a source."),
            deletes_dropped: source
                .reason("store_cannot_delete")
                .counter("deletes_dropped_total", "Deletes that were read and will never be applied."),
            warnings: self.warnings("source", name),
            last_error: source.last_error(),
            tracer: self.tracer.clone(),
        }
    }

    pub fn broker_source(&self, name: &str) -> BrokerMetrics {
        let source = self.labelled(&[("source", name)]);
        let dropped =
            |reason| source.reason(reason).counter("messages_dropped_total", "Messages dropped unread.");
        BrokerMetrics {
            source: self.source(name),
            messages_in: source.counter("messages_in_total", "Messages received from a broker."),
            dead_lettered: source.counter("messages_dead_lettered_total", "Malformed messages set aside."),
            dropped_retained: dropped("retained"),
            dropped_empty: dropped("empty"),
            dropped_no_data: dropped("no_data"),
            sequence_gaps: source.gaps("sequence"),
            dropped_unreadable: dropped("dead_letters_full"),
            sessions_lost: source.gaps("session_lost"),
            misfits: source.counter(
                "values_misfit_total",
                "Values that a lenient stream left out, as they do not fit their type.",
            ),
        }
    }
}

impl Labelled<'_> {
    /// Returns the gauge for the unread bytes of a database's log.
    pub fn log_lag(&self) -> IntGauge {
        self.gauge("source_lag_bytes", "Bytes of a database's log that are still to be read.")
    }

    /// Returns the counter of points that are left out of the journal for this reason.
    pub fn filtered(&self, reason: &str) -> IntCounter {
        self.reason(reason).counter("points_filtered_total", "Points left out of the journal on purpose.")
    }

    /// Returns the counter of gaps in the input that have this reason.
    pub fn gaps(&self, reason: &str) -> IntCounter {
        self.reason(reason).counter("gaps_total", "Stretches of a source that could not be read.")
    }
}
