//! `afterwrite demo`: runs the real pipeline on a simulated plant, with a receiver that prints what it gets.

use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::Context;
use axum::Router;
use axum::extract::State;
use axum::routing::post;
use hyper::StatusCode;
use tokio::net::TcpListener;

use super::{DEFAULT_CONFIG, run};
use crate::sink::stdout;

/// The receiver of points is down for the last [`OUTAGE`] of each such period.
const PERIOD: Duration = Duration::from_secs(30);
const OUTAGE: Duration = Duration::from_secs(6);

#[derive(clap::Args)]
pub struct Arguments {
    /// The address of the status page
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9667")]
    listen: SocketAddr,
}

pub async fn demo(Arguments { listen }: Arguments) -> anyhow::Result<()> {
    std::net::TcpListener::bind(listen).with_context(|| {
        format!("the status page cannot listen on {listen}; give --listen another address")
    })?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("the receiver cannot listen")?;
    let folder = tempfile::Builder::new()
        .prefix("afterwrite-demo-")
        .tempdir()
        .context("cannot make a temporary folder")?;
    let file = folder.path().join(DEFAULT_CONFIG);
    let config = include_str!("afterwrite.toml").replace("LISTEN", &listen.to_string());
    std::fs::write(&file, config.replace("RECEIVER", &listener.local_addr()?.to_string()))?;
    let receiver = Router::new().route("/points", post(take_points)).route("/alerts", post(print));
    tokio::spawn(axum::serve(listener, receiver.with_state(Instant::now())).into_future());

    writeln!(
        io::stderr(),
        "This is a simulated plant. Each line below is a request that afterwrite has delivered.
Among the points, look for root.averages, which has the boiler's average of 10 s, and for the alert
`overheat`, which fires above 100 degrees, every 40 s. The receiver is down for {} s of every {}.
Ctrl-C ends the demo.

  The status page:    http://{listen}
  The triggers:       {} (edit it while it runs)
  Follow the points:  afterwrite trace root.plant.boiler --url http://{listen}
",
        OUTAGE.as_secs(),
        PERIOD.as_secs(),
        file.display()
    )?;
    // A reader such as `head` ends the demo by leaving.
    stdout::closed().run_until_cancelled(run::run_file(file)).await.unwrap_or(Ok(()))
}

async fn take_points(State(began): State<Instant>, body: String) -> StatusCode {
    let is_down = began.elapsed().as_secs() % PERIOD.as_secs() >= (PERIOD - OUTAGE).as_secs();
    if is_down { StatusCode::SERVICE_UNAVAILABLE } else { print(body).await }
}

async fn print(body: String) -> StatusCode {
    let printed = tokio::task::spawn_blocking(move || writeln!(io::stdout(), "{body}")).await;
    if !matches!(printed, Ok(Ok(()))) {
        stdout::closed().cancel();
    }
    StatusCode::OK
}
