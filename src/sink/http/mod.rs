//! Posts each message to an HTTP endpoint.

mod client;
mod pool;
mod settings;
mod transport;

use futures_util::future::BoxFuture;
use hyper::{Method, StatusCode};

pub use client::Client;
pub use pool::Pool;
pub use settings::Settings;

use super::{Failure, Message, Sink};

pub struct HttpSink(pub Client);

impl Sink for HttpSink {
    fn send<'a>(&'a self, message: &'a Message) -> BoxFuture<'a, Result<(), Failure>> {
        Box::pin(async { self.0.post(self.0.uri.clone(), message.body()).await.map(drop) })
    }

    /// Receivers answer a HEAD in many ways. Only a refused login says that a POST would fail too.
    fn probe(&self) -> BoxFuture<'_, Result<(), String>> {
        Box::pin(self.0.probe(Method::HEAD, self.0.uri.clone(), |status| status != StatusCode::UNAUTHORIZED))
    }
}
