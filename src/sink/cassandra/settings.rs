//! The `cassandra` sink's settings.

use std::sync::Arc;

use schemars::JsonSchema;
use scylla::statement::Consistency;
use serde::Deserialize;

use super::CassandraSink;
use super::markers::Marker;
use crate::matching::Pattern;
use crate::model::Precision;
use crate::net::Database;
use crate::net::cql::Nodes;
use crate::setting::table::Table;
use crate::setting::{self, Invalid, Period};
use crate::sink::{Encoder, MessageFormat, Sink, SinkConfig, SinkContext};
use crate::sql::cql::{CqlToken, tokens, written_table};

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum ConsistencyLevel {
    One,
    LocalOne,
    Quorum,
    #[default]
    LocalQuorum,
    EachQuorum,
    All,
}

impl From<ConsistencyLevel> for Consistency {
    fn from(level: ConsistencyLevel) -> Self {
        match level {
            ConsistencyLevel::One => Self::One,
            ConsistencyLevel::LocalOne => Self::LocalOne,
            ConsistencyLevel::Quorum => Self::Quorum,
            ConsistencyLevel::LocalQuorum => Self::LocalQuorum,
            ConsistencyLevel::EachQuorum => Self::EachQuorum,
            ConsistencyLevel::All => Self::All,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    #[serde(skip)]
    pub nodes: Nodes,
    /// An INSERT, UPDATE or DELETE that is run for each point, with markers such as :series, :timestamp and
    /// :value. Without one, the sink takes only the statements of scripts.
    pub statement: Option<String>,
    /// The consistency level of writes: `local_quorum`, which is the default, `one`, `local_one`, `quorum`,
    /// `each_quorum` or `all`.
    #[serde(default, deserialize_with = "setting::any_case")]
    pub(super) consistency: ConsistencyLevel,
    /// The datacenter to send to. Set it if the cluster has several.
    pub(super) datacenter: Option<String>,
    /// The longest that one statement may take. The default is "30s".
    #[serde(default = "Period::seconds::<30>")]
    pub(super) timeout: Period,
}

impl SinkConfig for Settings {
    fn build(&self, context: &mut SinkContext<'_>) -> Result<Arc<dyn Sink>, Invalid> {
        match context.unchanged {
            Some(sink) => Ok(sink.clone()),
            None => Ok(Arc::new(CassandraSink::new(self)?)),
        }
    }

    fn choose_encoder(&self, _: MessageFormat) -> Encoder {
        Encoder::TypedWithStatements
    }

    fn database(&self) -> Option<Database> {
        Some(Database::Cassandra)
    }

    fn written_table(&self) -> Option<Pattern> {
        written_table(self.statement.as_ref()?).ok()
    }

    fn takes_only_statements(&self) -> bool {
        self.statement.is_none()
    }

    fn warnings_for_points(
        &self,
        name: &str,
        units: &[Precision],
        has_many_measurements: bool,
    ) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.has_marker("timestamp") && units.iter().any(|unit| *unit != Precision::Ms) {
            warnings.push(format!(
                "if the sink {name} binds :timestamp to a `timestamp` column, rows within one millisecond \
                 overwrite each other; a `bigint` keeps the source's unit"
            ));
        }
        if has_many_measurements && self.merges_measurements() {
            warnings.push(format!(
                "the statement of {name} has :value but no :measurement, so a device's measurements overwrite each other"
            ));
        }
        warnings
    }

    fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.markers().iter().filter_map(|name| Marker::named(name).err()));
        if self.statement.as_ref().is_some_and(|statement| statement.contains("{{.")) {
            warnings
                .push("`statement` has no placeholders; use a marker without quotes, such as :device".into());
        }
        warnings
    }
}

impl Settings {
    pub fn read(table: Table) -> Result<Self, Invalid> {
        let (nodes, mut settings): (Nodes, Self) = Nodes::read_with(table)?;
        settings.nodes = nodes;
        if let Some(statement) = &settings.statement {
            written_table(statement).map_err(|problem| Invalid::new("statement", problem))?;
        }
        settings.timeout.positive("timeout")?;
        settings.nodes.validate()?;
        Ok(settings)
    }

    /// Returns the names of the statement's named markers. A `?` is left out.
    fn markers(&self) -> Vec<String> {
        let tokens = Vec::from_iter(tokens(self.statement.as_deref().unwrap_or_default()));
        let names = tokens.windows(3).filter_map(|three| match three {
            // After a name or a text, a colon belongs to the literal of a map.
            [CqlToken::Sign(_), CqlToken::Sign(':'), name] => name.name(),
            _ => None,
        });
        names.map(String::from).collect()
    }

    pub fn has_marker(&self, name: &str) -> bool {
        self.markers().iter().any(|marker| marker == name)
    }

    /// Whether the statement stores a value with nothing that could tell its measurement.
    pub fn merges_measurements(&self) -> bool {
        let tells = |name: &String| name == "measurement" || name == "series" || name.starts_with("node_");
        let has_unnamed = self.statement.as_ref().is_some_and(|statement| statement.contains('?'));
        self.has_marker("value") && !has_unnamed && !self.markers().iter().any(tells)
    }
}
