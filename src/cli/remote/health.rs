//! `afterwrite health`: checks that a running process answers at `/healthz`.

use std::time::Duration;

use anyhow::anyhow;

use super::client::{DEFAULT_URL, route_url};
use crate::cli::BadUsage;
use crate::net::{SecretUrl, accepting_any_certificate, root_cause};

const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Arguments {
    /// Where afterwrite listens
    #[arg(long, env = "AFTERWRITE_URL", hide_env_values = true, default_value = DEFAULT_URL)]
    url: String,
}

pub async fn health(arguments: Arguments) -> anyhow::Result<()> {
    let url = SecretUrl::try_from(arguments.url).map_err(|problem| BadUsage(format!("--url: {problem}")))?;
    // On loopback any certificate is accepted: one seldom names that address, and nothing is sent or shown.
    let client = reqwest::Client::builder().no_proxy().timeout(TIMEOUT);
    let client = if url.is_loopback() { accepting_any_certificate(client) } else { client };
    let answer = client.build()?.get(route_url(&url, "healthz")).send().await;
    answer
        .and_then(reqwest::Response::error_for_status)
        .map(drop)
        .map_err(|cause| anyhow!("afterwrite does not answer at {url}: {}", root_cause(&cause.without_url())))
}
