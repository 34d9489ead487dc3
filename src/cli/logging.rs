//! Sends logs to stderr, as text or JSON.

use std::io::{self, IsTerminal};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::config::{LogFormat, LogLevel, LogSettings};

static IS_JSON: AtomicBool = AtomicBool::new(false);

pub fn start(settings: LogSettings) {
    let level = match settings.level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    // Our own lines only: those of libraries can hold URLs and logins.
    let filtered =
        tracing_subscriber::registry().with(Targets::new().with_target(env!("CARGO_CRATE_NAME"), level));
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    match settings.format {
        LogFormat::Text => filtered.with(lines.with_ansi(io::stderr().is_terminal())).init(),
        LogFormat::Json => {
            IS_JSON.store(true, Relaxed);
            filtered.with(lines.json().flatten_event(true).with_span_list(false)).init();
        }
    }
}

/// Logs the error that ends the process, if plain text would break a JSON log. Returns whether it did.
pub fn fatal(error: &anyhow::Error) -> bool {
    let is_json = IS_JSON.load(Relaxed);
    if is_json {
        tracing::error!("{error:#}");
    }
    is_json
}
