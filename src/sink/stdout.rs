//! Prints each message on a line of its own.

use std::io::{self, Write};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{Failure, Message, MessageFormat, Sink, SinkConfig, SinkContext, SinkType};
use crate::setting::table::typed;
use crate::setting::{Invalid, Keys};

pub const TYPE: SinkType = SinkType {
    name: "stdout",
    read: |table, _| Ok(Box::new(typed::<Settings>(table)?)),
    keys: Keys::of::<Settings>,
    formats: MessageFormat::JSON,
    database: None,
};

/// A send that has waited this long for another's write counts as failed, so that the operator is told.
const TURN_TIMEOUT: Duration = Duration::from_secs(10);

/// Lets one write run at a time, since a write blocks its thread for as long as nobody reads.
static TURN: Mutex<()> = Mutex::const_new(());
static CLOSED: LazyLock<CancellationToken> = LazyLock::new(CancellationToken::new);

/// Returns a token that is cancelled once a write has shown that the reader is gone for good.
pub fn closed() -> &'static CancellationToken {
    &CLOSED
}

/// The sink has no keys of its own.
#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Settings {}

impl SinkConfig for Settings {
    fn build(&self, _: &mut SinkContext<'_>) -> Result<Arc<dyn Sink>, Invalid> {
        Ok(Arc::new(StdoutSink))
    }
}

struct StdoutSink;

#[async_trait]
impl Sink for StdoutSink {
    async fn send(&self, message: &Message) -> Result<(), Failure> {
        let turn = timeout(TURN_TIMEOUT, TURN.lock()).await.map_err(|_| {
            Failure::retry("stdout is not being read; check the program that afterwrite's output is piped to")
        })?;
        let json = message.json();
        let written = tokio::task::spawn_blocking(move || {
            // The write holds the turn until it ends, even if the send is cancelled.
            let _turn = turn;
            io::stdout().lock().write_all(&[&*json, b"\n"].concat())
        });
        written.await.map_err(Failure::retry)?.map_err(|cause| {
            if cause.kind() == io::ErrorKind::BrokenPipe {
                CLOSED.cancel();
            }
            Failure::Hold { cause: format!("cannot write to stdout: {cause}") }
        })
    }

    async fn probe(&self) -> Result<(), String> {
        io::stdout().flush().map_err(|cause| cause.to_string())
    }
}
