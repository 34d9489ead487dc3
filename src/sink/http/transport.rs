//! Carries requests. reqwest does TLS and proxies; where neither is needed, hyper alone costs less.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use hyper::{Request, Response};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use reqwest::{Body, redirect};

use crate::net::{TlsConnector, TlsSettings, root_cause};
use crate::setting::{Invalid, Period};
use crate::sink::threads::{MAX_SENDER_THREADS, sender_thread_number};

const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// The time between TCP keep-alive probes. It equals reqwest's, so that a peer which has vanished shows
/// within a minute on either transport.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

/// The settings that decide how a connection is made. Sinks with equal keys share connections.
#[derive(Clone, PartialEq)]
pub struct ClientKey {
    pub tls: Option<TlsSettings>,
    pub connect_timeout: Period,
    pub has_proxy: bool,
}

/// An HTTP client for each of the senders' threads, since a connection is served by the thread that has opened it.
#[derive(Clone)]
pub struct Transport(Arc<[ThreadClient]>);

impl Transport {
    pub fn new(key: &ClientKey, max_idle: usize) -> Result<Self, Invalid> {
        let tls = key.tls.as_ref().map(TlsSettings::connector).transpose()?;
        (0..MAX_SENDER_THREADS)
            .map(|_| ThreadClient::new(key, tls.clone(), max_idle))
            .collect::<Result<_, _>>()
            .map(Self)
    }

    /// Sends a request. The error does not have the URL, which may hold a secret.
    pub async fn send(&self, request: Request<Body>) -> Result<Response<Body>, Box<dyn Error + Send + Sync>> {
        match self.0.get(sender_thread_number()).ok_or("this thread has no HTTP client")? {
            ThreadClient::Plain(client) => Ok(client.request(request).await?.map(Body::wrap)),
            ThreadClient::General(client) => {
                let reply = async { client.execute(request.try_into()?).await };
                Ok(reply.await.map_err(reqwest::Error::without_url)?.into())
            }
        }
    }
}

/// An HTTP client with its idle connections: hyper's, or reqwest's for TLS and proxies.
enum ThreadClient {
    Plain(Box<legacy::Client<HttpConnector, Body>>),
    General(reqwest::Client),
}

impl ThreadClient {
    /// Makes reqwest's client if there is a `tls` connector or a proxy, and otherwise hyper's.
    fn new(key: &ClientKey, tls: Option<TlsConnector>, max_idle: usize) -> Result<Self, Invalid> {
        if tls.is_none() && !key.has_proxy {
            let mut connector = HttpConnector::new();
            connector.set_connect_timeout(Some(key.connect_timeout.0));
            connector.set_keepalive(Some(KEEP_ALIVE));
            connector.set_keepalive_interval(Some(KEEP_ALIVE));
            connector.set_keepalive_retries(Some(3));
            connector.set_tcp_user_timeout(Some(2 * KEEP_ALIVE));
            connector.set_nodelay(true);
            let mut builder = legacy::Client::builder(TokioExecutor::new());
            builder
                .pool_timer(TokioTimer::new())
                .pool_idle_timeout(IDLE_TIMEOUT)
                .pool_max_idle_per_host(max_idle);
            return Ok(Self::Plain(builder.build(connector).into()));
        }
        let builder = reqwest::Client::builder()
            // A followed redirect turns the POST into a GET, which can succeed without the points.
            .redirect(redirect::Policy::none())
            .connect_timeout(key.connect_timeout.0)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(max_idle);
        let builder = if let Some(tls) = tls { tls.for_client(builder) } else { builder };
        let builder = if key.has_proxy { builder } else { builder.no_proxy() };
        builder.build().map(Self::General).map_err(|cause| Invalid::new("", root_cause(&cause)))
    }
}
