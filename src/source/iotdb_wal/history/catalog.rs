//! Lists IoTDB's devices in both data models, with what is needed to query them.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Client;
use super::grants::Grants;
use crate::matching::PathSet;
use crate::model::{Layout, Tag, path, put_tag};
use crate::net::iotdb::{Model, TableColumns, code, sql_name, sql_path};
use crate::source::HistoryError;
use crate::source::iotdb_wal::is_internal;

/// Identifies a device. A path cannot, since devices of the two data models can share one.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum DeviceId {
    /// A path in canonical form.
    Tree(String),
    /// A device of a table. The tags' values are in the table's order, without trailing nulls.
    Table { database: String, table: String, tags: Vec<Option<String>> },
}

/// A device that can be queried.
#[derive(Debug)]
pub struct Device {
    pub id: DeviceId,
    pub path: String,
    is_aligned: bool,
    /// The columns of the device's table, if it is in one.
    pub table_columns: Option<Arc<TableColumns>>,
}

impl DeviceId {
    pub fn of_tree(path: &str) -> Self {
        Self::Tree(path::canonical_device(path).map_or_else(|_| path.into(), Into::into))
    }

    pub fn of_table(database: &str, table: &str, mut tags: Vec<Option<String>>) -> Self {
        while tags.pop_if(|tag| tag.is_none()).is_some() {}
        Self::Table { database: database.into(), table: table.into(), tags }
    }

    /// Returns the path under which the device's points are forwarded.
    pub fn path(&self) -> String {
        match self {
            Self::Tree(path) => path.clone(),
            Self::Table { database, table, tags } => {
                path::of_table(database, table, tags.iter().map(|tag| tag.as_ref().map(String::as_bytes)))
            }
        }
    }
}

impl Device {
    fn new(id: DeviceId, is_aligned: bool, table_columns: Option<Arc<TableColumns>>) -> Self {
        Self { path: id.path(), id, is_aligned, table_columns }
    }

    pub fn model(&self) -> Model {
        if self.table_columns.is_some() { Model::Table } else { Model::Tree }
    }

    /// Iterates over the tags of the device's table, each with its name and this device's value.
    pub fn tags(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        let values = if let DeviceId::Table { tags, .. } = &self.id { tags.as_slice() } else { &[] };
        let names = self.table_columns.iter().flat_map(|columns| &columns.tags);
        names.enumerate().map(|(number, name)| (name.as_str(), values.get(number).and_then(Option::as_deref)))
    }

    /// Returns the device's layout, for which `buffer` lends its memory.
    pub fn layout<'a>(&self, buffer: &'a mut Vec<u8>) -> Layout<'a> {
        if self.model() == Model::Tree {
            return Layout::of_tree(self.is_aligned);
        }
        buffer.clear();
        for (name, value) in self.tags() {
            put_tag(buffer, Tag { name, is_null: value.is_none() });
        }
        Layout::Table(buffer)
    }
}

/// Looks up devices that data files name, and leaves out those that have been dropped since.
pub fn find_devices<'a>(
    client: &mut Client,
    ids: impl Iterator<Item = &'a DeviceId>,
) -> Result<Vec<Device>, HistoryError> {
    let mut devices = Vec::new();
    let mut tree_paths = BTreeSet::new();
    let mut tables = BTreeMap::new();
    for id in ids {
        match id {
            DeviceId::Tree(path) => {
                tree_paths.insert(path.as_str());
            }
            DeviceId::Table { database, table, .. } => {
                let columns = match tables.entry((database, table)) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(new) => new.insert(describe(client, database, table)?),
                };
                if let Some(columns) = columns {
                    devices.push(Device::new(id.clone(), true, Some(columns.clone())));
                }
            }
        }
    }
    if !tree_paths.is_empty() {
        let grants = Grants::read(client, Model::Tree)?;
        let mut tops = BTreeSet::new();
        for path in &tree_paths {
            grants.require_path(path)?;
            tops.insert(Vec::from_iter(path::split(path).take(2)).join("."));
        }
        for top in tops {
            list_tree(client, &top, |path| tree_paths.contains(path), &mut devices)?;
        }
    }
    Ok(devices)
}

/// Lists the devices of which each pattern could match a series.
pub fn list_devices(
    client: &mut Client,
    paths: &[PathSet],
    known_databases: &BTreeSet<String>,
) -> Result<Vec<Device>, HistoryError> {
    let overlaps = |pattern: String| {
        pattern.parse().ok().is_none_or(|pattern| paths.iter().all(|path| path.overlaps(&pattern)))
    };
    let fixed = paths.iter().map(PathSet::fixed_nodes).max_by_key(Vec::len).unwrap_or_default();
    let mut databases = known_databases.clone();
    for [name] in client.ask(Model::Table, async |session| session.texts("SHOW DATABASES").await)? {
        // IoTDB 1.3 has no tables, and answers with the databases of the tree model.
        if !name.starts_with("root.") && name != "information_schema" {
            databases.insert(name);
        }
    }
    databases.retain(|name| !is_internal(&format!("root.{name}")));

    let mut devices = Vec::new();
    let is_wanted =
        |device: &str| !is_internal(device) && paths.iter().all(|path| path.may_match_device(device));
    for database in databases.iter().filter(|name| overlaps(format!("root.{}.**", path::quote(name)))) {
        let tables = match fixed.get(1) {
            Some(table) => vec![(*table).to_owned()],
            None => list_tables(client, database)?,
        };
        for table in tables {
            if overlaps(format!("root.{}.{}.**", path::quote(database), path::quote(&table))) {
                list_table(client, database, &table, &is_wanted, &mut devices)?;
            }
        }
    }

    let spell =
        |nodes: &[&str]| nodes.iter().fold("root".to_owned(), |path, node| path + "." + &path::quote(node));
    // A login that is meant for a database of tables needs no privilege in the tree model.
    let is_in_tables = fixed.first().is_some_and(|first| databases.contains(*first));
    match Grants::read(client, Model::Tree)?.require_path(&spell(&fixed)) {
        Err(_) if is_in_tables => {}
        Err(error) => return Err(error),
        Ok(()) => list_tree(client, &spell(fixed.get(..1).unwrap_or_default()), is_wanted, &mut devices)?,
    }
    Ok(devices)
}

/// Adds the wanted devices of the tree model at and below a path.
fn list_tree(
    client: &mut Client,
    top: &str,
    is_wanted: impl Fn(&str) -> bool,
    devices: &mut Vec<Device>,
) -> Result<(), HistoryError> {
    let mut patterns = vec![format!("{}.**", sql_path(top))];
    if top != "root" {
        patterns.push(sql_path(top));
    }
    for pattern in patterns {
        let take = |row: Vec<Option<String>>| {
            if let [Some(path), is_aligned, ..] = row.as_slice() {
                let device =
                    Device::new(DeviceId::of_tree(path), is_aligned.as_deref() == Some("true"), None);
                if is_wanted(&device.path) {
                    devices.push(device);
                }
            }
        };
        let sql = format!("SHOW DEVICES {pattern}");
        client.ask(Model::Tree, async |session| session.each_row(&sql, take).await)?;
    }
    Ok(())
}

/// Lists a database's tables, less its views.
fn list_tables(client: &mut Client, database: &str) -> Result<Vec<String>, HistoryError> {
    Grants::read(client, Model::Table)?.require_database(database)?;
    let sql = format!("SHOW TABLES DETAILS FROM {}", sql_name(database));
    let rows = match client.run(Model::Table, async |session| session.texts(&sql).await) {
        Err(error) if error.has_code(&[code::NO_SUCH_DATABASE]) => Vec::new(),
        rows => rows.map_err(|error| client.explain(&error))?,
    };
    // The columns are the table's name, TTL, status, comment and kind.
    let tables = rows.into_iter().filter(|[_, _, _, _, kind]| !kind.starts_with("VIEW"));
    Ok(tables.map(|[name, ..]| name).collect())
}

/// Adds the wanted devices of a table, if there is such a table.
fn list_table(
    client: &mut Client,
    database: &str,
    table: &str,
    is_wanted: &impl Fn(&str) -> bool,
    devices: &mut Vec<Device>,
) -> Result<(), HistoryError> {
    let Some(columns) = describe(client, database, table)? else { return Ok(()) };
    let mut add = |tags: Vec<Option<String>>| {
        let device = Device::new(DeviceId::of_table(database, table, tags), true, Some(columns.clone()));
        if is_wanted(&device.path) {
            devices.push(device);
        }
    };
    if columns.tags.is_empty() {
        add(Vec::new());
        return Ok(());
    }
    // The result has the tags and the attributes, in the table's order.
    let sql = format!("SHOW DEVICES FROM {}.{}", sql_name(database), sql_name(table));
    let take = |row: Vec<Option<String>>| {
        let cells = columns.tags_and_attributes.iter().zip(row);
        add(cells.filter(|(name, _)| columns.tags.contains(name)).map(|(_, value)| value).collect());
    };
    client.ask(Model::Table, async |session| session.each_row(&sql, take).await)
}

fn describe(
    client: &mut Client,
    database: &str,
    table: &str,
) -> Result<Option<Arc<TableColumns>>, HistoryError> {
    Ok(client.ask(Model::Table, async |session| session.describe(database, table).await)?.map(Arc::new))
}
