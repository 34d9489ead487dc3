//! The state of each trigger, for SHOW TRIGGERS and the status.

use std::time::Duration;

use serde_json::{Map, Value as Json, json};

use super::definitions::SetAside;
use super::triggers::PRIVILEGES_TO_SEE;
use super::wire::Reply;
use super::{Caller, ConfigView, Control, Refusal};
use crate::config::Trigger;
use crate::journal::Lag;
use crate::matching::{PathSet, Pattern};
use crate::setting::shown;
use crate::store::Record;

/// A removed trigger is shown only if its backlog is older than this.
const MIN_REMOVED_LAG: Duration = Duration::from_secs(1);
const COLUMNS: [&str; 12] = [
    "name",
    "state",
    "event",
    "path",
    "logic",
    "sinks",
    "defined_in",
    "attributes",
    "lag_seconds",
    "lag_bytes",
    "last_error",
    "definition",
];

/// The `state` column of SHOW TRIGGERS.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum TriggerState {
    Started,
    /// Stopped by STOP TRIGGER.
    Stopped,
    /// Halted by `stop_if_exception`, until START TRIGGER.
    Halted,
    /// The trigger's state cannot be restored, or its script cannot be run.
    SetAside,
    /// A statement made the trigger, and it no longer fits the configuration.
    Invalid,
    /// The trigger has left the file, and its backlog is still being delivered.
    Removed,
}

impl TriggerState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Started => "started",
            Self::Stopped => "stopped",
            Self::Halted => "halted",
            Self::SetAside => "set aside",
            Self::Invalid => "invalid",
            Self::Removed => "removed",
        }
    }
}

/// What SHOW TRIGGERS and the status page report about one trigger.
pub(super) struct TriggerStatus<'a> {
    pub name: String,
    pub state: TriggerState,
    /// The trigger's configuration, or `None` if it is invalid or removed.
    pub trigger: Option<&'a Trigger>,
    pub path: Option<&'a PathSet>,
    pub lag: Option<Lag>,
    pub last_error: Option<String>,
}

impl TriggerStatus<'_> {
    /// Whether the caller may see the trigger. The path of a removed one is not known, and could be any.
    pub fn is_visible_to(&self, caller: &Caller) -> bool {
        match self.path {
            Some(path) => caller.may(&PRIVILEGES_TO_SEE, path),
            None => caller.may(&PRIVILEGES_TO_SEE, &Pattern::everything()),
        }
    }

    /// The lag's age in seconds: to the millisecond, or whole for a removed trigger.
    pub fn lag_seconds(&self) -> Option<serde_json::Number> {
        let age = self.lag?.age;
        if self.state == TriggerState::Removed {
            return Some(age.as_secs().into());
        }
        serde_json::Number::from_f64(age.as_millis() as f64 / 1000.0)
    }

    /// Returns the trigger's row in SHOW TRIGGERS. The row leaves out the columns that do not apply in its state.
    fn row(&self) -> Json {
        let mut row = json!({ "name": self.name, "state": self.state.name() });
        let mut set = |column: &str, value: Json| {
            if let Some(columns) = row.as_object_mut() {
                columns.insert(column.into(), value);
            }
        };
        if let Some(trigger) = self.trigger {
            set("event", json!(if trigger.is_before { "BEFORE INSERT" } else { "AFTER INSERT" }));
            set("logic", json!(trigger.logic.summary()));
            set("definition", trigger.logic_settings().map(|(key, value)| (key, json!(value))).collect());
            set("sinks", json!(trigger.sinks));
            set("attributes", shown_attributes(trigger).into());
        }
        if self.state != TriggerState::Removed {
            let is_from_sql = self.trigger.is_none_or(|trigger| trigger.attributes.is_some());
            set("path", json!(self.path));
            set("defined_in", json!(if is_from_sql { "sql" } else { "file" }));
            set("last_error", json!(self.last_error));
        }
        if let Some(lag) = self.lag {
            set("lag_seconds", json!(self.lag_seconds()));
            set("lag_bytes", json!(lag.bytes));
        }
        row
    }
}

/// Returns the attributes of the trigger's statement, or else of its `with`, with secrets masked.
fn shown_attributes(trigger: &Trigger) -> Map<String, Json> {
    match &trigger.attributes {
        Some(attributes) => {
            attributes.iter().map(|(key, value)| (key.clone(), value.as_str().into())).collect()
        }
        None => {
            trigger.logic.with.iter().map(|(key, value)| (key.clone(), shown(key, value).into())).collect()
        }
    }
}

impl Control {
    pub(super) fn show_triggers(&self, caller: &Caller) -> Result<Reply, Refusal> {
        caller.require_anywhere(&PRIVILEGES_TO_SEE)?;
        let view = self.view();
        let statuses = self.trigger_statuses(&view);
        Ok(Reply::table(
            &COLUMNS,
            statuses.iter().filter(|status| status.is_visible_to(caller)).map(TriggerStatus::row),
        ))
    }

    /// Returns the status of each trigger. This also updates the lag gauges.
    pub(super) fn trigger_statuses<'a>(&self, view: &'a ConfigView) -> Vec<TriggerStatus<'a>> {
        let lags = self.lag_meter.measure();
        let mut statuses = Vec::new();
        for (name, trigger) in &view.config.triggers {
            statuses.push(TriggerStatus {
                name: name.clone(),
                state: self.state_of(name, trigger),
                trigger: Some(trigger),
                path: Some(&trigger.selector.path),
                lag: Some(lags.get(name).copied().unwrap_or_default()),
                last_error: self.metrics.last_error_of(name).get(),
            });
        }
        for SetAside { kind, name, path, problem } in &view.set_aside {
            if *kind == Record::Trigger {
                statuses.push(TriggerStatus {
                    name: name.clone(),
                    state: TriggerState::Invalid,
                    trigger: None,
                    path: Some(path),
                    lag: None,
                    last_error: Some(problem.clone()),
                });
            }
        }
        for (name, lag) in lags {
            let is_known =
                view.config.triggers.contains_key(&name) || view.has_set_aside(Record::Trigger, &name);
            if !is_known && lag.age > MIN_REMOVED_LAG {
                let state = TriggerState::Removed;
                statuses.push(TriggerStatus {
                    name,
                    state,
                    trigger: None,
                    path: None,
                    lag: Some(lag),
                    last_error: None,
                });
            }
        }
        statuses
    }

    fn state_of(&self, name: &str, trigger: &Trigger) -> TriggerState {
        if self.metrics.trigger_halted(name).get() {
            TriggerState::Halted
        } else if self.metrics.trigger_set_aside(name).get() > 0 {
            TriggerState::SetAside
        } else if trigger.logic.is_stopped() {
            TriggerState::Stopped
        } else {
            TriggerState::Started
        }
    }
}
