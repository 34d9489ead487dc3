//! `afterwrite trace`: prints each step that the points of a path take in a running process.

use std::io::{self, Write};

use jiff::Timestamp;

use super::client::ConnectionOptions;
use super::print;
use super::progress::time;
use crate::control::wire::{Line, TraceRequest, TraceStep};

#[derive(clap::Args)]
pub struct Arguments {
    /// The series under this path, or those that match it if it has * or **
    path: String,
    /// Answer for the points that were read since then: a time such as 2026-01-31T08:00:00Z, or how long ago, such as 10m
    #[arg(long, value_name = "TIME", value_parser = time)]
    from: Option<Timestamp>,
    /// End there, not now
    #[arg(long, value_name = "TIME", value_parser = time, requires = "from")]
    to: Option<Timestamp>,
    #[command(flatten)]
    connection: ConnectionOptions,
}

pub async fn trace(Arguments { path, from, to, connection }: Arguments) -> anyhow::Result<()> {
    let client = connection.client()?;
    let mut answer = client.post("trace", &TraceRequest { path, from, to }).await?;
    loop {
        let line = answer.line().await?;
        match &line {
            _ if client.prints_json => print::json(&line)?,
            Line::Tracing(path) if from.is_none() => {
                writeln!(io::stderr(), "Tracing {}. Ctrl-C ends the trace.", print::harmless(path))?;
            }
            Line::Step(step) => {
                writeln!(io::stdout(), "{}", print::harmless(&describe(step)).replace('\n', " "))?;
            }
            Line::Warning(warning) => print::warning(warning)?,
            Line::Done(summary) => writeln!(io::stderr(), "{}", print::harmless(summary))?,
            _ => {}
        }
        if matches!(line, Line::Done(_)) {
            return Ok(());
        }
    }
}

/// Puts a step on one line: its time and kind, the point with its own time, the trigger, and what has happened.
fn describe(TraceStep { time, step, series, point_time, trigger, text, .. }: &TraceStep) -> String {
    let mut line = format!("{}  {step:<9}  ", time.strftime("%T%.3fZ"));
    if let Some((series, point_time)) = series.as_ref().zip(*point_time) {
        line += &format!("{series} @{point_time}  ");
    }
    if let Some(trigger) = trigger {
        line += &format!("{trigger}: ");
    }
    line + text
}
