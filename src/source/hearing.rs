//! How far a source can vouch that nothing came, which is what a trigger's timers go by.

use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;

use crate::model::{Heard, Micros, clock_at};

/// It starts as down.
#[derive(Debug, Clone, Default)]
pub struct Hearing(Arc<Mutex<Option<Heard>>>);

impl Hearing {
    /// `None` while the source is down.
    pub fn get(&self) -> Option<Heard> {
        self.0.lock().map(|heard| Heard { until: heard.until.min(clock_at(SystemTime::now())), ..heard })
    }

    pub fn down(&self) {
        *self.0.lock() = None;
    }

    /// All that came before this time has been handed to the journal.
    pub fn caught_up_to(&self, time: SystemTime) {
        self.set(clock_at(time));
    }

    /// The same for every moment from now on, until [`Self::falls_behind`].
    pub fn keeps_up(&self) {
        self.set(Micros::MAX);
    }

    pub fn falls_behind(&self) {
        let heard = self.get();
        *self.0.lock() = heard;
    }

    fn set(&self, until: Micros) {
        self.0.lock().get_or_insert_with(|| Heard { since: clock_at(SystemTime::now()), until }).until =
            until;
    }
}
