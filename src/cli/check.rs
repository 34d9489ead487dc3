//! `afterwrite check`: checks a configuration without running it, and can probe its sources and sinks.

use std::io::{self, Write};

use anyhow::ensure;
use futures_util::future::join_all;

use super::{BadUsage, ConfigFile, sample};
use crate::config::is_reserved;
use crate::setting::suggest;
use crate::topology::build_sinks;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    file: ConfigFile,
    /// Also reach every source and sink. No point is read or sent
    #[arg(long)]
    connect: bool,
    /// Then send this sink one marked sample, and print the request and the reply
    #[arg(long, value_name = "SINK", requires = "connect")]
    send: Option<String>,
}

pub async fn check(arguments: Arguments) -> anyhow::Result<()> {
    let config = arguments.file.load()?;
    let sinks = build_sinks(&config, None).map_err(|invalid| config.places.locate(&invalid))?.by_name;
    let chosen = arguments.send.as_deref().map(|name| {
        let unknown = || {
            BadUsage(format!("there is no sink {name}{}", suggest(name, sinks.keys().map(String::as_str))))
        };
        sinks.get_key_value(name).ok_or_else(unknown)
    });
    let chosen = chosen.transpose()?;
    config.admin_acceptor()?;
    let mut warnings = config.warnings();
    if config.general.data_dir.is_none() {
        warnings.push("data_dir is not set, so only `run --once` can use this file".into());
    }
    let mut sources = Vec::new();
    let mut unchecked = Vec::new();
    for (name, settings) in &config.sources {
        // A file may be checked on another machine than the one that it is for.
        if (!arguments.connect || chosen.is_some())
            && let Some(reason) = settings.why_not_here()
        {
            warnings.push(format!("source {name}: {reason}"));
            unchecked.push(name.as_str());
            continue;
        }
        let source = settings.prepare_as(name).map_err(|invalid| config.places.locate(&invalid))?;
        warnings.extend(source.advice().iter().map(|advice| format!("source {name}: {advice}")));
        sources.push((name, source));
    }
    for warning in &warnings {
        writeln!(io::stderr(), "warning: {warning}")?;
    }
    let counts = format!(
        "sources: {}, triggers: {}, sinks: {}",
        config.sources.len(),
        config.triggers.keys().filter(|name| !is_reserved(name)).count(),
        sinks.len()
    );
    let file = arguments.file.config.display();
    if unchecked.is_empty() {
        writeln!(io::stdout(), "{file} is valid ({counts})")?;
    } else {
        let names = unchecked.join(", ");
        writeln!(
            io::stdout(),
            "{file} cannot run on this machine, which lacks the files of the source {names}. The rest is valid ({counts})"
        )?;
    }
    if !arguments.connect {
        return Ok(());
    }

    let sources = join_all(
        sources.into_iter().map(async |(name, source)| (format!("source {name}"), source.probe().await)),
    );
    // The sample is a better test of its sink than a probe.
    let others = sinks.iter().filter(|(name, _)| Some(*name) != arguments.send.as_ref());
    let sinks = join_all(others.map(async |(name, sink)| (format!("sink {name}"), sink.probe().await)));
    let (sources, sinks) = tokio::join!(sources, sinks);
    let mut unreachable = Vec::new();
    for (name, result) in sources.into_iter().chain(sinks) {
        writeln!(io::stdout(), "{name}: {}", result.as_ref().map_or_else(String::as_str, |()| "reached"))?;
        if result.is_err() {
            unreachable.push(name);
        }
    }
    if let Some((name, sink)) = chosen {
        sample::send(&config, name, sink).await?;
    }
    ensure!(unreachable.is_empty(), "the check has failed for the {}", unreachable.join(", "));
    Ok(())
}
