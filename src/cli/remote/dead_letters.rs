//! `afterwrite dead-letters`: lists, shows, resends and drops the dead letters of a running process.

use std::io::{self, Write};

use anyhow::ensure;
use serde_json::json;

use super::client::{ApiClient, ConnectionOptions};
use super::print;
use crate::control::wire::{Chosen, Letter, LetterList, Settled};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Option<DeadLetterCommand>,
    #[command(flatten)]
    connection: ConnectionOptions,
}

#[derive(clap::Subcommand)]
enum DeadLetterCommand {
    /// List them, oldest first. This is the default
    List(Page),
    /// Print one with its payload
    Show { id: u64 },
    /// Send them back to where they failed. One that is refused again is kept
    #[command(
        override_usage = "afterwrite dead-letters resend <ID... | --all | --source NAME | --trigger NAME | --sink NAME>"
    )]
    Resend(Choice),
    /// Remove them for good
    #[command(
        override_usage = "afterwrite dead-letters drop <ID... | --all | --source NAME | --trigger NAME | --sink NAME>"
    )]
    Drop(Choice),
}

#[derive(Default, clap::Args)]
struct Page {
    /// Begin after this id
    #[arg(long, value_name = "ID")]
    after: Option<u64>,
    /// The most to list, up to 1000 [default: 100]
    #[arg(long)]
    limit: Option<usize>,
    #[command(flatten)]
    origin: OriginArguments,
}

#[derive(Default, clap::Args)]
struct OriginArguments {
    /// Only those of this source or stream
    #[arg(long, value_name = "NAME")]
    source: Option<String>,
    /// Only those of this trigger
    #[arg(long, value_name = "NAME")]
    trigger: Option<String>,
    /// Only those of this sink
    #[arg(long, value_name = "NAME")]
    sink: Option<String>,
}

#[derive(clap::Args)]
struct Choice {
    #[arg(value_name = "ID", required_unless_present_any = ["all", "source", "trigger", "sink"])]
    ids: Vec<u64>,
    /// Every one
    #[arg(long, conflicts_with = "ids")]
    all: bool,
    #[command(flatten)]
    origin: OriginArguments,
}

pub async fn dead_letters(arguments: Arguments) -> anyhow::Result<()> {
    let client = arguments.connection.client()?;
    match arguments.action.unwrap_or(DeadLetterCommand::List(Page::default())) {
        DeadLetterCommand::List(page) => list(&client, page).await,
        DeadLetterCommand::Show { id } => show(&client, id).await,
        DeadLetterCommand::Resend(choice) => settle(&client, "resend", "Sent again", choice).await,
        DeadLetterCommand::Drop(choice) => settle(&client, "drop", "Dropped", choice).await,
    }
}

async fn list(client: &ApiClient, Page { after, limit, origin }: Page) -> anyhow::Result<()> {
    let parameters = [
        ("after", after.map(|id| id.to_string())),
        ("limit", limit.map(|limit| limit.to_string())),
        ("source", origin.source),
        ("trigger", origin.trigger),
        ("sink", origin.sink),
    ];
    let given = parameters.into_iter().filter_map(|(key, value)| Some((key, value?)));
    let mut url = client.route("dead-letters");
    url.query_pairs_mut().extend_pairs(given);
    let list: LetterList = client.get(url).await?.whole().await?;
    if client.prints_json {
        return print::json(&list);
    }
    let Some(last) = list.letters.last() else {
        return Ok(writeln!(io::stdout(), "There are no dead letters.")?);
    };
    let rows = list.letters.iter().map(|Letter { id, time, source, topic, trigger, sink, size, reason, .. }| {
        json!({
            "id": id, "time": format!("{time:.0}"), "source": source, "topic": topic, "trigger": trigger, "sink": sink,
            "size": size, "reason": shortened(reason),
        })
    });
    print::table(
        &["id", "time", "source", "topic", "trigger", "sink", "size", "reason"],
        &Vec::from_iter(rows),
    )?;
    writeln!(
        io::stderr(),
        "`afterwrite dead-letters show ID` prints a letter's points and its whole reason."
    )?;
    if list.has_more {
        writeln!(io::stderr(), "There are more: list --after {}", last.id)?;
    }
    Ok(())
}

/// Cuts a long reason for the list, and marks the cut.
fn shortened(reason: &str) -> String {
    let start = format!("{reason:.200}");
    if start.len() < reason.len() { start + "…" } else { start }
}

async fn show(client: &ApiClient, id: u64) -> anyhow::Result<()> {
    let letter: Letter = client.get(client.route(&format!("dead-letters/{id}"))).await?.whole().await?;
    if client.prints_json {
        return print::json(&letter);
    }
    let Letter { time, source, topic, trigger, sink, reason, payload, payload_base64, .. } = letter;
    let parts = [
        ("time", Some(time.to_string())),
        ("source", source),
        ("topic", topic),
        ("trigger", trigger),
        ("sink", sink),
        ("reason", Some(reason)),
        ("payload", payload),
        ("payload in base64", payload_base64),
    ];
    for (name, text) in parts {
        if let Some(text) = text {
            writeln!(io::stdout(), "{name}: {}", print::harmless(&text))?;
        }
    }
    Ok(())
}

/// Resends or drops the chosen letters, as `route` says, and prints their number after the words `done`.
/// Fails if any letter was refused again.
async fn settle(
    client: &ApiClient,
    route: &str,
    done: &str,
    Choice { ids, all, origin }: Choice,
) -> anyhow::Result<()> {
    let OriginArguments { source, trigger, sink } = origin;
    let answer =
        client.post(&format!("dead-letters/{route}"), &Chosen { ids, source, trigger, sink, all }).await?;
    let settled: Settled = answer.whole().await?;
    if client.prints_json {
        print::json(&settled)?;
    } else {
        for kept in &settled.reasons {
            print::warning(&format!("{} is kept: {}", kept.id, kept.reason))?;
        }
        writeln!(io::stdout(), "{done}: {}.", settled.done)?;
    }
    ensure!(settled.kept == 0, "refused again and kept: {}", settled.kept);
    Ok(())
}
