//! The `cassandra` source's settings.

use schemars::JsonSchema;
use serde::Deserialize;

use super::log::ColumnName;
use crate::model::Precision;
use crate::net::cql::Nodes;
use crate::setting::{self, FilePath, Period};
use crate::source::Start;

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    #[serde(skip)]
    pub nodes: Nodes,
    pub(super) dir: FilePath,
    /// Unlike a WAL, the folder holds only what nobody has read, and passing over it deletes it.
    #[serde(default = "beginning", deserialize_with = "setting::any_case")]
    pub(super) start: Start,
    #[serde(default, deserialize_with = "setting::any_case")]
    pub precision: Precision,
    #[serde(default, deserialize_with = "setting::list")]
    pub(super) time_columns: Vec<ColumnName>,
    #[serde(default = "yes")]
    pub(super) release: bool,
    #[serde(default = "half_a_second")]
    pub rescan_interval: Period,
}

fn beginning() -> Start {
    Start::Beginning
}

fn yes() -> bool {
    true
}

fn half_a_second() -> Period {
    Period::millis(500)
}

impl Settings {
    pub fn validate(&self) -> Result<(), setting::Invalid> {
        let mut tables = std::collections::BTreeSet::new();
        if let Some(again) = self.time_columns.iter().find(|one| !tables.insert((&one.keyspace, &one.table)))
        {
            return Err(setting::Invalid::new(
                "time_columns",
                format!("names two columns of {}", again.table),
            ));
        }
        self.rescan_interval.positive("rescan_interval")?;
        self.nodes.validate()
    }
}
