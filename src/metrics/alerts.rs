//! The alerts that are firing, with their present annotations, for SHOW ALERTS and for Alertmanager's repeats.
//!
//! The list is only in memory. Each stage fills its part anew from the state that it restores.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::model::Alert;

type Texts = BTreeMap<String, String>;

/// Identifies one firing alert.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AlertKey {
    pub labels: Texts,
    pub starts_at: Timestamp,
    pub trigger: String,
}

impl AlertKey {
    pub fn new(trigger: &str, alert: &Alert) -> Self {
        Self { labels: alert.labels.clone(), starts_at: alert.starts_at, trigger: trigger.into() }
    }
}

/// The alerts that have changed, each with its annotations, or with `None` if it no longer fires here.
pub type AlertChanges = BTreeMap<AlertKey, Option<Texts>>;

/// The firing alerts of all stages. Clones share them.
#[derive(Clone, Default)]
pub struct FiringAlerts(Arc<Mutex<BTreeMap<(AlertKey, u64), Texts>>>);

impl FiringAlerts {
    /// Returns a part of the list for one stage.
    pub fn part(&self) -> AlertPart {
        AlertPart { all: self.clone(), id: fastrand::u64(..), is_used: false }
    }

    /// Returns the newest `limit` alerts of the triggers that are chosen, and how many those have in all.
    pub fn newest(&self, limit: usize, is_chosen: impl Fn(&str) -> bool) -> (Vec<(AlertKey, Texts)>, usize) {
        let all = self.0.lock();
        let mut chosen = Vec::from_iter(all.iter().filter(|((key, _), _)| is_chosen(&key.trigger)));
        let count = chosen.len();
        // The stages wait for the lock, so only the alerts that are returned get sorted.
        if limit < count {
            chosen.select_nth_unstable_by_key(limit, |((key, _), _)| (Reverse(key.starts_at), key));
            chosen.truncate(limit);
        }
        chosen.sort_by_key(|((key, _), _)| (Reverse(key.starts_at), key));
        let newest = chosen.iter().map(|((key, _), annotations)| (key.clone(), (*annotations).clone()));
        (newest.collect(), count)
    }

    /// Returns the present annotations of an alert, if it is still firing.
    pub fn annotations(&self, alert: &Alert) -> Option<Texts> {
        let all = self.0.lock();
        let ((key, _), annotations) = all.range((AlertKey::new("", alert), 0)..).next()?;
        (key.labels == alert.labels && key.starts_at == alert.starts_at).then(|| annotations.clone())
    }
}

/// One stage's alerts, which leave the list when this is dropped.
pub struct AlertPart {
    all: FiringAlerts,
    /// Tells this stage's entries from equal ones of another stage.
    id: u64,
    /// Whether the stage has had any alert, so that dropping must search the list.
    is_used: bool,
}

impl AlertPart {
    pub fn apply(&mut self, changes: AlertChanges) {
        for (key, annotations) in changes {
            self.is_used = true;
            match annotations {
                Some(annotations) => self.all.0.lock().insert((key, self.id), annotations),
                None => self.all.0.lock().remove(&(key, self.id)),
            };
        }
    }
}

impl Drop for AlertPart {
    fn drop(&mut self) {
        if self.is_used {
            self.all.0.lock().retain(|(_, id), _| *id != self.id);
        }
    }
}
