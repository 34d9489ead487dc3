//! `afterwrite test`: runs test cases against the streams and triggers, on a simulated clock.

mod cases;
mod diff;
mod messages;

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::ensure;
use serde_json::Value as Json;

use super::{BadUsage, ConfigFile, logging};
use crate::config::{Config, LogSettings, place_of};
use crate::metrics::Metrics;
use crate::model::{Batches, Precision, micros};
use crate::setting::suggest;
use crate::sql::{SqlError, Statement, parse_statement};
use crate::trigger::{Arrival, OBJECT, Simulated, Simulation, StageContext};
use cases::{Case, CaseStep, Cases};
use messages::{DecodedMessage, Decoders};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    file: ConfigFile,
    /// Files of cases. For plant.toml the default is plant.test.toml beside it
    cases: Vec<PathBuf>,
}

pub fn test(Arguments { file, mut cases }: Arguments) -> anyhow::Result<()> {
    let config = file.load()?;
    logging::start(LogSettings { level: config.general.log.level, ..LogSettings::default() });
    if cases.is_empty() {
        cases.push(file.config.with_extension("test.toml"));
    }
    let files =
        cases.iter().map(|path| Cases::load(path)).collect::<Result<Vec<_>, _>>().map_err(BadUsage)?;
    let mut total = 0;
    let mut failed = 0;
    for (file, case) in files.iter().flat_map(|file| file.all.iter().map(move |case| (file, case))) {
        let difference = run(&config, file, case).map_err(BadUsage)?;
        writeln!(io::stdout(), "{} {}", if difference.is_some() { "FAILED" } else { "ok    " }, case.name)?;
        write!(io::stdout(), "{}", difference.as_deref().unwrap_or_default())?;
        total += 1;
        if difference.is_some() {
            failed += 1;
        }
    }
    ensure!(failed == 0, "{failed} of {total} cases failed");
    Ok(writeln!(io::stdout(), "{total} of {total} cases passed")?)
}

/// Runs one case, and returns its first difference, if any. An error means that the case cannot be run.
fn run(config: &Config, file: &Cases, case: &Case) -> Result<Option<String>, String> {
    let at = |step: &toml::Spanned<CaseStep>| file.place(step.span().start);
    let Some(last) = case.step.last() else { return Ok(None) };
    let config = &with_statements(config, file, case)?;
    let start = start(config, case)
        .map_err(|problem| format!("{}: {problem}", at(case.step.first().unwrap_or(last))))?;
    let metrics = Metrics::default();
    let context = StageContext {
        feedback: config.feedback.clone(),
        metrics: Arc::new(config.triggers.keys().map(|name| (name.clone(), metrics.trigger(name))).collect()),
        ..StageContext::default()
    };
    let stages = config.stages(true).into_values().collect();
    let sources = config.sources.keys().cloned().collect();
    // Only a case that expects a `body` is shown any.
    let with_bodies = config.sinks.iter().filter(|(_, sink)| sink.shape().is_some() && case.expects_bodies());
    let formats = with_bodies.filter_map(|(name, sink)| Some((name.clone(), sink.encoder.json_format()?)));
    let mut simulation = Simulation::new(stages, sources, &context, start, formats.collect())?;
    let mut decoders = Decoders::new(config);
    for step in &case.step {
        let expected = play(config, step.get_ref(), &mut decoders, &mut simulation)
            .and_then(|()| step.get_ref().expected());
        let mut outcomes = std::mem::take(&mut decoders.outcomes);
        let of_messages =
            step.get_ref().expected_of_messages().map_err(|problem| format!("{}: {problem}", at(step)))?;
        if of_messages.is_none() {
            // Without `decoded`, the messages may give any points, but neither a warning nor a dead letter.
            outcomes.retain(|outcome| !outcome.contains_key("series"));
        }
        if expected.is_ok()
            && let Some(lines) = diff::diff(&of_messages.unwrap_or_default(), &outcomes)
        {
            return Ok(Some(format!("  {}: - is in `decoded`, + came instead\n{lines}", at(step))));
        }
        simulation.save_state();
        if context.metrics.values().any(|trigger| trigger.script_errors.get() > 0) {
            return Ok(Some(format!("  {}: a script failed outside `fire`, as logged\n", at(step))));
        }
        if let Some(expected) = expected.map_err(|problem| format!("{}: {problem}", at(step)))?
            && let Some(lines) = diff::diff(&expected, &take_outputs(config, &mut simulation))
        {
            return Ok(Some(format!("  {}: - is expected, + came instead\n{lines}", at(step))));
        }
    }
    let unexpected = diff::diff(&[], &take_outputs(config, &mut simulation)).filter(|_| case.has_expect());
    Ok(unexpected.map(|lines| format!("  {}: + came after the last `expect`\n{lines}", at(last))))
}

/// Takes the outputs so far. Each that was rendered gets the `body` in which its sink would send it alone.
fn take_outputs(config: &Config, simulation: &mut Simulation) -> Vec<Simulated> {
    let mut outputs = simulation.take_outputs();
    for output in &mut outputs {
        let Some(Json::String(object)) = output.remove(OBJECT) else { continue };
        let shape = output.get("sink").and_then(|name| config.sinks.get(name.as_str()?)?.shape());
        output.extend(shape.map(|shape| ("body".into(), shape.shown_alone(&object).into())));
    }
    outputs
}

/// Returns the configuration with the streams and triggers that a case's statements make.
fn with_statements(config: &Config, file: &Cases, case: &Case) -> Result<Config, String> {
    let mut config = config.clone();
    for text in &case.statements {
        let at = |problem: String| format!("{}: {problem}", file.place(text.span().start));
        let text = text.get_ref();
        let (created, options) = match parse_statement(text).map_err(|error| at(error.show_in(text)))? {
            Statement::CreateStream(stream) => (config.create_stream(&stream), stream.options),
            Statement::CreateTrigger(trigger) => (config.create_trigger(&trigger), trigger.attributes),
            _ => return Err(at("a case's statements are CREATE STREAM and CREATE TRIGGER".into())),
        };
        created.and_then(|_| config.link()).map_err(|invalid| match place_of(&invalid, &options) {
            Some(place) => at(SqlError::new(place, invalid.to_string()).show_in(text)),
            None => at(invalid.to_string()),
        })?;
    }
    Ok(config)
}

/// Returns the time at which a case's clock begins: its `start`, or else the first step's first timestamp, or
/// else zero.
fn start(config: &Config, case: &Case) -> Result<Arrival, String> {
    let first = case.step.first().map(toml::Spanned::get_ref);
    let (_, precision) = source(config, first.and_then(|step| step.source.as_deref()))?;
    let clock = match case.start {
        Some(time) => {
            let time = time.to_string().parse::<jiff::Timestamp>();
            time.map_err(|_| "`start` is a date and time with its offset, such as 2026-01-31T08:00:00Z")?
                .as_microsecond()
        }
        None if let Some(step) = first.filter(|step| step.timestamps.is_empty())
            && let Some(message) = step.messages.first() =>
        {
            let decoded = Decoders::new(config).take(message, step.source.as_deref(), 0)?;
            let batches = decoded.iter().flat_map(|one| &one.batches);
            let times = batches
                .filter_map(|(unit, batches)| Some(unit.nanos(batches.iter().next()?.times().next()?)));
            times.map(|nanos| Precision::Us.of_nanos(nanos)).next().unwrap_or(0)
        }
        None => first
            .and_then(|step| step.timestamps.first())
            .map_or(0, |time| Precision::Us.of_nanos(precision.nanos(*time))),
    };
    Ok(Arrival::new(clock, precision))
}

/// Returns the name and precision of a step's source. The default is the first source with a `store`, or else
/// the first source.
fn source<'a>(config: &'a Config, named: Option<&str>) -> Result<(&'a str, Precision), String> {
    let known = || config.sources.keys().map(String::as_str);
    let (name, settings) = match named {
        Some(name) => config
            .sources
            .get_key_value(name)
            .ok_or_else(|| format!("there is no [sources.{name}]{}", suggest(name, known())))?,
        None => config
            .sources
            .iter()
            .min_by_key(|(_, source)| source.store().is_none())
            .ok_or("the configuration has no source")?,
    };
    Ok((name, settings.stated_precision()))
}

/// Feeds a step's writes, changes and messages to the simulation, and lets its time pass.
fn play(
    config: &Config,
    step: &CaseStep,
    decoders: &mut Decoders<'_>,
    simulation: &mut Simulation,
) -> Result<(), String> {
    let writes = step.writes()?;
    let (source, precision) = source(config, step.source.as_deref())?;
    let rows = (0..writes.rows()).cycle().take(writes.rows() * step.repeat.unwrap_or(1));
    for (number, row) in rows.enumerate() {
        let timestamp =
            step.timestamps.get(number).copied().unwrap_or(precision.of_clock(simulation.clock()));
        simulation.write(source, precision, &writes.row(row, timestamp));
        simulation.wait(micros(step.every.0), false);
    }
    for (row, precision) in step.changes(precision.of_clock(simulation.clock()), precision)?.each(precision) {
        let mut one = Batches::default();
        one.push(&row);
        simulation.write(source, precision, &one);
    }
    for message in
        step.messages.iter().cycle().take(step.messages.len().saturating_mul(step.repeat.unwrap_or(1)))
    {
        for DecodedMessage { source, batches } in
            decoders.take(message, step.source.as_deref(), simulation.clock())?
        {
            for (precision, batches) in batches {
                simulation.write(source, precision, &batches);
            }
        }
        simulation.wait(micros(step.every.0), false);
    }
    if let Some(down) = step.down {
        simulation.wait(micros(down.0), true);
    }
    if let Some(wait) = step.wait {
        simulation.wait(micros(wait.0), false);
    }
    Ok(())
}
