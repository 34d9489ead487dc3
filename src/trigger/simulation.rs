//! Runs stages on a simulated clock, with no journal and no sinks.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use serde_json::{Map, Value as Json};

use super::{Arrival, Output, Stage, StageContext, StageDefinition};
use crate::codec::{Format, Style, Template};
use crate::journal::{FrameKind, Tick};
use crate::model::{Batches, Kind, Micros, Point, Precision, Value, Watermark};

/// One output of a simulation: a point or an alert with its `trigger` and `sink`, or a point with its
/// `trigger` and `dead_letter`.
pub type Simulated = Map<String, Json>;

/// The key of an output that holds the text of its JSON object, as the sink's queue would have it.
pub const OBJECT: &str = "object";

/// A set of stages, with a clock that moves only in [`Self::wait`].
pub struct Simulation {
    stages: Vec<Stage>,
    sources: Vec<String>,
    /// The watermark of all sources. Its end is the simulated clock.
    watermark: Watermark,
    collector: Collector,
}

/// An [`Output`] that keeps everything in memory.
#[derive(Default)]
pub(super) struct Collector {
    pub outputs: Vec<Simulated>,
    /// The sinks whose outputs also get the key [`OBJECT`], each with its format.
    rendered: BTreeMap<String, Format>,
    /// The batches that have passed a source's BEFORE triggers.
    passed: Vec<(Precision, Batches)>,
}

impl Simulation {
    pub fn new(
        definitions: Vec<StageDefinition>,
        sources: Vec<String>,
        context: &StageContext,
        start: Arrival,
        rendered: BTreeMap<String, Format>,
    ) -> Result<Self, String> {
        let stages = definitions
            .into_iter()
            .map(|definition| Stage::new(definition, context))
            .collect::<Result<_, _>>()?;
        let watermark = Watermark { since: start.clock, until: start.clock };
        let mut simulation =
            Self { stages, sources, watermark, collector: Collector { rendered, ..Collector::default() } };
        simulation.each(|_| true, |stage, output| stage.start(start, output));
        Ok(simulation)
    }

    pub fn clock(&self) -> Micros {
        self.watermark.until
    }

    /// Runs batches from a source through its BEFORE triggers, if it has any, and then through the AFTER
    /// triggers.
    pub fn write(&mut self, source: &str, precision: Precision, batches: &Batches) {
        let is_ahead = |definition: &StageDefinition| {
            matches!(definition, StageDefinition::Before { .. }) && definition.sees(source)
        };
        if self.stages.iter().any(|stage| is_ahead(&stage.definition)) {
            let arrival = Arrival::new(self.clock(), precision);
            self.each(is_ahead, |stage, output| {
                for batch in batches.iter() {
                    stage.take(&batch, arrival, output);
                }
            });
        } else {
            self.after_insert(source, precision, batches);
        }
    }

    /// Advances the clock. Timers fire at their exact times, unless the sources are down.
    pub fn wait(&mut self, duration: Micros, sources_down: bool) {
        let end = self.clock().saturating_add(duration);
        while let Some(due) = self.stages.iter_mut().filter_map(Stage::next_due).min() {
            if sources_down || due > end {
                break;
            }
            self.watermark.until = self.watermark.until.max(due);
            let tick: Tick =
                self.sources.iter().map(|source| (source.clone(), self.watermark.into())).collect();
            self.each(|_| true, |stage, output| stage.tick(&tick, output));
            if self.clock() == Micros::MAX {
                break;
            }
        }
        if sources_down {
            self.watermark.since = end;
        }
        self.watermark.until = end;
    }

    /// Serializes the state as a checkpoint would, which reveals a `state` that cannot be saved.
    pub fn save_state(&mut self) {
        for stage in &mut self.stages {
            stage.take_changes();
        }
    }

    pub fn take_outputs(&mut self) -> Vec<Simulated> {
        std::mem::take(&mut self.collector.outputs)
    }

    /// Runs batches through the AFTER triggers that see the source.
    fn after_insert(&mut self, source: &str, precision: Precision, batches: &Batches) {
        let arrival = Arrival::new(self.clock(), precision);
        let sees = |definition: &StageDefinition| {
            matches!(definition, StageDefinition::After { .. }) && definition.sees(source)
        };
        for stage in self.stages.iter_mut().filter(|stage| sees(&stage.definition)) {
            for batch in batches.iter() {
                stage.take(&batch, arrival, &mut self.collector);
            }
            stage.flush(&mut self.collector);
        }
    }

    /// Calls `act` for each chosen stage, and then gives the AFTER triggers what has passed the BEFORE
    /// triggers.
    fn each(
        &mut self,
        is_chosen: impl Fn(&StageDefinition) -> bool,
        act: impl Fn(&mut Stage, &mut dyn Output),
    ) {
        let mut passed = Vec::new();
        for stage in self.stages.iter_mut().filter(|stage| is_chosen(&stage.definition)) {
            act(stage, &mut self.collector);
            stage.flush(&mut self.collector);
            if let StageDefinition::Before { source, .. } = &stage.definition {
                passed.extend(self.collector.passed.drain(..).map(|output| (source.clone(), output)));
            }
        }
        for (source, (precision, batches)) in passed {
            self.after_insert(&source, precision, &batches);
        }
    }
}

impl Output for Collector {
    fn output(&mut self, frame_kind: &FrameKind, precision: Precision, batches: &Batches) {
        let FrameKind::Output { trigger, sinks, alerts } = frame_kind else {
            self.passed.push((precision, batches.clone()));
            return;
        };
        let objects_for = |sink| self.rendered.get(sink).map(|format| objects(*format, precision, batches));
        let mut objects = Vec::from_iter(sinks.iter().map(objects_for));
        for (point, kind) in batches.iter().flat_map(|batch| batch.each_change()) {
            let mut fields = if *alerts {
                serde_json::from_str(&point.value.text()).unwrap_or_default()
            } else {
                simulated_point(&point)
            };
            if kind != Kind::Value {
                fields.insert("op".into(), kind.op().into());
            }
            for (sink, objects) in sinks.iter().zip(&mut objects) {
                let mut output = labelled(fields.clone(), trigger, ("sink", sink));
                if let Some((format, objects)) = objects
                    && format.shows(kind)
                {
                    output.extend(objects.next().map(|object| (OBJECT.into(), object.into())));
                }
                self.outputs.push(output);
            }
        }
    }

    fn dead_letter(&mut self, trigger: &str, reason: String, _: Precision, points: &Batches) {
        let points = points.iter().flat_map(|batch| batch.each_point());
        self.outputs
            .extend(points.map(|point| labelled(simulated_point(&point), trigger, ("dead_letter", &reason))));
    }
}

/// Renders each change that the format shows. Returns the format too.
fn objects(format: Format, precision: Precision, batches: &Batches) -> (Format, std::vec::IntoIter<String>) {
    let mut template = Template::default();
    template.style = Style { format, precision, rescale: None };
    let mut text = Vec::new();
    for batch in batches.iter() {
        // The callback never stops the rendering.
        let _ =
            template.render(&batch, &batch.all_columns(), 0, 0, &mut text, |_, _| ControlFlow::Continue(()));
    }
    // A zero byte ends each object, since no JSON holds one.
    let text = String::from_utf8_lossy(&text);
    let objects = Vec::from_iter(text.split_terminator('\0').map(String::from));
    (format, objects.into_iter())
}

/// Returns a point's `series`, `timestamp` and `value` as JSON fields.
pub fn simulated_point(Point { device, measurement, timestamp, value }: &Point<'_>) -> Simulated {
    let text = value.text();
    let is_text = matches!(value, Value::Text(_) | Value::String(_));
    let value = match text.parse() {
        Ok(json) if !is_text => json,
        _ => Json::from(text),
    };
    let fields = [
        ("series", format!("{device}.{measurement}").into()),
        ("timestamp", Json::from(*timestamp)),
        ("value", value),
    ];
    fields.into_iter().map(|(key, value)| (key.into(), value)).collect()
}

/// Adds the trigger's name and one more field.
fn labelled(mut fields: Simulated, trigger: &str, (key, text): (&str, &str)) -> Simulated {
    fields.insert("trigger".into(), trigger.into());
    fields.insert(key.into(), text.into());
    fields
}
