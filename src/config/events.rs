//! Reads a trigger's `on` setting, and works out which kinds of change the trigger receives.

use schemars::JsonSchema;
use serde::Deserialize;

use super::Config;
use crate::model::{Kind, Kinds};
use crate::setting::Invalid;
use crate::trigger::{Analysis, Definition};

/// One item of `on`: insert or delete.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", extend("enum" = ["insert", "delete"]))]
pub(super) struct Operation(Kind);

impl TryFrom<String> for Operation {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        let kind = [Kind::Value, Kind::Delete].into_iter().find(|kind| kind.op().eq_ignore_ascii_case(&name));
        kind.map(Self).ok_or("expected insert or delete")
    }
}

/// Returns the kinds of change that a trigger receives. It gets more than plain values only if its script or
/// its sinks can take them.
pub(super) fn kinds(
    on: Option<&[Operation]>,
    is_before: bool,
    logic: &Definition,
    analysis: &Analysis,
    config: &Config,
) -> Result<Kinds, Invalid> {
    let is_on = |kind, default| on.map_or(default, |on| on.contains(&Operation(kind)));
    let inserts = is_on(Kind::Value, true);
    let deletes = is_on(Kind::Delete, analysis.takes_rows);
    if !inserts && !deletes {
        return Err(Invalid::new("on", "is empty; it takes insert, delete or both"));
    }
    if is_before && analysis.takes_rows {
        return Err(Invalid::new("script", "a BEFORE trigger has fire or fireBatch, not fireRow"));
    }
    if deletes && !analysis.takes_rows {
        check_forwards_deletes(is_before, logic, config).map_err(|problem| Invalid::new("on", problem))?;
    }
    let passes_parts = !is_before
        && logic.only_filters()
        && logic.sinks.iter().any(|sink| takes(config, &sink.name, Kind::Part));
    let parts = inserts && (analysis.takes_rows || passes_parts);
    Ok(Kinds::NONE.with(Kind::Value, inserts).with(Kind::Part, parts).with(Kind::Delete, deletes))
}

/// Checks that a trigger without a `fireRow` function can pass deletes on to all of its sinks.
fn check_forwards_deletes(is_before: bool, logic: &Definition, config: &Config) -> Result<(), String> {
    if is_before {
        return Err("a BEFORE trigger sees only inserts; take \"delete\" out of this list".into());
    }
    if logic.script.is_some() {
        return Err("a script sees deletes only in a function fireRow(row)".into());
    }
    if !logic.only_filters() {
        return Err("deletes can pass a `where`, but no other step; a script can do more".into());
    }
    match logic.sinks.iter().find(|sink| !takes(config, &sink.name, Kind::Delete)) {
        Some(sink) if sink.cql.is_some() => {
            Err(format!("{} takes deletes only as a script's statements", sink.name))
        }
        Some(sink) => Err(format!(
            "the sink {} cannot take deletes; give a sink of type iotdb `address` in place of `endpoint`, give an http, mqtt, kafka or stdout sink format = \"changes\", or take \"delete\" out of `on`",
            sink.name
        )),
        None => Ok(()),
    }
}

fn takes(config: &Config, sink: &str, kind: Kind) -> bool {
    config.sinks.get(sink).is_some_and(|sink| sink.takes(kind))
}
