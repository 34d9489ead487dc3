//! Lists the alerts that are firing, for SHOW ALERTS and the status.

use std::collections::BTreeSet;

use super::wire::{FiringAlert, Reply};
use super::{Caller, Control, Refusal};
use crate::config::{Config, Privilege};
use crate::metrics::AlertKey;

const COLUMNS: [&str; 4] = ["trigger", "since", "labels", "annotations"];
/// The most rows of SHOW ALERTS.
const MAX_ROWS: usize = 10_000;

impl Control {
    /// Returns the newest alerts that the caller may read, and how many of those there are in all. An alert can quote
    /// any series that its trigger reads.
    pub(super) fn alerts(&self, config: &Config, caller: &Caller, limit: usize) -> (Vec<FiringAlert>, usize) {
        let readable = config
            .triggers
            .iter()
            .filter(|(_, trigger)| !trigger.only_forwards() && caller.may_read_inputs(trigger));
        let readable = BTreeSet::from_iter(readable.map(|(name, _)| name.as_str()));
        let (newest, count) = self.metrics.alerts.newest(limit, |trigger| readable.contains(trigger));
        let rows = newest.into_iter().map(|(AlertKey { labels, starts_at, trigger }, annotations)| {
            FiringAlert { trigger, since: starts_at, labels, annotations }
        });
        (rows.collect(), count)
    }

    pub(super) fn show_alerts(&self, caller: &Caller) -> Result<Reply, Refusal> {
        caller.require_anywhere(&[Privilege::ReadData])?;
        let (alerts, readable) = self.alerts(&self.config(), caller, MAX_ROWS);
        let (_, all) = self.metrics.alerts.newest(0, |_| true);
        let mut reply =
            Reply::table(&COLUMNS, alerts.into_iter().filter_map(|alert| serde_json::to_value(alert).ok()));
        if readable > MAX_ROWS {
            reply.warnings.push(format!("these are the newest {MAX_ROWS} of {readable} alerts"));
        }
        if all > readable && caller.name().is_some() {
            let hidden = all - readable;
            reply.warnings.push(format!(
                "alerts that need READ_DATA on all that their trigger reads are left out: {hidden}"
            ));
        }
        Ok(reply)
    }
}
