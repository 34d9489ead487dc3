//! Accepts connections, with or without TLS, and follows changes to `[admin]`.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use axum::{Extension, Router};
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::info;

use super::{LINES_TYPE, Readiness};
use crate::config::Config;
use crate::control::Control;
use crate::net::TlsAcceptor;

const MAX_CONNECTIONS: usize = 256;
/// The time limit for the TLS handshake, and for each request's headers. The same limit ends an idle
/// connection.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEADERS_LEN: usize = 32 << 10;
/// The pause after accepting a connection has failed.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// The other end of a request's connection.
#[derive(Clone, Copy)]
pub(super) struct Peer(pub SocketAddr);

/// The admin HTTP server. Serving goes on after this value is dropped, so that probes are answered during a
/// stop.
pub struct Server {
    routes: Router,
    readiness: Readiness,
    /// The TLS acceptor for new connections. `None` for plain HTTP.
    tls: watch::Sender<Option<TlsAcceptor>>,
    /// The running listener's addresses, and the task that accepts its connections.
    accepting: Option<(Addresses, JoinHandle<()>)>,
}

/// A listener's address as configured and as bound. The two differ if the configured port is 0.
#[derive(Clone, Copy)]
struct Addresses {
    configured: SocketAddr,
    bound: SocketAddr,
}

impl Server {
    pub fn new(control: &Control) -> Self {
        let readiness = Readiness::default();
        Self {
            routes: super::routes(control, &readiness),
            readiness,
            tls: watch::Sender::new(None),
            accepting: None,
        }
    }

    pub fn readiness(&self) -> Readiness {
        self.readiness.clone()
    }

    /// Starts listening, or applies a changed address or TLS setting. After an error the server listens as
    /// before.
    pub async fn listen(&mut self, config: &Config) -> anyhow::Result<()> {
        let address = config.general.admin.listen;
        let tls = config.admin_acceptor()?;
        if self.accepting.as_ref().is_none_or(|(addresses, _)| addresses.configured != address) {
            // Close first, since the new address can have the port of the old.
            let former = self.close().await;
            if let Err(cause) = self.open(Addresses { configured: address, bound: address }).await {
                if let Some(former) = former {
                    self.open(former).await?;
                }
                return Err(cause);
            }
        }
        self.tls.send_replace(tls);
        Ok(())
    }

    /// Stops accepting connections, and returns the addresses that were in use.
    async fn close(&mut self) -> Option<Addresses> {
        let (addresses, task) = self.accepting.take()?;
        task.abort();
        // Wait until the task has dropped its socket. The result only says that it was aborted.
        let _ = task.await;
        Some(addresses)
    }

    /// Listens on `addresses.bound`, and starts the task that accepts connections.
    async fn open(&mut self, addresses: Addresses) -> anyhow::Result<()> {
        let address = addresses.bound;
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}, which is admin.listen (another afterwrite on this machine needs another port)"))?;
        let address = listener.local_addr()?;
        info!(%address, version = env!("CARGO_PKG_VERSION"), "serving /metrics, /healthz, /readyz and /api/v1");
        let task = tokio::spawn(accept(listener, self.routes.clone(), self.tls.subscribe()));
        self.accepting = Some((Addresses { bound: address, ..addresses }, task));
        Ok(())
    }
}

/// Whether a connection is being answered, and since when that is so. The connection that has been idle
/// longest sorts first.
type Activity = Arc<Mutex<(bool, Instant)>>;

/// Accepts connections, and serves each in a task of its own. At the limit, a new connection takes the place
/// of the one that has been idle longest, so that a probe never waits.
async fn accept(listener: TcpListener, routes: Router, tls: watch::Receiver<Option<TlsAcceptor>>) {
    let mut connections = Vec::<(JoinHandle<()>, Activity)>::new();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        connections.retain(|(task, _)| !task.is_finished());
        if connections.len() >= MAX_CONNECTIONS {
            let least_active =
                connections.iter().enumerate().min_by_key(|(_, (_, activity))| *activity.lock());
            if let Some((index, _)) = least_active {
                let (task, _) = connections.swap_remove(index);
                task.abort();
            }
        }
        let routes = routes.clone().layer(Extension(Peer(peer)));
        let tls = tls.borrow().clone();
        let activity = Activity::new((false, Instant::now()).into());
        let own_activity = activity.clone();
        let task = tokio::spawn(async move {
            // The connection also works without this option.
            let _ = stream.set_nodelay(true);
            match tls {
                None => serve(stream, routes, own_activity).await,
                Some(tls) => {
                    if let Ok(Ok(stream)) = timeout(GREETING_TIMEOUT, tls.accept(stream)).await {
                        serve(stream, routes, own_activity).await;
                    }
                }
            }
        });
        connections.push((task, activity));
    }
}

/// Serves the requests of one connection, and keeps its `activity` up to date.
async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    routes: Router,
    activity: Activity,
) {
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(move |request| {
        *activity.lock() = (true, Instant::now());
        let answer = routes.call(request);
        let activity = activity.clone();
        async move {
            answer.await.inspect(|reply| {
                let is_streaming = reply.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == LINES_TYPE);
                *activity.lock() = (is_streaming, Instant::now());
            })
        }
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(GREETING_TIMEOUT).max_buf_size(MAX_HEADERS_LEN);
    // A connection that fails is the client's concern.
    let _ = http.serve_connection(TokioIo::new(stream), service).await;
}
