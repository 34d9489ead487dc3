//! Remembers each loss since the start, until somebody acknowledges it.
//!
//! The losses are only in memory, like the counters that they come from.

use std::collections::BTreeMap;

use jiff::Timestamp;
use tracing::info;

use super::wire::{Acknowledgement, Reply};
use super::{Caller, Control, Refusal};
use crate::config::Privilege;
use crate::matching::Pattern;
use crate::metrics::Totals;

/// The totals of all sources, triggers or sinks, by name.
pub(super) type AllTotals = BTreeMap<String, Totals>;

/// What was lost, and where.
#[derive(Clone)]
pub(super) enum LossKind {
    /// Gaps of one source for one reason.
    Gaps { source: String, reason: String },
    /// The points that a full journal has cost one trigger.
    Dropped { trigger: String },
    /// Failures of a trigger's script that have left no dead letter, such as those of its timers.
    ScriptErrors { trigger: String },
    /// The bytes of the journal that were passed over as damaged.
    Damage,
}

impl LossKind {
    /// Returns the key by which the loss is acknowledged.
    fn key(&self) -> String {
        match self {
            Self::Gaps { source, reason } => format!("{reason}/{source}"),
            Self::Dropped { trigger } => format!("dropped/{trigger}"),
            Self::ScriptErrors { trigger } => format!("script/{trigger}"),
            Self::Damage => "damage".into(),
        }
    }
}

/// One counter of a loss.
#[derive(Clone)]
pub(super) struct Loss {
    pub kind: LossKind,
    /// The counter when it was last seen, and when the loss was last acknowledged.
    pub count: u64,
    pub acknowledged: u64,
    /// When the counter was last seen to have risen.
    pub time: Timestamp,
}

/// The losses since the start, by their keys.
pub(super) type Losses = BTreeMap<String, Loss>;

impl Control {
    /// Notes the counters of losses, and returns the losses that are not acknowledged, each with its key.
    pub(super) fn note_losses(&self, sources: &AllTotals, triggers: &AllTotals) -> Vec<(String, Loss)> {
        let mut counters = vec![(LossKind::Damage, self.metrics.journal().damaged_bytes.get())];
        // A source that stores its gaps says itself when they are healed.
        for (source, totals) in sources.iter().filter(|(_, totals)| totals.open_gaps.is_none()) {
            for (reason, count) in &totals.gaps {
                counters.push((LossKind::Gaps { source: source.clone(), reason: reason.clone() }, *count));
            }
        }
        for (trigger, totals) in triggers {
            counters.push((LossKind::Dropped { trigger: trigger.clone() }, totals.dropped));
            counters.push((LossKind::ScriptErrors { trigger: trigger.clone() }, totals.script_errors));
        }

        let mut losses = self.losses.lock();
        let time = Timestamp::now();
        for (kind, count) in counters.into_iter().filter(|(_, count)| *count > 0) {
            let loss = losses.entry(kind.key()).or_insert(Loss { kind, count, acknowledged: 0, time });
            if count != loss.count {
                // The counters of a part that was removed and added again start anew.
                loss.acknowledged = if count < loss.count { 0 } else { loss.acknowledged };
                loss.count = count;
                loss.time = time;
            }
        }
        let open = losses.iter().filter(|(_, loss)| loss.count > loss.acknowledged);
        open.map(|(key, loss)| (key.clone(), loss.clone())).collect()
    }

    /// Takes a loss off the status, until its counter rises again.
    pub fn acknowledge(
        &self,
        caller: &Caller,
        Acknowledgement { key }: &Acknowledgement,
    ) -> Result<Reply, Refusal> {
        caller.require(Privilege::DeadLetters, [&Pattern::everything()])?;
        let mut losses = self.losses.lock();
        let loss =
            losses.get_mut(key).ok_or_else(|| Refusal::missing("loss with the key", key, [].iter()))?;
        loss.acknowledged = loss.count;
        info!(user = caller.name(), key, "a loss is acknowledged");
        Ok(Reply::with_message("The loss is acknowledged.".into()))
    }
}
