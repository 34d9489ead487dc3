//! How far a source can vouch that nothing came, which is what a trigger's timers go by.

use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::model::{Heard, Micros, clock_at};

#[derive(Debug, Default)]
struct State {
    heard: Option<Heard>,
    held_at: Option<Micros>,
}

/// It starts as down.
#[derive(Debug, Clone, Default)]
pub struct Hearing {
    state: Arc<Mutex<State>>,
    question: Arc<Notify>,
}

impl Hearing {
    /// `None` while the source is down.
    pub fn get(&self) -> Option<Heard> {
        let State { heard, held_at } = *self.state.lock();
        heard.map(|heard| Heard { until: heard.until.min(held_at.unwrap_or(Micros::MAX)), ..heard })
    }

    pub fn down(&self) {
        self.state.lock().heard = None;
    }

    /// All that came before this time has been handed to the journal.
    pub fn caught_up_to(&self, time: SystemTime) {
        let (until, heard) = (clock_at(time), &mut self.state.lock().heard);
        heard.get_or_insert_with(|| Heard { since: clock_at(SystemTime::now()), until }).until = until;
    }

    /// What came from this time on has yet to pass the source's BEFORE triggers.
    pub fn hold_at(&self, time: Option<Micros>) {
        self.state.lock().held_at = time;
    }

    /// A timer is waiting for the source to vouch for the present.
    pub fn ask(&self) {
        self.question.notify_one();
    }

    pub async fn asked(&self) {
        self.question.notified().await;
    }
}
