//! The metrics of the journal and of the dead letters.

use prometheus::{IntCounter, IntGauge};

use super::{LastError, Metrics};

/// The size and the failures of the journal.
#[derive(Clone)]
pub struct JournalMetrics {
    pub size: IntGauge,
    pub max_size: IntGauge,
    /// The bytes of the journal that a sink still needs.
    pub backlog: IntGauge,
    pub write_errors: IntCounter,
    pub damaged_bytes: IntCounter,
    /// Backlogs whose trigger or sink is no longer configured.
    pub orphans: IntGauge,
    /// The cause of the failing writes. It is set only while writes fail.
    pub write_error: LastError,
}

/// The number and the size of the stored dead letters.
#[derive(Clone)]
pub struct DeadLetterMetrics {
    pub count: IntGauge,
    pub size: IntGauge,
}

impl Metrics {
    pub fn journal(&self) -> JournalMetrics {
        let all = self.labelled(&[]);
        JournalMetrics {
            size: all.gauge("journal_size_bytes", "Size of the journal on disk."),
            max_size: all.gauge("journal_max_size_bytes", "The setting journal.max_size."),
            backlog: all.gauge(
                "journal_backlog_bytes",
                "The part of the journal that a sink or a trigger still needs.",
            ),
            write_errors: all.counter("journal_write_errors_total", "Failed attempts to write the journal."),
            write_error: all.reason("journal").last_error(),
            damaged_bytes: all
                .counter("journal_damaged_bytes_total", "Journal bytes passed over as damaged."),
            orphans: all
                .gauge("orphaned_backlogs", "Backlogs whose trigger or sink is no longer configured."),
        }
    }

    pub fn dead_letters(&self) -> DeadLetterMetrics {
        let all = self.labelled(&[]);
        DeadLetterMetrics {
            count: all.gauge("dead_letters", "Dead letters in store."),
            size: all.gauge("dead_letters_size_bytes", "Size of the dead letters in store."),
        }
    }
}
