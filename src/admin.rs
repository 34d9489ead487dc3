//! The HTTP routes for probes and Prometheus.
//!
//! - `GET /healthz`: 200 while the process runs.
//! - `GET /readyz`: 200 once the sources have started, 503 before that and during a stop.
//! - `GET /metrics`
//!
//! A sink that is down fails neither probe: as a sidecar, our readiness is the database pod's.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use axum::Router;
use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::get;
use hyper::StatusCode;
use hyper::header::CONTENT_TYPE;
use tokio::net::TcpListener;

use crate::metrics::Metrics;
use crate::runtime::DeliveryState;

#[derive(Clone)]
pub struct Admin {
    pub ready: Arc<AtomicBool>,
    pub metrics: Metrics,
    pub delivery: DeliveryState,
}

impl Admin {
    pub async fn serve(self, listener: TcpListener) -> std::io::Result<()> {
        let routes = Router::new()
            .route("/healthz", get("ok\n"))
            .route("/readyz", get(ready))
            .route("/metrics", get(metrics));
        axum::serve(listener, routes.with_state(self)).await
    }
}

async fn ready(State(admin): State<Admin>) -> impl IntoResponse {
    match admin.ready.load(Relaxed) {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "starting or stopping\n"),
    }
}

async fn metrics(State(admin): State<Admin>) -> Result<impl IntoResponse, StatusCode> {
    let text = tokio::task::spawn_blocking(move || {
        admin.delivery.measure();
        admin.metrics.render()
    });
    let text = text.await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}
