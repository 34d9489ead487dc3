//! Gets Avro schemas from a registry with Confluent's API, and keeps them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use reqwest::StatusCode;
use serde::Deserialize;
use tokio::runtime::Handle;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::PrepareError::{self, Malformed, Unavailable};
use crate::codec::stream::{AvroSchema, MAX_SCHEMA_LEN};
use crate::net::{SecretUrl, root_cause};

/// How long the registry has for a schema with all that it refers to.
const TIMEOUT: Duration = Duration::from_secs(5);
/// The most schemas that one may refer to, directly or not.
const MAX_REFERENCES: usize = 100;
/// Once the schemas that are kept have this many bytes of text, they are forgotten and fetched anew.
const MAX_KEPT_LEN: usize = 4 << 20;
/// The registry's codes for a subject, a version and a schema that it does not have. A 404 without one of these comes
/// from a wrong URL.
const NOT_FOUND: [u32; 3] = [40401, 40402, 40403];

/// The registry's answer for one schema.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Registered {
    schema: String,
    /// Left out for Avro.
    schema_type: Option<String>,
    #[serde(default)]
    references: Vec<Reference>,
}

/// Another schema, whose named types a schema uses.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
struct Reference {
    subject: String,
    version: i32,
}

#[derive(Deserialize)]
struct ErrorReply {
    error_code: u32,
}

/// A schema registry, and the schemas that it has given.
pub(super) struct Registry {
    url: SecretUrl,
    schemas: HashMap<u32, Arc<AvroSchema>>,
    kept_len: usize,
    /// The HTTP client, which is made for the first request.
    client: Option<reqwest::Client>,
}

impl Registry {
    pub fn new(url: SecretUrl) -> Self {
        Self { url, schemas: HashMap::default(), kept_len: 0, client: None }
    }

    pub fn known(&self, id: u32) -> Option<Arc<AvroSchema>> {
        self.schemas.get(&id).cloned()
    }

    /// Asks the registry for a schema, and blocks until it has answered.
    pub fn fetch(&mut self, id: u32, abort: &CancellationToken) -> Result<Arc<AvroSchema>, PrepareError> {
        // The registry's ids are signed, and it answers another as it does a wrong URL.
        if i32::try_from(id).is_err() {
            return Err(Malformed(format!("no schema has the id {id}")));
        }
        let runtime = Handle::try_current().map_err(|_| self.unavailable("this command contacts nothing"))?;
        let texts =
            runtime.block_on(abort.run_until_cancelled(async { timeout(TIMEOUT, self.texts(id)).await }));
        let mut texts = texts.and_then(Result::ok).ok_or_else(|| self.unavailable("no answer in time"))??;
        let len = texts.iter().map(String::len).sum::<usize>();
        let own = texts.pop().unwrap_or_default();
        let schema = AvroSchema::parse_after(&texts, own.as_bytes());
        let schema = Arc::new(schema.map_err(|problem| format!("the schema {id}: {problem}"))?);
        if self.kept_len > MAX_KEPT_LEN {
            self.schemas.clear();
            self.kept_len = 0;
        }
        self.kept_len += len;
        self.schemas.insert(id, schema.clone());
        Ok(schema)
    }

    /// Returns the texts of a schema and of all that it refers to, each after those that it uses.
    async fn texts(&mut self, id: u32) -> Result<Vec<String>, PrepareError> {
        let mut texts = Vec::new();
        let mut seen = BTreeSet::new();
        let mut unfinished = vec![self.get(&["schemas", "ids", &id.to_string()]).await?];
        let mut len = 0;
        while let Some(mut schema) = unfinished.pop() {
            let Some(reference) = schema.references.pop() else {
                texts.push(schema.schema);
                continue;
            };
            unfinished.push(schema);
            if seen.insert(reference.clone()) {
                let Reference { subject, version } = reference;
                let used = self.get(&["subjects", &subject, "versions", &version.to_string()]).await?;
                len += used.schema.len();
                unfinished.push(used);
            }
            if seen.len() > MAX_REFERENCES || len > MAX_SCHEMA_LEN {
                return Err(Malformed(format!(
                    "the schema {id} refers to more than {MAX_REFERENCES} others, or has more than 1 MiB with them"
                )));
            }
        }
        Ok(texts)
    }

    async fn get(&mut self, path: &[&str]) -> Result<Registered, PrepareError> {
        let (status, body) =
            self.request(path).await.map_err(|cause| self.unavailable(&root_cause(&*cause)))?;
        let name = path.join("/");
        let Some(body) = body else {
            return Err(Malformed(format!(
                "the schema registry's reply for {name:.200} is larger than 1 MiB"
            )));
        };
        if status == StatusCode::UNPROCESSABLE_ENTITY
            || serde_json::from_slice(&body)
                .is_ok_and(|reply: ErrorReply| NOT_FOUND.contains(&reply.error_code))
        {
            return Err(Malformed(format!("the schema registry has no {name:.200}")));
        }
        let registered = serde_json::from_slice::<Registered>(&body).ok().filter(|_| status.is_success());
        let wrong =
            || self.unavailable(&format!("it answers {status}, with no schema; check its URL and login"));
        let registered = registered.ok_or_else(wrong)?;
        match registered.schema_type.as_deref() {
            None | Some("AVRO") => Ok(registered),
            Some(other) => {
                Err(Malformed(format!("{name:.200} is a schema of the type {other:.20}, not of Avro")))
            }
        }
    }

    /// Makes a GET request, with any login that the URL has. The body is `None` if it is too long for a schema. An
    /// error does not have the URL.
    async fn request(&mut self, path: &[&str]) -> anyhow::Result<(StatusCode, Option<bytes::Bytes>)> {
        let mut url = self.url.expose().clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        let client = match self.client.take() {
            Some(client) => client,
            None if self.url.is_loopback() => reqwest::Client::builder().no_proxy().build()?,
            None => reqwest::Client::builder().build()?,
        };
        let request = self.client.insert(client).get(url);
        let request = request.header("Accept", "application/vnd.schemaregistry.v1+json, application/json");
        let reply = request.send().await.map_err(reqwest::Error::without_url)?;
        let status = reply.status();
        // The schema is a JSON string within the reply, whose escapes make it longer.
        let body = Limited::new(reqwest::Body::from(reply), 2 * MAX_SCHEMA_LEN).collect().await;
        match body {
            Ok(body) => Ok((status, Some(body.to_bytes()))),
            Err(cause) if cause.is::<LengthLimitError>() && status.is_success() => Ok((status, None)),
            Err(cause) => Err(anyhow::Error::from_boxed(cause)),
        }
    }

    fn unavailable(&self, cause: &str) -> PrepareError {
        Unavailable(format!("cannot use the schema registry {}: {cause}", self.url))
    }
}
