//! A trigger's logic as it was written.
//!
//! Definitions are stored as JSON with their state, so that a backlog is finished under the
//! definition that it came under. A new field needs a default.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::StageContext;
use super::alert::AlertSettings;
use super::attributes::Texts;
use super::process::RemoteChain;
use super::rules::Program;
use super::window::WindowSettings;
use crate::journal::SourceSnapshot;
use crate::matching::{PathSet, Pattern};
use crate::model::{Kinds, Micros};
use crate::setting::{Invalid, Period, Secrets, Size, shown, suggest};

pub const DEFAULT_MAX_AHEAD_SECONDS: u64 = 600;

/// Logic that reads the journal at one position: an AFTER trigger, or the BEFORE triggers of a source.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum StageDefinition {
    /// One AFTER trigger. `sources` of `None` means every source.
    After { sources: Option<Vec<String>>, trigger: Box<Definition> },
    /// The BEFORE triggers of a source, in the order in which they run.
    Before { source: String, triggers: Vec<Definition> },
}

impl StageDefinition {
    pub fn triggers(&self) -> &[Definition] {
        match self {
            Self::After { trigger, .. } => std::slice::from_ref(trigger),
            Self::Before { triggers, .. } => triggers,
        }
    }

    pub fn triggers_mut(&mut self) -> &mut [Definition] {
        match self {
            Self::After { trigger, .. } => std::slice::from_mut(trigger),
            Self::Before { triggers, .. } => triggers,
        }
    }

    pub fn has_script(&self) -> bool {
        self.triggers().iter().any(|trigger| trigger.script.is_some())
    }

    /// Returns a copy in which each trigger is stopped or started as it is in `other`.
    pub fn paused_like(&self, other: &Self) -> Self {
        let mut copy = self.clone();
        for trigger in copy.triggers_mut() {
            if let Some(same_name) = other.triggers().iter().find(|one| one.name == trigger.name) {
                trigger.pause = same_name.pause;
            }
        }
        copy
    }

    /// Returns a copy for storing outside `data_dir`. Its secret attributes are masked, and it has only the digests
    /// of its scripts.
    pub fn without_secrets(&self) -> Self {
        let mut copy = self.clone();
        for (name, value) in copy.triggers_mut().iter_mut().flat_map(Definition::attributes_mut) {
            *value = shown(name, value).into_owned();
        }
        for script in copy.triggers_mut().iter_mut().filter_map(|trigger| trigger.script.as_mut()) {
            script.text = script.digest();
        }
        copy
    }

    /// Gives each masked attribute the value that it has in `own`, if it has one there.
    ///
    /// A script is replaced by the one in `own`, which can read its state. If the two differ, the replacement
    /// gets a further line, so that the script still counts as changed.
    pub fn with_secrets_of(mut self, own: &Self) -> Self {
        for trigger in self.triggers_mut() {
            let own = own.triggers().iter().find(|own| own.name == trigger.name);
            if let Some(script) = &mut trigger.script {
                script.text = match own.and_then(|own| own.script.as_ref()) {
                    Some(own) if own.digest() == script.text => own.text.clone(),
                    Some(own) => format!("{}\n", own.text),
                    None => "function fire() {}".into(),
                };
            }
            let Some(own) = own else { continue };
            let overrides = trigger.overrides.iter_mut().filter_map(|(path, texts)| {
                Some((texts, &own.overrides.iter().find(|(own_path, _)| own_path == path)?.1))
            });
            for (texts, own_texts) in overrides.chain([(&mut trigger.with, &own.with)]) {
                for (name, value) in texts {
                    if let Some(own) = own_texts.get(name).filter(|own| shown(name, own) == *value) {
                        value.clone_from(own);
                    }
                }
            }
        }
        self
    }

    /// Whether the stage reads the source of this name.
    pub fn sees(&self, name: &str) -> bool {
        match self {
            Self::After { sources, .. } => {
                sources.as_ref().is_none_or(|sources| sources.iter().any(|source| source == name))
            }
            Self::Before { source, .. } => source == name,
        }
    }

    /// Returns a name for which [`Self::sees`] holds.
    pub fn a_source(&self) -> &str {
        match self {
            Self::After { sources, .. } => sources.iter().flatten().next().map_or("", String::as_str),
            Self::Before { source, .. } => source,
        }
    }

    /// Whether the stage's timers depend on this source.
    pub fn listens_to(&self, source: &str, snapshot: &SourceSnapshot) -> bool {
        self.sees(source) && snapshot.only.as_ref().is_none_or(|only| self.path().overlaps(only))
    }

    /// Returns the kinds of change that the stage must be given.
    pub fn kinds(&self) -> Kinds {
        if let Self::After { trigger, .. } = self { trigger.kinds } else { Kinds::LOGGED }
    }

    /// Returns the series that the stage must be given.
    pub fn path(&self) -> PathSet {
        match self {
            Self::After { trigger, .. } => trigger.inputs(),
            Self::Before { .. } => Pattern::everything().into(),
        }
    }
}

/// The settings of one trigger.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    pub name: String,
    pub path: PathSet,
    /// The series that `latest` names.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub follows: Vec<Pattern>,
    /// The kinds of change that the trigger takes.
    #[serde(default)]
    pub kinds: Kinds,
    pub sinks: Vec<Recipient>,
    /// The sinks for points that are out of order.
    pub late: Vec<String>,
    /// The default attributes.
    pub with: Texts,
    /// The attributes that differ for the series under a path.
    pub overrides: Vec<(Pattern, Texts)>,
    /// The `where` condition.
    pub filter: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub group_by: Vec<String>,
    pub window: Option<WindowSettings>,
    pub having: Option<String>,
    pub select: Option<Select>,
    pub into: Option<String>,
    pub alert: Option<AlertSettings>,
    pub script: Option<ScriptFile>,
    /// How far a point's time may be ahead of its arrival.
    pub max_ahead: Duration,
    pub state: StateLimits,
    #[serde(default)]
    pub pause: Pause,
    /// Whether this is a run over history, whose alerts go to no sink.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mutes_alerts: bool,
    /// For a run over history: where its first window or result begins, in nanoseconds. An earlier one would lack
    /// points.
    #[serde(skip)]
    pub windows_from: Option<i128>,
}

/// A trigger's `select`: one expression, or several by name.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected an expression as a text, or a table of them")]
pub enum Select {
    One(String),
    Named(Texts),
}

impl Select {
    /// Returns each result's name and expression. A single result has an empty name.
    pub fn results(&self) -> Vec<(&str, &str)> {
        match self {
            Self::One(text) => vec![("", text)],
            Self::Named(texts) => texts.iter().map(|(name, text)| (name.as_str(), text.as_str())).collect(),
        }
    }
}

/// The effect of STOP and START on a trigger.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pause {
    #[default]
    Never,
    Stopped,
    /// The trigger was started again at this time. Its timers count from then, since it saw no points while
    /// stopped.
    EndedAt(Micros),
}

/// One of a trigger's sinks, and what that sink takes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recipient {
    pub name: String,
    pub takes_alerts: bool,
    /// Set for a sink that writes to Cassandra.
    #[serde(default)]
    pub cql: Option<Cql>,
}

/// Whether a sink that writes to Cassandra takes points as well as a script's statements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cql {
    Points,
    NoPoints,
}

impl Recipient {
    pub fn takes_points(&self) -> bool {
        !self.takes_alerts && self.cql != Some(Cql::NoPoints)
    }
}

/// A script's source text, and the limits that it runs under.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ScriptFile {
    pub name: String,
    pub text: String,
    pub timeout: Duration,
    pub max_memory: u64,
}

impl ScriptFile {
    fn digest(&self) -> String {
        BASE64_STANDARD.encode(Sha256::digest(&self.text))
    }
}

/// How large a trigger's state may grow, and how long an unused entry is kept.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StateLimits {
    /// The cap on the trigger's state, at least "4KiB". At the cap, the series that were quiet longest are
    /// forgotten. The default is "256MiB".
    pub max_size: Size,
    /// A series that is quiet for so long is forgotten, unless its alert is firing. The default is "7d".
    pub expire_after: Period,
}

impl Default for StateLimits {
    fn default() -> Self {
        Self { max_size: Size(256 << 20), expire_after: Period::seconds::<{ 7 * 86_400 }>() }
    }
}

/// The facts about a trigger that [`Definition::check`] finds by loading it.
#[derive(Debug, Clone, Default)]
pub struct Analysis {
    /// The series that the trigger reads though its path may not match them.
    pub also_reads: Vec<Pattern>,
    /// See [`Definition::follows`].
    pub follows: Vec<Pattern>,
    /// The whole paths that `latest` names.
    pub followed_series: Vec<Pattern>,
    /// Whether a result depends on a value that has held since long before.
    pub looks_back: bool,
    /// Whether a result depends on the points of several devices.
    pub joins_devices: bool,
    /// Patterns that cover every output series. Empty for a script, whose outputs are not known.
    pub writes: Vec<Pattern>,
    /// Whether one point can take so long that the trigger should not share a thread.
    pub is_heavy: bool,
    /// Whether the trigger's script defines `fireRow`.
    pub takes_rows: bool,
    pub warnings: Vec<String>,
}

impl Definition {
    /// Returns the series that the trigger must be given: those of its path, and those that `latest` names, which
    /// no exclusion may hide.
    pub fn inputs(&self) -> PathSet {
        let mut inputs = self.path.clone();
        inputs.included.extend(self.follows.iter().cloned());
        let hides = |excluded: &Pattern, followed: &Pattern| {
            // The siblings on a device that is excluded as a whole are not needed.
            let is_subtree = excluded.wildcards().last() == Some((excluded.depth(), true))
                || (excluded.is_prefix() && excluded.fixed_nodes().last().copied() != followed.name_at(-1));
            followed.overlaps(excluded) && (followed.is_prefix() || !is_subtree)
        };
        inputs.excluded.retain(|excluded| !self.follows.iter().any(|followed| hides(excluded, followed)));
        inputs
    }

    /// Whether the trigger has no logic, and only forwards its points to its sinks.
    pub fn is_plain(&self) -> bool {
        self.script.is_none() && self.steps().iter().all(|(_, is_set)| !is_set)
    }

    /// Whether the trigger has no logic but `where`, so that its outputs are unchanged input points.
    pub fn only_filters(&self) -> bool {
        self.script.is_none() && self.steps().iter().all(|(key, is_set)| !is_set || *key == "where")
    }

    /// Describes the logic by the script's name, or by the steps that are set.
    pub fn summary(&self) -> String {
        if let Some(script) = &self.script {
            return script.name.clone();
        }
        let steps: Vec<_> =
            self.steps().into_iter().filter(|(_, is_set)| *is_set).map(|(key, _)| key).collect();
        if steps.is_empty() { "forward".into() } else { steps.join(", ") }
    }

    /// Returns the key of each step, and whether that step is set.
    fn steps(&self) -> [(&'static str, bool); 7] {
        [
            ("where", self.filter.is_some()),
            ("group_by", !self.group_by.is_empty()),
            ("window", self.window.is_some()),
            ("having", self.having.is_some()),
            ("select", self.select.is_some()),
            ("into", self.into.is_some()),
            ("alert", self.alert.is_some()),
        ]
    }

    /// Returns the times of all points in the windows of a span, if its windows are aligned to the clock.
    pub fn whole_windows(&self, nanos: &Range<i128>) -> Option<Range<i128>> {
        let program = Program::compile(self).ok()?;
        match &program.buffering {
            Some(buffering) => buffering.grid.whole_windows(nanos),
            None => program.windowing?.whole_windows(nanos),
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.pause == Pause::Stopped
    }

    fn attributes_mut(&mut self) -> impl Iterator<Item = (&String, &mut String)> {
        self.overrides.iter_mut().flat_map(|(_, texts)| texts).chain(&mut self.with)
    }

    /// Returns the secrets among the attributes and their overrides.
    pub(super) fn secrets(&self) -> Secrets {
        Secrets::among(self.overrides.iter().flat_map(|(_, texts)| texts).chain(&self.with))
    }

    /// Warns of the attributes and overrides that can have no effect. The names in `used` are suggested in
    /// their place.
    pub(super) fn attribute_warnings(&self, is_used: impl Fn(&str) -> bool, used: &[&str]) -> Vec<String> {
        let mut warnings = Vec::new();
        // A script can work out an attribute's name, so only its overrides are judged.
        if self.script.is_none() {
            for name in self.with.keys().filter(|name| !is_used(name)) {
                let suggestion = suggest(name, used.iter().copied());
                warnings.push(format!("nothing uses the attribute `{name}`{suggestion}"));
            }
        }
        for (path, texts) in &self.overrides {
            if !self.path.overlaps(path) {
                warnings.push(format!("the override for {path} matches none of its series; a path with a wildcard matches whole series only, so add `.**` to take all below a device, or check it against `path`"));
            }
            for name in texts.keys().filter(|name| !is_used(name) && !self.with.contains_key(*name)) {
                let known =
                    BTreeSet::from_iter(self.with.keys().map(String::as_str).chain(used.iter().copied()));
                warnings.push(format!(
                    "the override for {path} sets `{name}`, which nothing uses{}",
                    suggest(name, known.into_iter())
                ));
            }
        }
        warnings
    }

    /// Validates the trigger by compiling its rules, or by running its script as far as `onCreate`.
    pub fn check(&self) -> Result<Analysis, Invalid> {
        self.state.expire_after.positive("state.expire_after")?;
        self.state.max_size.within("state.max_size", 4 << 10, 1 << 40)?;
        let Some(file) = &self.script else { return Ok(Program::compile(self)?.analysis(self)) };
        if let Some((key, _)) = self.steps().iter().find(|(_, is_set)| *is_set) {
            return Err(Invalid::new(
                key,
                "does not go with a `script`, which does that itself; remove one of the two",
            ));
        }
        let stage = StageDefinition::After { sources: None, trigger: self.clone().into() };
        let trial = RemoteChain::load(&stage, &StageContext::default())
            .map_err(|problem| Invalid::new("script", problem))?;
        let warnings = self.attribute_warnings(|name| file.text.contains(name), &[]);
        Ok(Analysis { is_heavy: true, takes_rows: trial.takes_rows(), warnings, ..Analysis::default() })
    }
}
