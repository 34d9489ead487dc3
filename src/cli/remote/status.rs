//! `afterwrite status`: prints the status page's verdict.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value as Json;

use super::client::ConnectionOptions;
use super::print;
use crate::control::wire::{Level, Verdict};

/// How long the process has for its answer.
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    connection: ConnectionOptions,
}

/// The part of the API's status that is printed.
#[derive(Deserialize)]
struct Status {
    verdict: Verdict,
    findings: Vec<Finding>,
}

#[derive(Deserialize)]
struct Finding {
    text: String,
    time: Option<Timestamp>,
}

/// An error that ends the command with the code 1 and no further message.
#[derive(Debug, thiserror::Error)]
#[error("something needs attention")]
pub struct NeedsAttention;

pub async fn status(Arguments { connection }: Arguments) -> anyhow::Result<()> {
    let client = connection.client()?;
    let asking = async { client.get(client.route("status")).await?.whole::<Json>().await };
    let silent = || format!("afterwrite at {} has not answered in {} s", client.url, TIMEOUT.as_secs());
    let answer = tokio::time::timeout(TIMEOUT, asking).await.ok().with_context(silent)??;
    let Status { verdict, findings } = Status::deserialize(&answer)
        .ok()
        .context("the running afterwrite is too old to give a verdict; restart it with this binary")?;
    if client.prints_json {
        print::json(&answer)?;
    } else {
        writeln!(io::stdout(), "{}", print::harmless(&verdict.text))?;
        for Finding { text, time } in findings {
            let time = time.map(|time| format!(" ({time:.0})")).unwrap_or_default();
            writeln!(io::stdout(), "- {}{time}", print::harmless(&text))?;
        }
    }
    if verdict.level == Level::Good { Ok(()) } else { Err(NeedsAttention.into()) }
}
