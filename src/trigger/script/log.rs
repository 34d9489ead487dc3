//! Writes what a script logs, at a limited rate and without its secrets.

use tracing::{debug, error, info, warn};

use crate::model::Micros;
use crate::setting::Secrets;

const MAX_LINES_A_SECOND: u32 = 100;
const MAX_LINE_LEN: usize = 4096;

/// The log of one script, which belongs to a trigger or to a source.
#[derive(Default)]
pub struct ScriptLog {
    trigger: Option<String>,
    source: Option<String>,
    pub secrets: Secrets,
    /// The second of the arrival clock in which the script last logged.
    second: i64,
    /// The number of lines that the script has logged in that second.
    lines: u32,
}

impl ScriptLog {
    pub fn of_trigger(name: &str, secrets: Secrets) -> Self {
        Self { trigger: Some(name.into()), secrets, ..Self::default() }
    }

    pub fn of_source(name: &str) -> Self {
        Self { source: Some(name.into()), ..Self::default() }
    }

    /// Logs a line with its secrets masked, unless the script has logged too much in this second of `clock`.
    pub fn write(&mut self, clock: Micros, level: &str, text: &str) {
        let second = clock / 1_000_000;
        if self.second != second {
            self.second = second;
            self.lines = 0;
        }
        self.lines = self.lines.saturating_add(1);
        if self.lines > MAX_LINES_A_SECOND {
            return;
        }
        let Self { trigger, source, .. } = &*self;
        if self.lines == MAX_LINES_A_SECOND {
            warn!(trigger, source, "a script logs too much; the rest of this second is left out");
            return;
        }
        let text = format!("{:.MAX_LINE_LEN$}", self.secrets.mask(text));
        match level {
            "error" => error!(trigger, source, text, "a script says"),
            "warn" => warn!(trigger, source, text, "a script says"),
            "info" => info!(trigger, source, text, "a script says"),
            _ => debug!(trigger, source, text, "a script says"),
        }
    }
}
