//! The latest error of a source, a trigger, a sink, the journal or a reload. The API shows it, and Prometheus
//! does not scrape it.

use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;

/// The latest error message and its time. Clones share them.
#[derive(Clone, Default)]
pub struct LastError(Arc<Mutex<Option<(Timestamp, String)>>>);

impl LastError {
    /// Records an error at the present time, cut to 500 characters.
    pub fn set(&self, cause: &str) {
        *self.0.lock() = Some((Timestamp::now(), format!("{cause:.500}")));
    }

    pub fn clear(&self) {
        *self.0.lock() = None;
    }

    /// Clears the error, and returns its message without the time.
    pub fn take(&self) -> Option<String> {
        self.0.lock().take().map(|(_, cause)| cause)
    }

    /// Returns the error's time and its message.
    pub fn dated(&self) -> Option<(Timestamp, String)> {
        self.0.lock().clone()
    }

    /// Returns the error's time and message as one line.
    pub fn get(&self) -> Option<String> {
        self.0.lock().as_ref().map(|(time, cause)| format!("{time:.0} {cause}"))
    }
}
