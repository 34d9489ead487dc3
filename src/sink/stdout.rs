//! Prints each message on a line of its own.

use std::io::{self, Write};

use futures_util::future::BoxFuture;

use super::{Failure, Message, Sink};

pub struct StdoutSink;

impl Sink for StdoutSink {
    fn send<'a>(&'a self, message: &'a Message) -> BoxFuture<'a, Result<(), Failure>> {
        let line = [&*message.body(), b"\n"].concat();
        Box::pin(async {
            // A reader that stops reading blocks the write, which must not block other sinks.
            let written = tokio::task::spawn_blocking(move || io::stdout().write_all(&line)).await;
            written
                .map_err(Failure::retry)?
                .map_err(|cause| Failure::Hold { cause: format!("cannot write to stdout: {cause}") })
        })
    }

    fn probe(&self) -> BoxFuture<'_, Result<(), String>> {
        Box::pin(async { io::stdout().flush().map_err(|cause| cause.to_string()) })
    }
}
