//! The metrics of the process as a whole: its use of resources, and reloads of its configuration.

use prometheus::{IntCounter, IntGauge};

use super::registry::NAMESPACE;
use super::{LastError, Metrics, Mirrored};

/// The outcomes of reloading the configuration.
pub struct ReloadMetrics {
    pub succeeded: IntCounter,
    pub failed: IntCounter,
    /// False while the files are invalid and an older configuration runs.
    pub is_current: Mirrored<bool>,
    /// Triggers and streams made by SQL that do not fit the configuration.
    pub set_aside: IntGauge,
    pub last_error: LastError,
}

impl Metrics {
    /// Adds the standard metrics of the process, such as its CPU time and memory.
    pub fn add_process(&self) {
        #[cfg(feature = "process-metrics")]
        self.add(prometheus::process_collector::ProcessCollector::new(std::process::id() as i32, NAMESPACE));
    }

    pub fn reloads(&self) -> ReloadMetrics {
        let all = self.labelled(&[]);
        let count = |result| {
            self.labelled(&[("result", result)]).counter("reloads_total", "Reloads of the configuration.")
        };
        ReloadMetrics {
            succeeded: count("success"),
            failed: count("failure"),
            last_error: all.last_error(),
            is_current: all.mirrored(
                "config_last_reload_successful",
                "0 while the files are invalid and an older configuration runs.",
            ),
            set_aside: all.gauge(
                "definitions_invalid",
                "Triggers and streams made by SQL that do not fit the configuration.",
            ),
        }
    }
}
