//! The alerts that a sink repeats, numbered in the order of their last change.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::lease::Lease;
use crate::model::Alert;

/// Alertmanager asks senders to repeat a resolution for this long.
const RESOLVED_FOR: Duration = Duration::from_secs(300);

/// Numbers the changes to a sink's alerts, from 1.
pub type ChangeNumber = u64;

/// The alerts that fire, and the ones that were resolved lately.
#[derive(Default)]
pub struct ActiveAlerts {
    alerts: BTreeMap<ChangeNumber, Alert>,
    by_labels: BTreeMap<BTreeMap<String, String>, ChangeNumber>,
    /// The leases of the alerts that have one. Once a lease has ended, its partition's next owner repeats its alerts.
    leases: BTreeMap<ChangeNumber, Arc<Lease>>,
    /// When each resolution expires, oldest first.
    resolved: VecDeque<(Instant, ChangeNumber)>,
    /// The number of the latest change.
    pub version: ChangeNumber,
}

impl ActiveAlerts {
    /// Adds an alert as the latest change, in place of any alert with the same labels.
    pub fn put(&mut self, alert: Alert, lease: Option<Arc<Lease>>, now: Instant) {
        self.version += 1;
        if let Some(earlier) = self.by_labels.insert(alert.labels.clone(), self.version) {
            self.alerts.remove(&earlier);
            self.leases.remove(&earlier);
        }
        self.leases.extend(lease.map(|lease| (self.version, lease)));
        if alert.ends_at.is_some() {
            self.resolved.push_back((now + RESOLVED_FOR, self.version));
        }
        self.alerts.insert(self.version, alert);
    }

    /// Iterates over the alerts that have changed after `version`, in the order of their changes.
    pub fn after(&self, version: ChangeNumber) -> impl Iterator<Item = (ChangeNumber, &Alert)> {
        let changed = self.alerts.range(version + 1..).map(|(version, alert)| (*version, alert));
        changed.filter(|(version, _)| self.leases.get(version).is_none_or(|lease| lease.is_live()))
    }

    /// Forgets the alerts whose leases have ended, without resolving them.
    pub fn forget_revoked(&mut self) {
        for (version, _) in self.leases.extract_if(.., |_, lease| !lease.is_live()) {
            if let Some(alert) = self.alerts.remove(&version) {
                self.by_labels.remove(&alert.labels);
            }
        }
    }

    /// Takes out the resolutions that have been repeated for long enough.
    pub fn take_expired(&mut self, now: Instant) -> Vec<Alert> {
        let mut expired = Vec::new();
        while let Some((_, version)) = self.resolved.pop_front_if(|(until, _)| *until <= now) {
            // An alert that has changed since then has another number.
            if let Some(alert) = self.alerts.remove(&version) {
                self.by_labels.remove(&alert.labels);
                self.leases.remove(&version);
                expired.push(alert);
            }
        }
        expired
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resolution_is_repeated_for_five_minutes_unless_the_alert_fires_again() {
        let alert = |name: &str, is_resolved| {
            let mut alert = Alert::firing([("alertname".into(), name.into())].into(), BTreeMap::new(), 0);
            if is_resolved == 1 {
                alert.resolve(1);
            }
            alert
        };
        let mut active = ActiveAlerts::default();
        let start = Instant::now();
        for (name, is_resolved) in [("a", 0), ("a", 1), ("b", 1), ("b", 0)] {
            active.put(alert(name, is_resolved), None, start);
        }
        assert_eq!(active.take_expired(start + RESOLVED_FOR / 2), []);
        assert_eq!(Vec::from_iter(active.after(0)), [(2, &alert("a", 1)), (4, &alert("b", 0))]);
        assert_eq!(active.take_expired(start + RESOLVED_FOR), [alert("a", 1)]);
        assert_eq!(Vec::from_iter(active.after(0)), [(4, &alert("b", 0))]);
    }
}
