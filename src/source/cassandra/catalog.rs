//! Keeps the schema as fresh as the entries that are being read, by asking the node over CQL.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, bail, ensure};
use futures_util::TryStreamExt;
use scylla::client::session::Session;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};
use uuid::Uuid;

use super::log::{CqlSchema, CqlTable, Role, SystemSchema};
use super::{Settings, folder};
use crate::net::{cql, root_cause};

/// How long [`Catalog::watch`] reuses the outcome of the last check.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// Cassandra's default `commitlog_sync_period`, which is assumed if the node's own cannot be read.
const DEFAULT_SYNC_PERIOD: Duration = Duration::from_secs(10);
/// A dropped table is forgotten once the log is read this far past the time at which we noticed the drop.
const KEPT_AFTER_DROP: Duration = Duration::from_secs(600);

/// The schema and settings of the Cassandra node, with the CQL session that reads them.
pub struct Catalog {
    pub schema: CqlSchema,
    /// How long a write can take to show in its segment's index file.
    pub delay: Duration,
    /// The bytes in `cdc_raw` at which the node refuses writes, if the login may read its settings.
    pub cdc_space: Option<i64>,
    /// The changes that are not in the journal yet: a table to store anew or, with `None`, to forget.
    pub unsaved: BTreeMap<Uuid, Option<CqlTable>>,
    /// The paths of the tables with counters whose keyspace has more than one replica, each with a dot after
    /// it.
    partial_counters: Vec<String>,
    settings: Settings,
    session: Option<Session>,
    /// The node's schema version at the last successful check.
    version: Option<String>,
    /// The time and outcome of the last refresh.
    last_check: Option<(Instant, Result<(), String>)>,
    /// The tables that were dropped or have lost their CDC. Each stays in `schema` until the log is read up
    /// to its time here.
    leaving: BTreeMap<Uuid, SystemTime>,
    /// The warnings that were logged already.
    warned: BTreeSet<String>,
    runtime: Handle,
    stop: CancellationToken,
}

/// A row of `system_views.settings`.
#[derive(Deserialize)]
struct NodeSetting {
    name: String,
    value: Option<String>,
}

/// A row of `system_schema.keyspaces`.
#[derive(Deserialize)]
struct Keyspace {
    keyspace_name: String,
    /// The replication class, and a factor for the cluster or for each data centre.
    replication: BTreeMap<String, String>,
}

impl Keyspace {
    /// The number of replicas over all data centres.
    fn replicas(&self) -> u32 {
        self.replication.values().filter_map(|factor| factor.parse().ok()).fold(0, u32::saturating_add)
    }
}

/// Selects columns of a table as JSON, and deserializes each row.
pub async fn select_rows<T: DeserializeOwned>(
    session: &Session,
    columns: &str,
    table: &str,
) -> anyhow::Result<Vec<T>> {
    let pager = session.query_iter(format!("SELECT JSON {columns} FROM {table}"), ()).await?;
    let texts: Vec<(String,)> = pager.rows_stream()?.try_collect().await?;
    texts
        .iter()
        .map(|(json,)| serde_json::from_str(json).with_context(|| format!("cannot read {table}")))
        .collect()
}

/// Reads the tables of `system_schema` that decoding needs.
pub async fn describe(session: &Session) -> anyhow::Result<SystemSchema> {
    let column = "keyspace_name, table_name, column_name, type";
    Ok(SystemSchema {
        tables: select_rows(session, "keyspace_name, table_name, id, cdc", "system_schema.tables").await?,
        views: select_rows(
            session,
            "keyspace_name, view_name, id, cdc, base_table_name",
            "system_schema.views",
        )
        .await?,
        columns: select_rows(
            session,
            &format!("{column}, kind, position, clustering_order"),
            "system_schema.columns",
        )
        .await?,
        // Read after the columns, so that a column which is dropped meanwhile is in at least one list.
        dropped_columns: select_rows(session, column, "system_schema.dropped_columns").await?,
        types: select_rows(
            session,
            "keyspace_name, type_name, field_names, field_types",
            "system_schema.types",
        )
        .await?,
    })
}

/// Reads the node's settings by name. The map is empty if the login may not read them.
async fn node_settings(session: &Session) -> BTreeMap<String, String> {
    let all: Vec<NodeSetting> =
        select_rows(session, "name, value", "system_views.settings").await.unwrap_or_default();
    all.into_iter().filter_map(|setting| Some((setting.name, setting.value?))).collect()
}

/// Returns how often the node syncs its commit log. That is zero unless the mode is periodic.
fn sync_period(settings: &BTreeMap<String, String>) -> Duration {
    if settings.get("commitlog_sync").is_some_and(|mode| mode != "periodic") {
        return Duration::ZERO;
    }
    let stated =
        settings.get("commitlog_sync_period").and_then(|period| humantime::parse_duration(period).ok());
    let in_millis = || settings.get("commitlog_sync_period_in_ms")?.parse().ok().map(Duration::from_millis);
    stated.or_else(in_millis).unwrap_or(DEFAULT_SYNC_PERIOD)
}

/// Returns `cdc_total_space` in bytes. Cassandra 4.0 states a number of MiB, and later versions a size with
/// its unit.
fn cdc_space(settings: &BTreeMap<String, String>) -> Option<i64> {
    let in_mib = || Some(format!("{}MiB", settings.get("cdc_total_space_in_mb")?));
    let stated = settings.get("cdc_total_space").cloned().or_else(in_mib)?;
    stated.parse::<bytesize::ByteSize>().ok()?.as_u64().try_into().ok()
}

fn is_off(settings: &BTreeMap<String, String>, name: &str) -> bool {
    settings.get(name).is_some_and(|value| value == "false")
}

/// Checks, for `check --connect`, that the folder is usable, that the node answers and has CDC enabled, and
/// that the time columns can be used.
pub async fn probe(settings: &Settings) -> Result<(), String> {
    let reach = async {
        folder::list(&settings.dir, &mut false)
            .with_context(|| format!("cannot read {}", settings.dir.display()))?;
        if settings.release {
            let access = rustix::fs::access(&*settings.dir, rustix::fs::Access::WRITE_OK);
            access.with_context(|| {
                format!(
                    "cannot delete in {}, which would fill up; give afterwrite write access to it",
                    settings.dir.display()
                )
            })?;
        }
        let session = settings.nodes.connect(cql::ContactPolicy::Listed).await?;
        ensure!(
            !is_off(&node_settings(&session).await, "cdc_enabled"),
            "cdc_enabled is false in cassandra.yaml; set it to true, and restart the node"
        );
        let description = describe(&session).await?;
        let (_, problems) = description.schema(&settings.time_columns, &CqlSchema::default());
        match problems.first() {
            Some(problem) => bail!("{problem}"),
            None => Ok(()),
        }
    };
    reach.await.map_err(|cause| format!("{cause:#}"))
}

impl Catalog {
    /// Creates a catalog that starts with the tables `saved` by earlier runs. It connects on first use.
    pub fn new(settings: &Settings, saved: CqlSchema, stop: CancellationToken) -> Self {
        Self {
            schema: saved,
            delay: DEFAULT_SYNC_PERIOD,
            cdc_space: None,
            unsaved: BTreeMap::new(),
            partial_counters: Vec::new(),
            settings: settings.clone(),
            session: None,
            version: None,
            last_check: None,
            leaving: BTreeMap::new(),
            warned: BTreeSet::new(),
            runtime: Handle::current(),
            stop,
        }
    }

    /// Refreshes the schema at most every [`CHECK_INTERVAL`]. Returns the outcome of the latest refresh,
    /// which tells whether the node answers.
    pub fn refresh_if_due(&mut self) -> Result<(), String> {
        match &self.last_check {
            Some((time, outcome)) if time.elapsed() < CHECK_INTERVAL => outcome.clone(),
            _ => self.refresh(false),
        }
    }

    /// Reads the schema again if the node's schema version has changed, or if `is_forced`. Blocks until the
    /// node answers or the source stops.
    pub fn refresh(&mut self, is_forced: bool) -> Result<(), String> {
        let runtime = self.runtime.clone();
        let stop = self.stop.clone();
        let outcome = runtime.block_on(stop.run_until_cancelled(self.fetch(is_forced)));
        let outcome = outcome
            .unwrap_or_else(|| bail!("stopped"))
            .map_err(|cause| format!("cannot read the schema: {}", root_cause(&*cause)));
        self.last_check = Some((Instant::now(), outcome.clone()));
        outcome
    }

    /// Runs the queries of a refresh. A failure drops the session, so that the next try does not wait for
    /// the driver's own back-off.
    async fn fetch(&mut self, is_forced: bool) -> anyhow::Result<()> {
        let session = match self.session.take() {
            Some(session) => session,
            None => self.connect().await?,
        };
        let version =
            select_rows::<serde_json::Value>(&session, "schema_version", "system.local WHERE key = 'local'")
                .await?;
        let version = version.first().map(ToString::to_string);
        if is_forced || version != self.version {
            let description = describe(&session).await?;
            let (schema, problems) = description.schema(&self.settings.time_columns, &self.schema);
            for problem in problems {
                self.warn_once(problem + "; the write time is taken as the points' time");
            }
            self.merge_schema(schema, &description.with_cdc());
            let keyspaces =
                select_rows(&session, "keyspace_name, replication", "system_schema.keyspaces").await?;
            self.find_partial_counters(&keyspaces);
        }
        self.session = Some(session);
        self.version = version;
        Ok(())
    }

    /// Recomputes `partial_counters`.
    fn find_partial_counters(&mut self, keyspaces: &[Keyspace]) {
        let is_replicated = |name: &str| {
            keyspaces.iter().any(|keyspace| keyspace.keyspace_name == name && keyspace.replicas() > 1)
        };
        let tables =
            self.schema.values().filter(|table| table.role == Role::Forwarded && table.has_counters());
        self.partial_counters = tables
            .filter(|table| is_replicated(&table.keyspace))
            .map(|table| format!("{}.", table.path))
            .collect();
    }

    /// Whether the device is a row of counters that have more than one replica.
    pub fn has_partial_counters(&self, device: &str) -> bool {
        self.partial_counters.iter().any(|table| device.starts_with(table))
    }

    /// Opens a session, reads the node's settings, and warns of those that lose or delay changes.
    async fn connect(&mut self) -> anyhow::Result<Session> {
        let session = self.settings.nodes.connect(cql::ContactPolicy::Listed).await?;
        let settings = node_settings(&session).await;
        self.delay = sync_period(&settings);
        self.cdc_space = cdc_space(&settings);
        if is_off(&settings, "cdc_enabled") {
            self.warn_once("cdc_enabled is false in cassandra.yaml, so nothing will come; set it to true, and restart the node".into());
        } else if is_off(&settings, "cdc_block_writes") {
            self.warn_once(
                "with cdc_block_writes false, Cassandra deletes unread segments once cdc_raw is full; set it to true in cassandra.yaml to refuse writes instead".into(),
            );
        }
        if self.delay > Duration::from_secs(1) && !settings.is_empty() {
            let period = humantime::format_duration(self.delay);
            self.warn_once(format!("commitlog_sync_period is {period}, so a write can take that long to come; 100ms is a good value"));
        }
        Ok(session)
    }

    fn warn_once(&mut self, advice: String) {
        if self.warned.insert(advice.clone()) {
            warn!("{advice}");
        }
    }

    /// Merges a newly read schema into ours, and notes which tables are leaving and which must be saved.
    /// `with_cdc` has the ids of the tables that have CDC now.
    fn merge_schema(&mut self, newer: CqlSchema, with_cdc: &BTreeSet<Uuid>) {
        let now = SystemTime::now();
        let mut was_leaving = std::mem::take(&mut self.leaving);
        for (id, table) in &self.schema {
            let until = if !newer.contains_key(id) {
                now + KEPT_AFTER_DROP
            } else if table.role == Role::Forwarded && !with_cdc.contains(id) {
                now
            } else {
                continue;
            };
            // A table that was leaving already keeps its time.
            self.leaving.insert(*id, was_leaving.remove(id).unwrap_or(until));
        }
        let is_saved = |table: &CqlTable| matches!(table.role, Role::Forwarded | Role::Walked);
        for (id, table) in newer {
            let former = self.schema.get(&id);
            if former != Some(&table) && (is_saved(&table) || former.is_some_and(is_saved)) {
                let to_save = if is_saved(&table) { Some(table.clone()) } else { None };
                self.unsaved.insert(id, to_save);
            }
            if table.role == Role::Forwarded
                && (self.version.is_none() || former.is_none_or(|former| former.role != table.role))
            {
                info!(path = table.path, "following a table");
            }
            self.schema.insert(id, table);
        }
        if self.schema.values().all(|table| table.role != Role::Forwarded) {
            self.warn_once("no table has cdc = true so far; run ALTER TABLE keyspace.table WITH cdc = true for each table to follow".into());
        }
    }

    /// Forgets the leaving tables whose time lies before `read_until`. A table that still exists is later
    /// met as an unknown one, and then gets its new role.
    pub fn forget_expired_tables(&mut self, read_until: SystemTime) {
        for (id, _) in self.leaving.extract_if(.., |_, until| *until < read_until) {
            self.schema.remove(&id);
            self.unsaved.insert(id, None);
        }
    }
}
