//! The keys of a trigger's table that give it logic.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::Config;
use crate::matching::PathSet;
use crate::model::Kinds;
use crate::setting::{self, Invalid, Period, Size, TextOrList};
use crate::sql;
use crate::trigger::{
    AlertSettings, Cql, DEFAULT_MAX_AHEAD_SECONDS, Definition, Pause, Recipient, ScriptFile, Select,
    StateLimits, Texts, WindowSettings,
};

/// A trigger's filter, window, alert and script settings, as they are written.
#[derive(Deserialize, JsonSchema)]
pub(super) struct Logic {
    /// A condition that keeps the points for which it is true, such as "value BETWEEN -50 AND 150".
    #[serde(rename = "where")]
    filter: Option<String>,
    /// Gathers each series' points into windows, such as `{ time = "1m" }` or `{ size = 5 }`. It needs
    /// `select` or an `alert`.
    window: Option<WindowSettings>,
    /// A condition that keeps the windows for which it is true, such as "avg(value) > 90".
    having: Option<String>,
    /// An expression for the result, such as "avg(value)", or a table of up to 100 named ones. NULL gives no
    /// point. The default is the point's value.
    select: Option<Select>,
    /// Expressions such as "node(2)". The series for which they have the same values share one window or
    /// alert.
    group_by: Option<TextOrList>,
    /// The series of the result, which may hold {{.device}}, {{.measurement}}, {{.series}} and {{.node1}},
    /// {{.node2}} and so on. The default is the input's series, with `_` and the name added for a named
    /// result.
    into: Option<String>,
    /// Raises an alert while a condition holds (`when`), or when points stop coming (`silent_for`).
    alert: Option<AlertSettings>,
    /// Attributes for expressions, alert texts and scripts, such as `{ limit = 90 }`.
    #[serde(default)]
    with: Texts,
    /// Other attributes for some paths, such as `"root.plant.kiln" = { limit = 140 }`. For each attribute the
    /// longest path wins. A path with a wildcard matches whole series only, so end it with `.**` to take all
    /// below a device.
    #[serde(default)]
    overrides: BTreeMap<String, Texts>,
    /// The names of the sinks that get, unchanged, the points that a window or an alert skips for being out
    /// of order or too far ahead.
    #[serde(default, deserialize_with = "setting::list")]
    pub late: Vec<String>,
    /// How far ahead of this machine's clock a point may be, before a window or an alert skips it. The
    /// default is "10m".
    #[serde(default = "Period::seconds::<DEFAULT_MAX_AHEAD_SECONDS>")]
    max_ahead: Period,
    /// The limits on what the trigger remembers, such as its windows, alerts and earlier points.
    #[serde(default)]
    state: StateLimits,
    /// A JavaScript file of up to 4 MiB under `trigger_root_dir`, which the trigger runs in place of
    /// expressions.
    script: Option<String>,
    /// The CPU time that the script may take for one call. The default is "1s".
    #[serde(default = "default_script_timeout")]
    script_timeout: Period,
    /// The memory that the script may use, with its `state`, from "1MiB" to "4GiB". The default is "64MiB".
    #[serde(default = "default_script_memory")]
    script_memory: Size,
}

pub(super) fn default_script_timeout() -> Period {
    Period::seconds::<1>()
}

pub(super) fn default_script_memory() -> Size {
    Size(64 << 20)
}

/// Reads the script that the setting `key` names, and checks its limits.
pub(super) fn read_script(
    key: &str,
    name: &str,
    timeout: Period,
    memory: Size,
    config: &Config,
) -> Result<ScriptFile, Invalid> {
    let text = config.general.trigger_root_dir.read_within(name, &config.files);
    Ok(ScriptFile {
        text: text.map_err(|problem| Invalid::new(key, problem))?,
        name: name.into(),
        timeout: timeout.positive("script_timeout")?,
        max_memory: memory.within("script_memory", 1 << 20, 4 << 30)?,
    })
}

impl Logic {
    /// Warns of script settings on a trigger that has no script.
    pub fn warnings(&self) -> Vec<String> {
        if self.script.is_some() {
            return Vec::new();
        }
        let keys = [
            ("script_timeout", self.script_timeout != default_script_timeout()),
            ("script_memory", self.script_memory != default_script_memory()),
        ];
        let unused = keys.into_iter().filter(|(_, is_set)| *is_set);
        unused.map(|(key, _)| format!("`{key}` has no effect without a `script`")).collect()
    }

    /// Checks that the sinks can take the trigger's output, reads its script, and builds its definition.
    pub fn define(
        self,
        name: &str,
        path: PathSet,
        sinks: &[String],
        config: &Config,
    ) -> Result<Definition, Invalid> {
        let has_alerts = self.alert.is_some() || self.script.is_some();
        if let Some(sink) = sinks.iter().find(|sink| config.takes_alerts(sink) && !has_alerts) {
            return Err(Invalid::new(
                "sinks",
                format!(
                    "{sink} takes alerts, and this trigger has no `alert` or `script`; add one, or name a sink that takes points"
                ),
            ));
        }
        if let Some(sink) = self.late.iter().find(|sink| config.takes_alerts(sink)) {
            return Err(Invalid::new("late", format!("{sink} takes alerts, not points")));
        }
        let cql = |name: &String| {
            let sink = config.sinks.get(name).filter(|sink| sink.takes_statements())?;
            Some(if sink.takes_only_statements() { Cql::NoPoints } else { Cql::Points })
        };
        // A script may send its sinks statements instead of points.
        let point_sinks = if self.script.is_none() { sinks } else { &[] };
        let mut given_points = point_sinks.iter().chain(&self.late);
        if let Some(sink) = given_points.find(|sink| cql(sink) == Some(Cql::NoPoints)) {
            return Err(Invalid::new("sinks", format!("{sink} needs a `statement` to take points")));
        }
        let overrides = self.overrides.into_iter().map(|(path, texts)| match path.parse() {
            Ok(pattern) => Ok((pattern, texts)),
            Err(cause) => Err(Invalid::new(&format!("overrides.{path}"), cause)),
        });
        let script = self
            .script
            .map(|name| read_script("script", &name, self.script_timeout, self.script_memory, config));
        let group_by = match self.group_by {
            None => Vec::new(),
            Some(TextOrList::List(texts)) if texts.is_empty() => {
                return Err(Invalid::new(
                    "group_by",
                    "is empty; name an expression such as \"node(2)\", or leave the key out",
                ));
            }
            Some(TextOrList::List(texts)) => texts,
            Some(TextOrList::Text(text)) => {
                let texts = sql::split_expressions(&text);
                let texts = texts.map_err(|error| Invalid::new("group_by", error.show_in(&text)))?;
                texts.into_iter().map(String::from).collect()
            }
        };
        Ok(Definition {
            name: name.into(),
            path,
            follows: Vec::new(),
            group_by,
            kinds: Kinds::VALUES,
            sinks: sinks
                .iter()
                .map(|name| Recipient {
                    name: name.clone(),
                    takes_alerts: config.takes_alerts(name),
                    cql: cql(name),
                })
                .collect(),
            late: self.late,
            with: self.with,
            overrides: overrides.collect::<Result<_, _>>()?,
            filter: self.filter,
            window: self.window,
            having: self.having,
            select: self.select,
            into: self.into,
            alert: self.alert,
            script: script.transpose()?,
            max_ahead: self.max_ahead.0,
            state: self.state,
            pause: Pause::Never,
            mutes_alerts: false,
            windows_from: None,
        })
    }
}
