//! The `cassandra` sink's settings.

use schemars::JsonSchema;
use scylla::statement::Consistency;
use serde::Deserialize;

use crate::model::Pattern;
use crate::net::cql::Nodes;
use crate::setting::{self, Invalid, Period};
use crate::sql::cql::written_table;

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Level {
    One,
    LocalOne,
    Quorum,
    #[default]
    LocalQuorum,
    EachQuorum,
    All,
}

impl From<Level> for Consistency {
    fn from(level: Level) -> Self {
        match level {
            Level::One => Self::One,
            Level::LocalOne => Self::LocalOne,
            Level::Quorum => Self::Quorum,
            Level::LocalQuorum => Self::LocalQuorum,
            Level::EachQuorum => Self::EachQuorum,
            Level::All => Self::All,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    #[serde(skip)]
    pub nodes: Nodes,
    /// For each point. Without it the sink takes only the statements of scripts.
    pub statement: Option<String>,
    #[serde(default, deserialize_with = "setting::any_case")]
    pub(super) consistency: Level,
    pub(super) datacenter: Option<String>,
    #[serde(default = "Period::seconds::<30>")]
    pub(super) timeout: Period,
}

impl Settings {
    pub fn validate(&self) -> Result<(), Invalid> {
        self.statement
            .as_deref()
            .map(written_table)
            .transpose()
            .map_err(|problem| Invalid::new("statement", problem))?;
        self.timeout.positive("timeout")?;
        self.nodes.validate()
    }

    /// Covers the series of the table that points go to.
    pub fn table(&self) -> Option<Pattern> {
        written_table(self.statement.as_ref()?).ok()
    }
}
