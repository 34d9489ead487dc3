//! The `alertmanager` sink's settings.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::AlertmanagerSink;
use crate::codec::Format;
use crate::setting::table::{Table, typed_part};
use crate::setting::{self, Invalid, Keys, Period};
use crate::sink::{Encoder, MessageFormat, Sink, SinkConfig, SinkContext, http};

/// The Alertmanager instances, and how often all alerts are posted to them again.
#[derive(Debug, PartialEq)]
pub struct Settings {
    pub instances: Vec<http::Settings>,
    pub repeat: Duration,
}

/// The keys that an `http` sink lacks. Each instance takes the others as an `http` sink does.
#[derive(Deserialize, JsonSchema)]
struct OwnKeys {
    /// The URL of every instance of the Alertmanager cluster, not of a load balancer. `/api/v2/alerts` is
    /// added to each.
    #[serde(deserialize_with = "setting::list")]
    endpoints: Vec<String>,
    /// How often firing alerts are posted again, so that they do not expire. The default is "30s".
    #[serde(default = "Period::seconds::<30>")]
    repeat: Period,
}

impl Settings {
    pub fn keys() -> Keys {
        Keys::of::<OwnKeys>().and(Keys::of::<http::Settings>().optional(|key| key != "endpoint"))
    }

    pub fn read(table: Table) -> Result<Self, Invalid> {
        if table.contains_key("endpoint") {
            return Err(Invalid::new("endpoint", "unknown key; did you mean `endpoints`?"));
        }
        typed_part(table, |OwnKeys { endpoints, repeat }, table| {
            if endpoints.is_empty() {
                return Err(Invalid::new("endpoints", "needs the URL of at least one Alertmanager"));
            }
            let instance = |endpoint: String| {
                let mut table = table.clone();
                table.insert("endpoint".into(), endpoint.into());
                http::Settings::read(table).map_err(|invalid| {
                    if invalid.key == "endpoint" {
                        Invalid::new("endpoints", invalid.problem)
                    } else {
                        invalid
                    }
                })
            };
            let instances = endpoints.into_iter().map(instance).collect::<Result<_, _>>()?;
            Ok(Self { instances, repeat: repeat.positive("repeat")? })
        })
    }
}

impl SinkConfig for Settings {
    fn build(&self, context: &mut SinkContext<'_>) -> Result<Arc<dyn Sink>, Invalid> {
        if context.has_same_pools
            && let Some(sink) = context.unchanged
        {
            return Ok(sink.clone());
        }
        let former = context.former.and_then(|former| (&**former as &dyn Any).downcast_ref());
        Ok(Arc::new(AlertmanagerSink::new(self, context.http, former)?))
    }

    fn choose_encoder(&self, _: MessageFormat) -> Encoder {
        Encoder::Json(Format::Alerts)
    }

    fn repeats_alerts(&self) -> bool {
        true
    }

    fn http_servers(&self) -> &[http::Settings] {
        &self.instances
    }
}
