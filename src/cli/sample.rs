//! `afterwrite check --connect --send SINK`: sends one marked sample, and prints what was sent and answered.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Context;
use serde_json::json;

use crate::codec::{Format, placeholders};
use crate::config::Config;
use crate::metrics::Metrics;
use crate::model::{Alert, Precision, clock_at, path};
use crate::sink::{Message, Sink, SinkSettings};
use crate::store::Store;
use crate::trigger::Texts;

/// The sample's series. It has as many nodes as most placeholders ask for.
const DEVICE: &str = "root.afterwrite.check.sample.device";
const MEASUREMENT: &str = "sample";
/// The text of a sample alert's labels and annotations, where the trigger's own cannot be filled in.
const MARK: &str = "afterwrite_check";

pub(super) async fn send(config: &Config, name: &str, sink: &Arc<dyn Sink>) -> anyhow::Result<()> {
    let settings = config.sinks.get(name).context("the sink is gone")?;
    let sample =
        if settings.takes_alerts() { alert(config, name).to_json() } else { point(config, settings) };
    let message = Message::from_dead_letter(format!("[{sample}]").as_bytes(), settings.encoder);
    let mut message = message.context("this sink takes no points")?;
    message.notes.get_mut().transcript = Some(Vec::new());
    // A sink may store what it sends, which must not touch the data_dir of a running afterwrite.
    let folder = tempfile::tempdir()?;
    sink.start(name, &Arc::new(Store::open(folder.path())?), &Metrics::default())?;
    let outcome = sink.send(&message).await;

    let notes = std::mem::take(message.notes.get_mut());
    let transcript = notes.transcript.filter(|entries| !entries.is_empty()).unwrap_or(vec![sample]);
    for entry in transcript {
        writeln!(io::stdout(), "\n{}", entry.trim_end())?;
    }
    if let Some((_, example)) = notes.missing {
        writeln!(io::stderr(), "warning: the sample has no value for {example}")?;
    }
    outcome
        .map_err(|failure| anyhow::anyhow!("sink {name} did not take the sample: {}", failure.in_full()))?;
    Ok(writeln!(io::stdout(), "\nsink {name}: took the sample")?)
}

/// Returns a point of the present time, in the sink's format and unit.
fn point(config: &Config, sink: &SinkSettings) -> String {
    let of_source = config.sources.values().next().map(|source| source.precision());
    let unit = sink.precision.or(of_source).unwrap_or(Precision::Ms);
    let time = unit.of_clock(clock_at(SystemTime::now()));
    let details = match sink.encoder.json_format() {
        Some(Format::Points) => String::new(),
        _ => format!(r#","op":"insert","type":"DOUBLE","precision":{}"#, json!(unit.name())),
    };
    format!(
        r#"{{"device":"{DEVICE}","measurement":"{MEASUREMENT}","timestamp":{time},"value":1.5{details}}}"#
    )
}

/// Returns a firing alert, with the labels and annotations of a trigger that leads to the sink.
fn alert(config: &Config, sink: &str) -> Alert {
    let mut triggers =
        config.triggers.values().filter(|trigger| trigger.sinks.iter().any(|name| name == sink));
    let settings = triggers.find_map(|trigger| trigger.logic.alert.clone()).unwrap_or_default();
    let clock = clock_at(SystemTime::now());
    let series = format!("{DEVICE}.{MEASUREMENT}");
    let value_of = |name: &str| {
        Some(match name {
            "device" => DEVICE.into(),
            "measurement" => MEASUREMENT.into(),
            "series" => series.clone(),
            "value" => "1.5".into(),
            "timestamp" => Precision::Ms.of_clock(clock).to_string(),
            _ => placeholders::node_number(name)
                .and_then(|number| path::node(DEVICE, MEASUREMENT, number))
                .unwrap_or(MARK)
                .into(),
        })
    };
    let filled = |texts: Texts| {
        Texts::from_iter(texts.into_iter().map(|(name, text)| (name, placeholders::fill(&text, value_of))))
    };
    let mut labels = filled(settings.labels);
    labels.entry("series".into()).or_insert_with(|| series.clone());
    labels.insert("alertname".into(), MARK.into());
    labels.retain(|_, text| !text.is_empty());
    Alert::firing(labels, filled(settings.annotations), clock)
}
