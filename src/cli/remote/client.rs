//! The HTTP client with which commands call the API of a running process.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, Response, StatusCode, redirect};
use serde::Serialize;
use serde::de::DeserializeOwned;
use url::Url;

use crate::admin::LINES_TYPE;
use crate::cli::BadUsage;
use crate::control::wire::{Line, Problem};
use crate::net::{SecretUrl, TlsSettings, root_cause};

pub(super) const DEFAULT_URL: &str = "http://127.0.0.1:9667";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(
    next_help_heading = "Connection",
    after_help = "A password comes from AFTERWRITE_PASSWORD or the terminal, and a token from AFTERWRITE_TOKEN."
)]
pub struct ConnectionOptions {
    /// Where afterwrite listens
    #[arg(
        long,
        global = true,
        env = "AFTERWRITE_URL",
        hide_env_values = true,
        default_value = DEFAULT_URL
    )]
    url: String,
    /// Log in as this user
    #[arg(long, global = true, env = "AFTERWRITE_USER", value_name = "NAME")]
    user: Option<String>,
    /// Trust the authority in this PEM file
    #[arg(long, global = true, env = "AFTERWRITE_CA_FILE", value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Print the API's JSON as it is
    #[arg(long, global = true)]
    json: bool,
}

/// The credentials that each request carries.
enum Login {
    /// A user's name and password.
    Password(String, String),
    Token(String),
}

/// A client for the API of one running process.
pub struct ApiClient {
    http: reqwest::Client,
    pub url: SecretUrl,
    login: Option<Login>,
    /// Whether `--json` was given.
    pub prints_json: bool,
}

/// The API's answer to a request that it did not carry out.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.error)]
pub struct Refused(pub Problem, pub StatusCode);

impl ConnectionOptions {
    /// Builds the client. Asks for the password on the terminal if a user is named without one.
    pub fn client(self) -> anyhow::Result<ApiClient> {
        let url = SecretUrl::try_from(self.url).map_err(|problem| BadUsage(format!("--url: {problem}")))?;
        let mut http = reqwest::Client::builder()
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            // A prompt can sit idle for longer than the server waits.
            .pool_max_idle_per_host(0);
        if self.ca_file.is_some() || url.expose().scheme() == "https" {
            let option = if self.ca_file.is_some() { "--ca-file" } else { "--url" };
            let tls = TlsSettings::trusting(self.ca_file.map(Into::into)).connector();
            http =
                tls.map_err(|invalid| BadUsage(format!("{option}: {}", invalid.problem)))?.for_client(http);
        }
        let login = match (self.user, std::env::var("AFTERWRITE_PASSWORD")) {
            (Some(user), Ok(password)) => Some(Login::Password(user, password)),
            (Some(user), Err(_)) if io::stdin().is_terminal() => {
                Some(Login::Password(user, rpassword::prompt_password("Password: ")?))
            }
            (Some(_), Err(_)) => {
                return Err(BadUsage("--user needs AFTERWRITE_PASSWORD, or a terminal".into()).into());
            }
            (None, _) => {
                std::env::var("AFTERWRITE_TOKEN").ok().map(|token| Login::Token(token.trim().into()))
            }
        };
        let http = if url.is_loopback() { http.no_proxy() } else { http };
        let http = http.build()?;
        Ok(ApiClient { http, url, login, prints_json: self.json })
    }
}

/// Returns the URL of a route of the server at `url`, which may end in `/api/v1` already.
pub(super) fn route_url(url: &SecretUrl, route: &str) -> Url {
    let mut url = url.expose().clone();
    url.set_path(&format!("{}/{route}", url.path().trim_end_matches('/').trim_end_matches("/api/v1")));
    url
}

impl ApiClient {
    /// Returns the URL of a route under `/api/v1`.
    pub fn route(&self, route: &str) -> Url {
        route_url(&self.url, &format!("api/v1/{route}"))
    }

    pub async fn get(&self, url: Url) -> anyhow::Result<ResponseBody> {
        self.send(Method::GET, url, Vec::new()).await
    }

    pub async fn post(&self, route: &str, body: &impl Serialize) -> anyhow::Result<ResponseBody> {
        self.send(Method::POST, self.route(route), serde_json::to_vec(body)?).await
    }

    /// Sends a request with the login. An error answer of the API becomes [`Refused`].
    async fn send(&self, method: Method, url: Url, body: Vec<u8>) -> anyhow::Result<ResponseBody> {
        let request = self.http.request(method, url).header(CONTENT_TYPE, "application/json").body(body);
        let request = match &self.login {
            Some(Login::Password(user, password)) => request.basic_auth(user, Some(password)),
            Some(Login::Token(token)) => request.bearer_auth(token),
            None => request,
        };
        let unreachable = |cause: reqwest::Error| {
            anyhow!(
                "cannot reach afterwrite at {}: {}; --url says where it listens",
                self.url,
                root_cause(&cause.without_url())
            )
        };
        let response = request.send().await.map_err(unreachable)?;
        let status = response.status();
        if status.is_success() {
            return Ok(ResponseBody { response, unread: Vec::new(), start: 0 });
        }
        let problem =
            response.bytes().await.ok().and_then(|body| serde_json::from_slice::<Problem>(&body).ok());
        let mut problem = problem
            .with_context(|| format!("{} answered {status}, which is not afterwrite's API", self.url))?;
        if status == StatusCode::UNAUTHORIZED && self.login.is_none() {
            problem.error += "; give --user, or set AFTERWRITE_TOKEN";
        }
        Err(Refused(problem, status).into())
    }
}

/// A successful response, whose body is read either whole or line by line.
pub struct ResponseBody {
    response: Response,
    /// The received bytes of a streamed body. Those from `start` on are not yet parsed.
    unread: Vec<u8>,
    /// The offset of the next line in `unread`.
    start: usize,
}

impl ResponseBody {
    /// Whether the body is a stream of JSON lines.
    pub fn has_lines(&self) -> bool {
        self.response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == LINES_TYPE)
    }

    /// Reads the whole body as one JSON value.
    pub async fn whole<T: DeserializeOwned>(self) -> anyhow::Result<T> {
        let body = self.response.bytes().await.map_err(reqwest::Error::without_url)?;
        serde_json::from_slice(&body).context("the answer is not afterwrite's (check --url)")
    }

    /// Reads the next line of a streamed body, and turns [`Line::Error`] into an error. Do not call this
    /// again after [`Line::Done`].
    pub async fn line(&mut self) -> anyhow::Result<Line> {
        let mut searched = self.start;
        loop {
            let rest = self.unread.get(searched..).unwrap_or_default();
            let Some(end) = rest.iter().position(|byte| *byte == b'\n').map(|len| searched + len) else {
                self.unread.drain(..self.start);
                self.start = 0;
                searched = self.unread.len();
                let chunk = self.response.chunk().await.ok().flatten().context("afterwrite has hung up")?;
                self.unread.extend(chunk);
                continue;
            };
            let line = self.unread.get(self.start..end).unwrap_or_default();
            self.start = end + 1;
            searched = self.start;
            if line.is_empty() {
                continue;
            }
            match serde_json::from_slice(line) {
                Ok(Line::Error(cause)) => bail!(cause),
                line => return line.context("the answer is not afterwrite's"),
            }
        }
    }
}
