//! Triggers as users write them, on a simulated clock.

mod alerts;
mod before;
mod crashes;
mod filters;
mod late_data;
mod latest;
mod odd_data;
mod partitions;
mod queries;
mod scripts;
mod windows;

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};

use super::*;
use crate::config::Config;
use crate::metrics::Skip;
use crate::model::{Batches, Point, PointWriter, Value, micros, path};

/// 2026-01-01
const START: Micros = 1_767_225_600_000_000;
const SINKS: &str = "
[sinks.out]
type = 'stdout'
[sinks.other]
type = 'stdout'
[sinks.pager]
type = 'stdout'
format = 'alerts'
[sinks.local]
type = 'iotdb'
endpoint = 'http://127.0.0.1:18080'
username = 'root'
password = 'root'
";
const LOG: &str = "[sources.in]\ntype = 'iotdb_wal'\ndirs = ['wal']\n";

/// The script is `t.js`.
fn load(text: &str, script: &str) -> Result<Config, String> {
    let dir = tempfile::tempdir().unwrap();
    std::fs::create_dir(dir.path().join("triggers")).unwrap();
    std::fs::write(dir.path().join("triggers/t.js"), script).unwrap();
    Config::parse(&dir.path().join("a.toml"), &format!("{text}\n{SINKS}"), &BTreeMap::new())
        .map_err(|error| error.to_string())
}

/// The trigger `t`, which takes `root.sg` from a log, and goes to `out` unless it names its sinks.
fn trigger(keys: &str) -> String {
    let sinks = if keys.contains("sinks =") { "" } else { "sinks = ['out']" };
    let path = if keys.contains("path =") { "" } else { "path = 'root.sg'" };
    format!("{LOG}[triggers.t]\n{path}\n{sinks}\n{keys}")
}

#[track_caller]
fn assert_refused(text: &str, script: &str, expected: &str) {
    let error = load(text, script).map(drop).unwrap_err();
    assert!(error.contains(expected), "{error}");
}

fn batches_of(points: &[(&str, i64, Value<'_>)]) -> Batches {
    let mut writer = PointWriter::default();
    for (series, timestamp, value) in points {
        let (device, measurement) = path::split_last(series);
        writer.push(&Point { device, measurement, timestamp: *timestamp, value: value.borrowed() });
    }
    writer.take()
}

struct Rig {
    simulation: Simulation,
    /// Of the trigger `t`.
    metrics: TriggerMetrics,
    precision: Precision,
}

impl Rig {
    #[track_caller]
    fn new(keys: &str) -> Self {
        Self::of(&trigger(keys), "")
    }

    #[track_caller]
    fn script(keys: &str, script: &str) -> Self {
        Self::of(&trigger(&format!("script = 't.js'\n{keys}")), script)
    }

    #[track_caller]
    fn of(text: &str, script: &str) -> Self {
        let (config, metrics) = (load(text, script).unwrap(), TriggerMetrics::default());
        let context = StageContext {
            feedback: config.feedback.clone(),
            metrics: Arc::new([("t".into(), metrics.clone())].into()),
            ..StageContext::default()
        };
        let (stages, start) =
            (config.stages(true).into_values().collect(), Arrival { clock: START, ..Arrival::default() });
        let simulation = Simulation::new(stages, vec!["in".into()], &context, start, [].into()).unwrap();
        Self { simulation, metrics, precision: Precision::Ms }
    }

    fn write_points(&mut self, points: &[(&str, i64, Value<'_>)]) -> &mut Self {
        self.simulation.write("in", self.precision, &batches_of(points));
        self
    }

    fn write(&mut self, series: &str, readings: &[(i64, f64)]) -> &mut Self {
        self.write_points(&Vec::from_iter(
            readings.iter().map(|(time, value)| (series, *time, Value::Double(*value))),
        ))
    }

    /// To `root.sg.d.s`, with values that equal the times.
    fn write_times(&mut self, times: impl IntoIterator<Item = i64>) -> &mut Self {
        self.write_points(&Vec::from_iter(
            times.into_iter().map(|time| ("root.sg.d.s", time, Value::Int64(time))),
        ))
    }

    fn wait(&mut self, duration: &str) -> &mut Self {
        self.simulation.wait(micros(humantime::parse_duration(duration).unwrap()), false);
        self
    }

    /// Takes the outputs so far, each as the values of these keys.
    fn take(&mut self, keys: &[&str]) -> Json {
        let pick = |output: Simulated| match keys {
            [key] => output.get(*key).cloned().unwrap_or_default(),
            _ => keys.iter().map(|key| output.get(*key).cloned().unwrap_or_default()).collect(),
        };
        self.simulation.take_outputs().into_iter().map(pick).collect()
    }

    fn values(&mut self) -> Json {
        self.take(&["value"])
    }

    fn readings(&mut self) -> Json {
        self.take(&["timestamp", "value"])
    }

    fn skipped(&self, reason: Skip) -> u64 {
        self.metrics.skipped.get(reason as usize).unwrap().get()
    }
}
