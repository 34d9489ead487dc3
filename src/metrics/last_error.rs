//! What last went wrong with a trigger or a source. It is shown by statements, and not scraped.

use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;

#[derive(Clone, Default)]
pub struct LastError(Arc<Mutex<Option<(Timestamp, String)>>>);

impl LastError {
    pub fn set(&self, cause: &str) {
        *self.0.lock() = Some((Timestamp::now(), format!("{cause:.300}")));
    }

    /// With its time.
    pub fn get(&self) -> Option<String> {
        self.0.lock().as_ref().map(|(time, cause)| format!("{time:.0} {cause}"))
    }
}
