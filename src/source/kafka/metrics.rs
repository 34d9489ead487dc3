//! The metrics that only a `kafka` source has.

use prometheus::{IntCounter, IntGauge};

use crate::metrics::Metrics;

/// The metrics of one source as a member of its consumer group.
#[derive(Clone)]
pub struct GroupMetrics {
    /// The number of partitions that are assigned to this process.
    pub partitions: IntGauge,
    pub reassignments: IntCounter,
    /// Records of those partitions that are still to be read.
    pub lag: IntGauge,
    /// The transactions that were committed to the state topic.
    pub commits: IntCounter,
    /// The records that were read since the last of those commits.
    pub uncommitted: IntGauge,
    /// Gaps from offsets that Kafka no longer had.
    pub offsets_reset: IntCounter,
}

impl GroupMetrics {
    pub fn new(metrics: &Metrics, name: &str) -> Self {
        let source = metrics.labelled(&[("source", name)]);
        Self {
            partitions: source
                .gauge("source_partitions", "Kafka partitions that are assigned to this process."),
            reassignments: source
                .counter("source_reassignments_total", "Times that partitions came or went."),
            lag: source.gauge("source_lag_messages", "Records of its partitions that are still to be read."),
            commits: source
                .counter("source_commits_total", "Commits of state and offsets to the state topic."),
            uncommitted: source
                .gauge("source_uncommitted_messages", "Records that were read since the last such commit."),
            offsets_reset: source.gaps("offset_reset"),
        }
    }
}
