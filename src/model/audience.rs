//! Whom a frame of the journal is for.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Heard;

/// Stored as postcard, so a new kind goes last.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Audience {
    /// A source's points, for the AFTER triggers.
    #[default]
    Triggers,
    /// A source's points that its BEFORE triggers have yet to see.
    BeforeTriggers,
    /// A trigger's output. With `alerts`, each value is an alert as JSON.
    Sinks { trigger: String, sinks: Vec<String>, alerts: bool },
    /// Lets time pass for triggers.
    Timers(Tick),
}

/// For each source, how long it has been heard, or `None` while it is down.
pub type Tick = BTreeMap<String, Option<Heard>>;
