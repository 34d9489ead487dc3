//! The keys of a trigger's table that give it logic.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use schemars::JsonSchema;
use serde::Deserialize;

use super::Config;
use crate::model::{Kinds, Pattern};
use crate::setting::{self, FilePath, Invalid, Period, ReadFiles, Size};
use crate::trigger::{
    AlertSettings, Cql, Definition, Pause, Recipient, ScriptFile, StateLimits, Texts, WindowSettings,
};

pub(super) const KEYS: [&str; 14] = [
    "where",
    "window",
    "having",
    "select",
    "into",
    "alert",
    "with",
    "overrides",
    "late",
    "max_ahead",
    "state",
    "script",
    "script_timeout",
    "script_memory",
];
const MAX_SCRIPT_LEN: u64 = 4 << 20;

#[derive(Deserialize, JsonSchema)]
pub(super) struct Logic {
    #[serde(rename = "where")]
    filter: Option<String>,
    window: Option<WindowSettings>,
    having: Option<String>,
    select: Option<String>,
    into: Option<String>,
    alert: Option<AlertSettings>,
    #[serde(default)]
    with: Texts,
    #[serde(default)]
    overrides: BTreeMap<String, Texts>,
    #[serde(default, deserialize_with = "setting::list")]
    pub late: Vec<String>,
    #[serde(default = "Period::seconds::<600>")]
    max_ahead: Period,
    #[serde(default)]
    state: StateLimits,
    script: Option<String>,
    #[serde(default = "Period::seconds::<1>")]
    script_timeout: Period,
    #[serde(default = "Size::bytes::<{ 64 << 20 }>")]
    script_memory: Size,
}

impl Logic {
    pub fn define(
        self,
        name: &str,
        path: Pattern,
        sinks: &[String],
        config: &Config,
    ) -> Result<Definition, Invalid> {
        let has_alerts = self.alert.is_some() || self.script.is_some();
        if let Some(sink) = sinks.iter().find(|sink| config.takes_alerts(sink) && !has_alerts) {
            return Err(Invalid::new(
                "sinks",
                format!("{sink} takes alerts, and this trigger has no `alert` or `script`"),
            ));
        } else if let Some(sink) = self.late.iter().find(|sink| config.takes_alerts(sink)) {
            return Err(Invalid::new("late", format!("{sink} takes alerts, not points")));
        }
        let cql = |name: &String| {
            let sink = config.sinks.get(name)?.cassandra()?;
            Some(if sink.statement.is_some() { Cql::Points } else { Cql::NoPoints })
        };
        let mut given_points = sinks.iter().filter(|_| self.script.is_none()).chain(&self.late);
        if let Some(sink) = given_points.find(|sink| cql(sink) == Some(Cql::NoPoints)) {
            return Err(Invalid::new("sinks", format!("{sink} needs a `statement` to take points")));
        }
        let overrides = self.overrides.into_iter().map(|(path, texts)| match path.parse() {
            Ok(pattern) => Ok((pattern, texts)),
            Err(cause) => Err(Invalid::new(&format!("overrides.{path}"), cause)),
        });
        let script = self.script.map(|name| {
            Ok(ScriptFile {
                text: read_within(&name, &config.general.trigger_root_dir)
                    .map_err(|problem| Invalid::new("script", problem))?,
                name,
                timeout: self.script_timeout.positive("script_timeout")?,
                max_memory: self.script_memory.within("script_memory", 1 << 20, 4 << 30)?,
            })
        });
        Ok(Definition {
            name: name.into(),
            path,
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
        })
    }
}

/// Links are followed first, so that none leads out of the folder.
pub(super) fn read_within(name: &str, root: &FilePath) -> Result<String, String> {
    let outside = || format!("lies outside trigger_root_dir, which is {}", root.display());
    // Told by the name alone, so that the answer says nothing of other files.
    if Path::new(name).components().any(|part| part == Component::ParentDir)
        || !root.join(name).starts_with(&**root)
    {
        return Err(outside());
    }
    let resolved =
        |path: &Path| path.canonicalize().map_err(|cause| format!("cannot read {}: {cause}", path.display()));
    ReadFiles::note(&root.join(name));
    let path = resolved(&root.join(name))?;
    if !path.starts_with(resolved(root)?) {
        return Err(outside());
    } else if !path.metadata().is_ok_and(|file| file.is_file() && file.len() <= MAX_SCRIPT_LEN) {
        return Err(format!("{} is not a file of at most {} MiB", path.display(), MAX_SCRIPT_LEN >> 20));
    }
    FilePath::from(root.join(name)).read_text()
}
