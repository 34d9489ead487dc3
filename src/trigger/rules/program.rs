//! A trigger's `where`, `window`, `having`, `select`, `into` and `alert`, compiled.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::codec::placeholders;
use crate::expression::{CompiledExpression, Compiler, Followed, Level, Needs, SeriesPart, Statistic};
use crate::matching::{PathSet, Pattern, PatternTrie};
use crate::model::path;
use crate::setting::{Invalid, Period};
use crate::sql;
use crate::trigger::alert::{AlertSettings, AlertText, Per};
use crate::trigger::attributes::Attributes;
use crate::trigger::buffered::Buffering;
use crate::trigger::destination::Destination;
use crate::trigger::window::{Stamp, WindowSettings, Windowing};
use crate::trigger::{Analysis, Definition, Select};

/// Starts the state key of a device or series that is watched for silence.
pub const SILENCE_PREFIX: &str = "?";
/// Starts the state key of a group.
pub const GROUP_PREFIX: &str = "=";
/// Starts the state key of a series that `latest` names.
pub const LATEST_PREFIX: &str = "@";
/// The most results in `select`, and the most expressions in `group_by`.
const MAX_EXPRESSIONS: usize = 100;
/// A trigger in which one point can close more windows than this gets a thread of its own.
const MAX_LIGHT_OVERLAP: i128 = 1000;

/// A trigger's compiled rules. They hold no state.
pub struct Program {
    pub attributes: Attributes,
    pub needs: Needs,
    /// The `where` condition.
    pub filter: Option<CompiledExpression>,
    /// Whether `where` can never hold, because it needs `kept`, which is NULL until a point has been kept.
    pub(super) filter_keeps_nothing: bool,
    /// Whether `where` depends on `latest`, `previous` or `kept`.
    pub filter_has_context: bool,
    pub group_by: Vec<CompiledExpression>,
    pub windowing: Option<Windowing>,
    /// The settings of windows that keep their points, or `None` if running totals are enough.
    pub buffering: Option<Buffering>,
    pub stamp: Stamp,
    /// See [`Definition::windows_from`].
    pub windows_from: Option<i128>,
    /// Whether the rules run over history, which comes one device after another.
    pub is_backfill: bool,
    pub having: Option<CompiledExpression>,
    /// The expression of each result.
    pub select: Vec<CompiledExpression>,
    /// The series of each result. Empty if the output keeps the input's.
    pub into: Vec<Destination>,
    /// Whether `into` could give two series the same output. False with an alert, whose output is checked
    /// when it fires.
    pub may_merge: bool,
    pub alert_rule: Option<AlertRule>,
    /// Whether the alert's condition depends on `latest`.
    pub judges_anew: bool,
    pub max_ahead: Duration,
}

/// A compiled `alert`: when it fires, and what it says.
pub struct AlertRule {
    pub cause: AlertCause,
    pub alert_text: AlertText,
}

/// The reason for which an alert fires.
pub enum AlertCause {
    /// `when` has held for `hold`. A window without `select` has the aggregate at the index `reading` as its
    /// value.
    Condition { when: CompiledExpression, clear: Option<CompiledExpression>, hold: Duration, reading: usize },
    /// No point has come for the time `after`. `expected` holds the state keys of the devices or series that
    /// must report.
    Silence { after: Duration, per: Per, expected: BTreeSet<String> },
}

impl Program {
    pub fn compile(definition: &Definition) -> Result<Self, Invalid> {
        let attributes = Attributes::new(&definition.with, &definition.overrides);
        let mut compiler = Compiler::new(&attributes.names);
        let windowing = definition
            .window
            .as_ref()
            .map(WindowSettings::check)
            .transpose()
            .map_err(|invalid| invalid.under("window"))?;
        let level = if windowing.is_some() { Level::Window } else { Level::Point };
        if windowing.is_none() && definition.having.is_some() {
            return Err(Invalid::new("having", "needs a `window`; `where` filters points"));
        }
        if windowing.is_some() && definition.select.is_none() && definition.alert.is_none() {
            return Err(Invalid::new("window", "needs `select`, such as \"avg(value)\", or an `alert`"));
        }
        let filter =
            compile_setting("where", &definition.filter, |text| compiler.condition(text, Level::Point))?;
        let Needs { kept, tests_null, has_or, .. } = compiler.needs;
        let filter_keeps_nothing = kept && !tests_null && !has_or;
        let filter_has_context = compiler.needs.earlier_points || compiler.needs.latest_uses > 0;
        let having = compile_setting("having", &definition.having, |text| compiler.condition(text, level))?;
        let Needs { latest_uses, row_uses, .. } = compiler.needs;
        let select = compile_select(definition, &mut compiler, level)?;
        let level = if level == Level::Window && !select.is_empty() { Level::WindowResult } else { level };
        let alert_rule = definition
            .alert
            .as_ref()
            .map(|settings| AlertRule::compile(settings, definition, &mut compiler, level));
        let alert_rule = alert_rule.transpose().map_err(|invalid| invalid.under("alert"))?;
        let judges_anew = alert_rule.is_some() && compiler.needs.latest_uses > latest_uses;
        if judges_anew && windowing.is_none() && compiler.needs.row_uses > row_uses {
            let problem = "is judged anew when `latest` changes, and has no row then; write `latest.` in place of `row.`";
            return Err(Invalid::new("alert", problem));
        }
        let group_by = compile_group_by(definition, &mut compiler)?;
        let into = destinations(definition, alert_rule.as_ref())?;
        let may_merge = into.iter().any(|into| !into.keeps_series_apart()) && alert_rule.is_none();
        let needs = compiler.needs;
        let mut buffering = None;
        if let Some((settings, windowing)) = definition.window.as_ref().zip(windowing.as_ref()) {
            buffering = Buffering::check(settings, windowing, &needs, definition)
                .map_err(|invalid| invalid.under("window"))?;
        }
        let program = Self {
            group_by,
            buffering,
            stamp: definition.window.as_ref().map(|settings| settings.timestamp).unwrap_or_default(),
            judges_anew,
            filter_has_context,
            is_backfill: definition.mutes_alerts,
            attributes,
            needs,
            filter,
            filter_keeps_nothing,
            windowing,
            windows_from: definition.windows_from,
            having,
            select,
            into,
            may_merge,
            alert_rule,
            max_ahead: definition.max_ahead,
        };
        program.check_expiry(definition.state.expire_after)?;
        program.check_groups(definition)?;
        Ok(program)
    }

    /// Fails if state would expire before the longest timer has run out.
    fn check_expiry(&self, expire_after: Period) -> Result<(), Invalid> {
        let alert = self.alert_rule.as_ref().map(|alert_rule| match alert_rule.cause {
            AlertCause::Condition { hold: wait, .. } | AlertCause::Silence { after: wait, .. } => wait,
        });
        let idle = self.windowing.and_then(|windowing| windowing.idle);
        let longest_wait = alert.max(idle);
        if longest_wait.is_some_and(|wait| wait >= expire_after.0) {
            let problem = format!(
                "is {}, and must be longer than `for`, `silent_for` and `idle`",
                String::from(expire_after)
            );
            return Err(Invalid::new("state.expire_after", problem));
        }
        Ok(())
    }

    /// Works out what the rules read and write, and what they warn of.
    pub fn analysis(&self, definition: &Definition) -> Analysis {
        let paths = &definition.path.included;
        let siblings = |name: &String| Vec::from_iter(paths.iter().filter_map(|path| path.sibling(name)));
        let mut follows = Vec::new();
        let mut followed_series = Vec::new();
        for followed in &self.needs.followed {
            match followed {
                Followed::Sibling(name) => {
                    let devices = paths.iter().flat_map(Pattern::devices_and_measurements);
                    follows.extend(devices.filter_map(|(device, _)| format!("{device}.{name}").parse().ok()));
                }
                Followed::Series(series) => followed_series.extend(series.parse::<Pattern>()),
            }
        }
        follows.extend(followed_series.iter().cloned());
        let is_by_device = |one: &CompiledExpression| one.series_part() == Some(SeriesPart::Device);
        let groups_devices = !self.group_by.is_empty() && !self.group_by.iter().any(is_by_device);
        let mut writes = Vec::from_iter(paths.iter().filter(|_| self.into.is_empty()).cloned());
        for into in &self.into {
            writes.extend(paths.iter().flat_map(|path| into.patterns(path)));
        }
        Analysis {
            takes_rows: false,
            also_reads: self.needs.columns.iter().flat_map(siblings).collect(),
            follows,
            joins_devices: groups_devices || !followed_series.is_empty(),
            followed_series,
            looks_back: self.needs.followed.iter().any(|followed| matches!(followed, Followed::Sibling(_)))
                || self.buffering.as_ref().is_some_and(|settings| settings.looks_back),
            writes,
            is_heavy: self
                .needs
                .aggregates
                .iter()
                .any(|aggregate| matches!(aggregate.statistic, Statistic::Percentile(_)))
                || self.windowing.is_some_and(|windowing| windowing.overlap() > MAX_LIGHT_OVERLAP),
            warnings: self.warnings(definition),
        }
    }

    /// If the key is watched for silence, returns how long the silence may last and whether the key is
    /// `expected`.
    pub fn watch_of(&self, key: &str) -> Option<(Duration, bool)> {
        let AlertCause::Silence { after, per, expected } = &self.alert_rule.as_ref()?.cause else {
            return None;
        };
        let is_its_kind = if is_of_group(key.strip_prefix(SILENCE_PREFIX)?) {
            !self.group_by.is_empty()
        } else {
            self.group_by.is_empty() && subject_of(key).1.is_empty() == (*per == Per::Device)
        };
        is_its_kind.then(|| (*after, expected.contains(key)))
    }

    /// Whether the rules remember anything of a series' earlier points.
    pub fn keeps_series_state(&self) -> bool {
        self.needs_order() || self.needs.earlier_points
    }

    /// Whether a series' windows and alert are those of its group. In a backfill its windows are its own at first.
    pub fn shares_state(&self) -> bool {
        !self.group_by.is_empty()
            && self.buffering.as_ref().map_or(self.has_condition(), |settings| settings.is_group)
    }

    /// Whether there is no rule but `where`.
    pub fn only_filters(&self) -> bool {
        self.windowing.is_none()
            && self.select.is_empty()
            && self.into.is_empty()
            && self.alert_rule.is_none()
    }

    /// Whether a point that is out of order must be skipped.
    pub fn needs_order(&self) -> bool {
        self.windowing.is_some() || self.has_condition()
    }

    /// Whether there is an alert with `when`.
    pub fn has_condition(&self) -> bool {
        matches!(self.alert_rule, Some(AlertRule { cause: AlertCause::Condition { .. }, .. }))
    }
}

/// Compiles a setting if it is set. An error names the setting's `key`.
fn compile_setting<T>(
    key: &str,
    text: &Option<String>,
    compile: impl FnOnce(&str) -> Result<T, String>,
) -> Result<Option<T>, Invalid> {
    text.as_deref().map(compile).transpose().map_err(|problem| Invalid::new(key, problem))
}

fn compile_select(
    definition: &Definition,
    compiler: &mut Compiler<'_>,
    level: Level,
) -> Result<Vec<CompiledExpression>, Invalid> {
    let Some(select) = &definition.select else { return Ok(Vec::new()) };
    let texts = match select {
        Select::Named(texts) => texts,
        Select::One(text) if sql::split_expressions(text).is_ok_and(|texts| texts.len() > 1) => {
            let problem = "must be one expression; give each of several results a name, as in select.max = \"max(value)\"";
            return Err(Invalid::new("select", problem));
        }
        Select::One(text) => {
            return Ok(vec![compiler.value(text, level).map_err(|problem| Invalid::new("select", problem))?]);
        }
    };
    if !(1..=MAX_EXPRESSIONS).contains(&texts.len()) {
        return Err(Invalid::new("select", format!("must name from 1 to {MAX_EXPRESSIONS} results")));
    }
    if definition.alert.is_some() {
        return Err(Invalid::new("select", "must be one expression beside an `alert`, which has one value"));
    }
    let compile = |(name, text): (&String, &String)| {
        let key = format!("select.{name}");
        if name.is_empty() || !path::is_bare(name) {
            return Err(Invalid::new(&key, "a result's name has letters, digits and _"));
        }
        compiler.value(text, level).map_err(|problem| Invalid::new(&key, problem))
    };
    texts.iter().map(compile).collect()
}

fn compile_group_by(
    definition: &Definition,
    compiler: &mut Compiler<'_>,
) -> Result<Vec<CompiledExpression>, Invalid> {
    if definition.group_by.len() > MAX_EXPRESSIONS {
        return Err(Invalid::new("group_by", format!("has more than {MAX_EXPRESSIONS} expressions")));
    }
    let compiled = definition.group_by.iter().map(|text| compiler.value(text, Level::Series));
    compiled.collect::<Result<_, _>>().map_err(|problem| Invalid::new("group_by", problem))
}

/// Works out the series of each result, or that of the alert.
fn destinations(
    definition: &Definition,
    alert_rule: Option<&AlertRule>,
) -> Result<Vec<Destination>, Invalid> {
    let invalid = |problem: String| Invalid::new("into", problem);
    if let Some(Select::Named(texts)) = &definition.select {
        let into = definition.into.as_deref().unwrap_or("{{.series}}_{{.name}}");
        if texts.len() > 1 && placeholders::names(into).all(|name| name != "name") {
            return Err(invalid("needs {{.name}}, or the results of `select` overwrite each other".into()));
        }
        return texts.keys().map(|name| Destination::of_result(into, name).map_err(invalid)).collect();
    }
    let mut into = compile_setting("into", &definition.into, Destination::parse)?;
    if let Some(AlertRule { cause, .. }) = alert_rule {
        let has_groups = !definition.group_by.is_empty();
        let has_measurement = has_groups || !matches!(cause, AlertCause::Silence { per: Per::Device, .. });
        // A group's alerts stay in order only if they have one device, whichever series has raised them.
        let default = if has_groups {
            Destination::parse("root.group.alert").map_err(invalid)?
        } else {
            Destination::beside(has_measurement, &definition.name)
        };
        if into.get_or_insert(default).names_measurement() && !has_measurement {
            return Err(invalid(
                "a silent device has no measurement, unless the alert has per = \"series\"".into(),
            ));
        }
    }
    Ok(Vec::from_iter(into))
}

impl AlertRule {
    fn compile(
        settings: &AlertSettings,
        definition: &Definition,
        compiler: &mut Compiler<'_>,
        level: Level,
    ) -> Result<Self, Invalid> {
        let alert_text =
            AlertText { labels: settings.labels.clone(), annotations: settings.annotations.clone() };
        alert_text.check()?;
        compiler.first_aggregate = None;
        let when = compile_setting("when", &settings.when, |text| compiler.condition(text, level))?;
        let reading = compiler.first_aggregate.unwrap_or(0);
        let clear = compile_setting("clear", &settings.clear, |text| compiler.condition(text, level))?;
        let is_of_points = clear.is_some()
            || settings.hold.is_some()
            || definition.window.is_some()
            || definition.select.is_some();
        let cause = match (when, settings.silent_for) {
            (Some(_), None) if !settings.expected.is_empty() => {
                return Err(Invalid::new("expected", "needs `silent_for`"));
            }
            (Some(when), None) => {
                let hold = settings.hold.map_or(Duration::ZERO, |hold| hold.0);
                AlertCause::Condition { when, clear, hold, reading }
            }
            (None, Some(_)) if is_of_points => {
                return Err(Invalid::new(
                    "silent_for",
                    "goes with none of `clear`, `for`, `window` and `select`",
                ));
            }
            (None, Some(after)) => {
                let expected =
                    settings.expected.iter().map(|name| expected_key(name, settings.per, &definition.path));
                let expected = expected
                    .collect::<Result<_, _>>()
                    .map_err(|problem| Invalid::new("expected", problem))?;
                AlertCause::Silence { after: after.positive("silent_for")?, per: settings.per, expected }
            }
            _ => return Err(Invalid::new("", "needs either `when` or `silent_for`")),
        };
        Ok(Self { cause, alert_text })
    }
}

/// Returns the state key for a name in `expected`. Fails if the trigger's path does not cover the name.
fn expected_key(name: &str, per: Per, trigger_path: &PathSet) -> Result<String, String> {
    let name = path::canonical_device(name.trim()).map_err(|cause| format!("{name}: {cause}"))?;
    let key = if per == Per::Device {
        format!("{SILENCE_PREFIX}{name}.")
    } else {
        format!("{SILENCE_PREFIX}{name}")
    };
    let advice = if per == Per::Device {
        "device that the path covers; correct one of them or, for a series, set per = \"series\""
    } else {
        "series that the path covers; correct one of them"
    };
    if covers(trigger_path, &key) { Ok(key) } else { Err(format!("{name} is not a {advice}")) }
}

/// Whether the path can match the series or device that has this key.
pub fn covers(trigger_path: &PathSet, key: &str) -> bool {
    match subject_of(key) {
        (device, "") => {
            format!("{device}.*").parse().is_ok_and(|series: Pattern| trigger_path.overlaps(&series))
        }
        (device, measurement) => {
            !PatternTrie::new([trigger_path]).matches_series(device, measurement).is_empty()
        }
    }
}

/// Whether a state key is that of a group, or of the watch on its silence.
pub fn is_of_group(key: &str) -> bool {
    key.strip_prefix(SILENCE_PREFIX).unwrap_or(key).starts_with(GROUP_PREFIX)
}

/// Returns the device and measurement that a state key stands for.
pub fn subject_of(key: &str) -> (&str, &str) {
    path::split_last(key.strip_prefix(SILENCE_PREFIX).unwrap_or(key))
}
