//! The connections that all HTTP sinks share.
//!
//! A route here is a scheme, host and port. Requests are limited in total and for each route, and
//! each sink gets an equal part of both limits, so that one which hangs cannot starve another.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use reqwest::{Client, redirect};
use tokio::sync::{Semaphore, SemaphorePermit};
use url::Origin;

use super::Settings;
use crate::net::{TlsSettings, root_cause};
use crate::setting::{Invalid, Period};

const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Pool {
    size: usize,
    max_per_route: usize,
    sinks: usize,
    total: Arc<Semaphore>,
    /// Each route's limit and its number of sinks.
    routes: HashMap<Origin, (Arc<Semaphore>, usize)>,
    /// Sinks share connections unless they would make them differently.
    clients: Vec<(ClientKey, Client)>,
    former_clients: Vec<(ClientKey, Client)>,
}

#[derive(Clone, PartialEq)]
struct ClientKey {
    tls: Option<TlsSettings>,
    connect_timeout: Period,
    loopback: bool,
}

/// One sink's access to the pool.
pub(super) struct Share {
    pub client: Client,
    /// The sink's, its route's and the total. All take them in this order.
    limits: [Arc<Semaphore>; 3],
}

impl Share {
    pub async fn turn(&self) -> [Option<SemaphorePermit<'_>>; 3] {
        let [sink, route, total] = &self.limits;
        [sink.acquire().await.ok(), route.acquire().await.ok(), total.acquire().await.ok()]
    }
}

impl Pool {
    pub fn new(size: usize, max_per_route: usize, former: Option<&Self>) -> Self {
        let former = former.filter(|former| former.max_per_route == max_per_route);
        Self {
            size,
            max_per_route,
            sinks: 0,
            total: Arc::new(Semaphore::new(size)),
            routes: HashMap::new(),
            clients: Vec::new(),
            former_clients: former.map(|former| former.clients.clone()).unwrap_or_default(),
        }
    }

    pub fn take_over(&mut self) {
        self.former_clients.clear();
    }

    /// Announces a sink. The parts are worked out from those announced.
    pub fn expect_sink(&mut self, sink: &Settings) {
        self.sinks += 1;
        self.route(sink).1 += 1;
    }

    pub(super) fn share(&mut self, sink: &Settings) -> Result<Share, Invalid> {
        let (route, sinks_on_route) = self.route(sink).clone();
        let part = (self.max_per_route / sinks_on_route.max(1)).min(self.size / self.sinks.max(1)).max(1);
        let own = Arc::new(Semaphore::new(sink.pool_size.map_or(part, |size| size.0)));
        Ok(Share { client: self.client(sink)?, limits: [own, route, self.total.clone()] })
    }

    fn route(&mut self, sink: &Settings) -> &mut (Arc<Semaphore>, usize) {
        self.routes
            .entry(sink.endpoint.expose().origin())
            .or_insert_with(|| (Arc::new(Semaphore::new(self.max_per_route)), 0))
    }

    fn client(&mut self, sink: &Settings) -> Result<Client, Invalid> {
        let tls = (sink.endpoint.expose().scheme() == "https").then(|| sink.tls.clone());
        let key =
            ClientKey { tls, connect_timeout: sink.connect_timeout, loopback: sink.endpoint.is_loopback() };
        self.clients.extend(self.former_clients.extract_if(.., |(known, _)| *known == key));
        if let Some((_, client)) = self.clients.iter().find(|(known, _)| *known == key) {
            return Ok(client.clone());
        }
        let builder = Client::builder()
            // A followed redirect turns the POST into a GET, which can succeed without the points.
            .redirect(redirect::Policy::none())
            .connect_timeout(sink.connect_timeout.0)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(self.max_per_route)
            .tls_backend_preconfigured(sink.tls.connector()?);
        let builder = if key.loopback { builder.no_proxy() } else { builder };
        let client = builder.build().map_err(|cause| Invalid::new("", root_cause(&cause)))?;
        self.clients.push((key, client.clone()));
        Ok(client)
    }
}
