//! Sends logs to stderr, as text or JSON.

use std::io::{self, IsTerminal};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::layer;
use tracing_subscriber::fmt::writer::MakeWriterExt;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Registry, reload};

use crate::config::{LogFormat, LogLevel, LogSettings};

static IS_JSON: AtomicBool = AtomicBool::new(false);
static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

/// It can be called again, with other settings.
pub fn start(settings: LogSettings) {
    let level = match settings.level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    // Our own lines only: those of libraries can hold URLs and logins.
    let filter = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    // Each format notes a span's fields as it begins, so both are there from the start.
    let writer = |is_json: bool| io::stderr.with_filter(move |_| IS_JSON.load(Relaxed) == is_json);
    IS_JSON.store(matches!(settings.format, LogFormat::Json), Relaxed);
    let handle = FILTER.get_or_init(|| {
        let (reloadable, handle) = reload::Layer::new(filter.clone());
        let text = layer().with_writer(writer(false)).with_target(false).log_internal_errors(false);
        let json = layer().with_writer(writer(true)).with_target(false).log_internal_errors(false);
        tracing_subscriber::registry()
            .with(reloadable)
            .with(text.with_ansi(io::stderr().is_terminal()))
            .with(json.json().flatten_event(true).with_span_list(false))
            .init();
        handle
    });
    let _always_there = handle.reload(filter);
}

/// Logs the error that ends the process, if plain text would break a JSON log. Returns whether it did.
pub fn fatal(error: &anyhow::Error) -> bool {
    let is_json = IS_JSON.load(Relaxed);
    if is_json {
        tracing::error!("{error:#}");
    }
    is_json
}
