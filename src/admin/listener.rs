//! Accepts connections, with or without TLS, and follows changes to `[admin]`.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_native_tls::TlsAcceptor;
use tracing::info;

use super::Readiness;
use crate::config::Config;
use crate::control::Control;

const MAX_CONNECTIONS: usize = 256;
/// For the TLS handshake, and for each request's headers. It also ends an idle connection.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEADERS_LEN: usize = 32 << 10;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// The other end of a request's connection.
#[derive(Clone, Copy)]
pub(super) struct Peer(pub SocketAddr);

/// It goes on serving when it is dropped, so that probes are answered during a stop.
pub struct Server {
    routes: Router,
    readiness: Readiness,
    tls: watch::Sender<Option<TlsAcceptor>>,
    /// The address as it is configured and as it is bound.
    accepting: Option<([SocketAddr; 2], JoinHandle<()>)>,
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

    /// After an error it listens as before.
    pub async fn listen(&mut self, config: &Config) -> anyhow::Result<()> {
        let (admin, tls) = (&config.general.admin, config.admin_acceptor()?);
        if self.accepting.as_ref().is_none_or(|([configured, _], _)| *configured != admin.listen) {
            // The new address can have the port of the old.
            let former = self.close().await;
            if let Err(cause) = self.open([admin.listen; 2]).await {
                if let Some(former) = former {
                    self.open(former).await?;
                }
                return Err(cause);
            }
        }
        self.tls.send_replace(tls.map(TlsAcceptor::from));
        Ok(())
    }

    async fn close(&mut self) -> Option<[SocketAddr; 2]> {
        let (addresses, task) = self.accepting.take()?;
        task.abort();
        let _aborted = task.await;
        Some(addresses)
    }

    async fn open(&mut self, [configured, address]: [SocketAddr; 2]) -> anyhow::Result<()> {
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}, which is admin.listen"))?;
        let address = listener.local_addr()?;
        info!(%address, version = env!("CARGO_PKG_VERSION"), "serving /metrics, /healthz, /readyz and /api/v1");
        self.accepting = Some((
            [configured, address],
            tokio::spawn(accept(listener, self.routes.clone(), self.tls.subscribe())),
        ));
        Ok(())
    }
}

async fn accept(listener: TcpListener, routes: Router, tls: watch::Receiver<Option<TlsAcceptor>>) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((stream, peer)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        let (routes, tls) = (routes.clone().layer(Extension(Peer(peer))), tls.borrow().clone());
        tokio::spawn(async move {
            let _held = (place, stream.set_nodelay(true));
            match tls {
                None => serve(stream, routes).await,
                Some(tls) => {
                    if let Ok(Ok(stream)) = timeout(GREETING_TIMEOUT, tls.accept(stream)).await {
                        serve(stream, routes).await;
                    }
                }
            }
        });
    }
}

async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, routes: Router) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(GREETING_TIMEOUT).max_buf_size(MAX_HEADERS_LEN);
    let _the_client_s_affair =
        http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes)).await;
}
