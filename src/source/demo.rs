//! A simulated plant, for `afterwrite demo`: a boiler that overheats every 40 seconds, and a pump.

use std::f64::consts::TAU;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::{Instant, MissedTickBehavior, interval};

use super::{Capabilities, Source, SourceConfig, SourceContext, SourceType};
use crate::metrics::Health;
use crate::model::{Batches, Point, PointWriter, Precision, Value, clock_at};
use crate::setting::table::typed;
use crate::setting::{Invalid, Keys};

/// The `demo` type of source.
pub const TYPE: SourceType = SourceType {
    name: "demo",
    read: |table| Ok(Box::new(typed::<Plant>(table)?)),
    keys: Keys::of::<Plant>,
    capabilities: Capabilities::NONE,
};

/// The time between two readings.
const READING_INTERVAL: Duration = Duration::from_secs(1);
/// The seconds after which the readings repeat, but for their noise.
const CYCLE: f64 = 40.0;

/// The source has no keys of its own.
#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Plant {}

impl SourceConfig for Plant {
    fn prepare(&self) -> Result<Box<dyn Source>, Invalid> {
        Ok(Box::new(Self {}))
    }
}

#[async_trait]
impl Source for Plant {
    async fn run(self: Box<Self>, mut context: SourceContext) -> anyhow::Result<()> {
        let metrics = context.metrics.source(&context.writer.source);
        metrics.health.set(Health::Up);
        context.first_attempt.done();
        let began = Instant::now();
        let mut ticks = interval(READING_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        while context.stop.run_until_cancelled(ticks.tick()).await.is_some() {
            let now = SystemTime::now();
            for batch in readings(began.elapsed(), Precision::default().of_clock(clock_at(now))).iter() {
                context.writer.take(&batch, &metrics);
            }
            if let Some(synced) = context.writer.submit() {
                synced.await?;
            }
            context.writer.watermark.caught_up_to(now);
        }
        Ok(())
    }

    async fn probe(&self) -> Result<(), String> {
        Ok(())
    }
}

/// Returns the plant's readings after it has run for some time. The boiler is above 100 from the 5th second of each
/// cycle to the 15th.
fn readings(elapsed: Duration, timestamp: i64) -> Batches {
    let wave = (TAU * elapsed.as_secs_f64() / CYCLE).sin();
    let reading = |mean: f64, swing: f64| {
        let noise = swing * (fastrand::f64() - 0.5) / 20.0;
        Value::Double(((mean + swing * wave + noise) * 10.0).round() / 10.0)
    };
    let mut writer = PointWriter::default();
    for (device, measurement, value) in [
        ("root.plant.boiler", "temperature", reading(90.0, 15.0)),
        ("root.plant.pump", "flow", reading(12.0, -4.0)),
    ] {
        writer.push(&Point { device, measurement, timestamp, value });
    }
    writer.take()
}
