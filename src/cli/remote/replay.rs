//! `afterwrite replay`: has a running process send a trigger's past again, and shows the progress.

use std::path::PathBuf;

use jiff::Timestamp;

use super::client::ConnectionOptions;
use super::progress::{follow, time};
use crate::config::Config;
use crate::control::wire::ReplayRequest;

#[derive(clap::Args)]
pub struct Arguments {
    /// The trigger's name
    trigger: String,
    /// Begin with the points that were read then: a time such as 2026-01-31T08:00:00Z, or how long ago, such as 2h
    #[arg(long, value_name = "TIME", value_parser = time)]
    from: Timestamp,
    /// End there, not now
    #[arg(long, value_name = "TIME", value_parser = time)]
    to: Option<Timestamp>,
    /// Only these of the trigger's series
    #[arg(long)]
    path: Option<String>,
    /// Print what would be sent, one JSON object a line, and send nothing
    #[arg(long)]
    dry_run: bool,
    /// Try the trigger's table in this file, such as an edited copy of the configuration
    #[arg(long, value_name = "FILE", requires = "dry_run")]
    edited: Option<PathBuf>,
    #[command(flatten)]
    connection: ConnectionOptions,
}

pub async fn replay(
    Arguments { trigger, from, to, path, dry_run, edited, connection }: Arguments,
) -> anyhow::Result<()> {
    let edited = edited.map(|file| Config::trigger_alone(&trigger, &file.into())).transpose()?;
    let client = connection.client()?;
    let answer = client.post("replay", &ReplayRequest { trigger, from, to, path, dry_run, edited }).await?;
    follow(answer, client.prints_json, dry_run).await
}
