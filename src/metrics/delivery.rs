//! The metrics of routes and sinks, and of points that are replayed or discarded.

use prometheus::{Gauge, Histogram, HistogramOpts, IntCounter, IntGauge};

use super::{Health, LastError, Metrics, Mirrored, Warnings};
use crate::trace::Tracer;

/// The upper bounds of the latency histogram's buckets, in seconds.
const LATENCY_BUCKETS: [f64; 15] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 600.0, 3600.0];

/// The metrics of one route: a trigger and one of its sinks.
pub struct RouteMetrics {
    pub matched: IntCounter,
    pub delivered: IntCounter,
    pub retried: IntCounter,
    pub dead_lettered: IntCounter,
    pub dropped_journal_full: IntCounter,
    pub handed_over: IntCounter,
    pub queue_depth: IntGauge,
    pub lag_seconds: Gauge,
    pub lag_bytes: IntGauge,
    pub unanswered_seconds: Gauge,
    pub tracer: Tracer,
    pub sink_warnings: Warnings,
    /// The last error of the route's trigger.
    pub last_error: LastError,
}

/// The metrics of one sink, over all of its routes.
pub struct SinkMetrics {
    pub health: Mirrored<Health>,
    pub latency: Histogram,
    pub warnings: Warnings,
    pub last_error: LastError,
}

impl Metrics {
    pub fn route(&self, trigger: &str, sink: &str) -> RouteMetrics {
        let route = self.labelled(&[("trigger", trigger), ("sink", sink)]);
        let lag = route.opts("lag_seconds", "Age of the oldest point that is not yet delivered.");
        let unanswered =
            route.opts("unanswered_seconds", "How long the oldest send under way has waited for its answer.");
        RouteMetrics {
            unanswered_seconds: route.register(unanswered, Gauge::with_opts),
            tracer: self.tracer.clone(),
            matched: route.counter("points_matched_total", "Points taken from the journal for a sink."),
            delivered: route.counter("points_delivered_total", "Points that a sink acknowledged."),
            retried: route.counter("points_retried_total", "Points in sends that failed and were kept."),
            dead_lettered: route
                .counter("points_dead_lettered_total", "Points that a sink refused for good."),
            dropped_journal_full: route
                .reason("journal_full")
                .counter("points_dropped_total", "Matched points that will never be delivered."),
            handed_over: route.counter(
                "points_handed_over_total",
                "Queued points that were left to their partition's next owner.",
            ),
            queue_depth: route.gauge("queue_depth", "Points queued in memory or being sent."),
            lag_seconds: route.register(lag, Gauge::with_opts),
            lag_bytes: route
                .gauge("lag_bytes", "Journal bytes from the oldest undelivered point to the end."),
            sink_warnings: self.warnings("sink", sink),
            last_error: self.last_error_of(trigger),
        }
    }

    pub fn sink(&self, name: &str) -> SinkMetrics {
        let sink = self.labelled(&[("sink", name)]);
        let latency =
            sink.opts("latency_seconds", "From reading a batch's oldest point to its acknowledgement.");
        SinkMetrics {
            health: sink.mirrored("sink_up", "0 while the last send has failed."),
            last_error: sink.last_error(),
            warnings: self.warnings("sink", name),
            latency: sink.register(latency, |opts| {
                Histogram::with_opts(HistogramOpts::from(opts).buckets(LATENCY_BUCKETS.into()))
            }),
        }
    }

    /// Returns the gauge that shows whether one Alertmanager instance of a sink takes alerts.
    pub fn alertmanager_up(&self, sink: &str, endpoint: &str) -> IntGauge {
        self.labelled(&[("sink", sink), ("endpoint", endpoint)])
            .gauge("alertmanager_up", "0 while the last post to this instance has failed.")
    }

    /// Returns the counter of undelivered points that DROP TRIGGER discarded.
    pub fn discarded(&self) -> IntCounter {
        self.labelled(&[])
            .counter("points_discarded_total", "Undelivered points that DROP TRIGGER discarded.")
    }

    /// Returns the counter of points that backfills have journalled.
    pub fn backfilled(&self) -> IntCounter {
        self.labelled(&[])
            .counter("points_backfilled_total", "Points that a backfill handed to the sinks' queues.")
    }

    /// Returns the gauge of the backfills that have not ended.
    pub fn backfills(&self) -> IntGauge {
        self.labelled(&[]).gauge("backfills", "Backfills that have not ended.")
    }

    /// Returns the counter of points that replays delivered.
    pub fn replayed(&self) -> IntCounter {
        self.labelled(&[]).counter("points_replayed_total", "Points that a replay delivered.")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_join_alike_keep_their_own_series() {
        let metrics = Metrics::default();
        metrics.route("ab", "c").delivered.inc_by(1);
        metrics.route("a", "bc").delivered.inc_by(2);
        metrics.route("q\"\n", "c").delivered.inc_by(3);
        let text = metrics.render();
        assert!(text.contains(r#"afterwrite_points_delivered_total{sink="c",trigger="ab"} 1"#));
        assert!(text.contains(r#"afterwrite_points_delivered_total{sink="bc",trigger="a"} 2"#));
        assert!(text.contains(r#"afterwrite_points_delivered_total{sink="c",trigger="q\"\n"} 3"#));
    }
}
