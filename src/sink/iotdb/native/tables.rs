//! Decides which devices are rows of a table, and finds the names of their tags.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::pool::SessionPool;
use crate::model::{Layout, path};
use crate::net::iotdb::{IotdbError, Model, TableColumns};

/// How long an answer about the server's schema is used.
const MAX_AGE: Duration = Duration::from_secs(10);
/// The most tables whose tags are remembered.
const MAX_TABLES: usize = 10_000;

/// A database's name and a table's.
type TableName = (String, String);

/// A device of a table.
pub struct TableDevice {
    pub database: String,
    pub table: String,
    /// Each tag's name and value.
    pub tags: Vec<(String, Option<String>)>,
}

/// What the server was last found to have.
struct ServerSchema {
    asked_at: Instant,
    /// The table databases that have no namesake in the tree model.
    databases: Vec<String>,
    /// The tables that have been looked up.
    tables: BTreeMap<TableName, Option<Arc<TableColumns>>>,
}

/// Remembers what is known about tables.
#[derive(Default)]
pub struct Tables {
    at_server: Mutex<Option<ServerSchema>>,
    /// The tags of each table at the source, in their order there.
    at_source: Mutex<BTreeMap<TableName, Vec<String>>>,
}

impl Tables {
    /// Returns a device's table and tags, or `None` if it belongs to the tree model.
    pub async fn find(
        &self,
        pool: &SessionPool,
        device: &str,
        layout: Layout<'_>,
    ) -> Result<Option<TableDevice>, IotdbError> {
        let Some((name, nodes)) = self.split(pool, device, layout).await? else { return Ok(None) };
        let mut names = Vec::from_iter(layout.tags().map(|tag| tag.name.to_owned()));
        if layout == Layout::Unknown {
            names = self.columns(pool, &name).await?.map(|columns| columns.tags.clone()).unwrap_or_default();
        } else {
            self.remember_tags(&name, &names);
        }
        while names.len() < nodes.len() {
            names.push(format!("tag{}", names.len() + 1));
        }
        let values = (0..).map(|number| tag_value(&nodes, number, layout));
        let (database, table) = name;
        Ok(Some(TableDevice { database, table, tags: names.into_iter().zip(values).collect() }))
    }

    /// Splits the path of a table's device into the table's name and the tags' nodes. A device of unknown layout
    /// is a table's if the server has a table database of that name.
    pub async fn split<'a>(
        &self,
        pool: &SessionPool,
        device: &'a str,
        layout: Layout<'_>,
    ) -> Result<Option<(TableName, Vec<&'a str>)>, IotdbError> {
        if matches!(layout, Layout::Tree | Layout::Aligned) {
            return Ok(None);
        }
        let mut nodes = path::split(device).skip(1);
        let (Some(database), Some(table)) = (nodes.next(), nodes.next()) else { return Ok(None) };
        let name: TableName = (path::unquote(database).into(), path::unquote(table).into());
        if layout == Layout::Unknown && !self.has_database(pool, &name.0).await? {
            return Ok(None);
        }
        Ok(Some((name, nodes.collect())))
    }

    /// Whether the server has this database in the table model, and not also in the tree model.
    async fn has_database(&self, pool: &SessionPool, database: &str) -> Result<bool, IotdbError> {
        let has = |schema: &ServerSchema| schema.databases.iter().any(|known| known == database);
        if let Some(schema) =
            self.at_server.lock().as_ref().filter(|schema| schema.asked_at.elapsed() < MAX_AGE)
        {
            return Ok(has(schema));
        }
        let of_tables: Vec<[String; 1]> = pool.get(Model::Table).await?.texts("SHOW DATABASES").await?;
        let of_tree: Vec<[String; 1]> = pool.get(Model::Tree).await?.texts("SHOW DATABASES").await?;
        let is_in_tree = |name: &String| {
            of_tree
                .iter()
                .any(|[tree]| path::split(tree).nth(1).is_some_and(|first| path::unquote(first) == *name))
        };
        let databases = of_tables.into_iter().map(|[name]| name).filter(|name| !is_in_tree(name)).collect();
        let schema = ServerSchema { asked_at: Instant::now(), databases, tables: BTreeMap::new() };
        Ok(has(self.at_server.lock().insert(schema)))
    }

    /// Returns a table's columns at the server, or `None` if it has no such table.
    async fn columns(
        &self,
        pool: &SessionPool,
        name: &TableName,
    ) -> Result<Option<Arc<TableColumns>>, IotdbError> {
        if let Some(known) = self.at_server.lock().as_ref().and_then(|schema| schema.tables.get(name)) {
            return Ok(known.clone());
        }
        let columns = pool.get(Model::Table).await?.describe(&name.0, &name.1).await?.map(Arc::new);
        if let Some(schema) = self.at_server.lock().as_mut() {
            schema.tables.insert(name.clone(), columns.clone());
        }
        Ok(columns)
    }

    /// Records the order of a table's tags at the source, for [`Self::sort_as_at_source`].
    fn remember_tags(&self, table: &TableName, names: &[String]) {
        let mut known = self.at_source.lock();
        if known.len() >= MAX_TABLES {
            known.clear();
        }
        if known.get(table).is_none_or(|known| !known.starts_with(names)) {
            known.insert(table.clone(), names.into());
        }
    }

    /// Puts a table's tags in the order that they have at the source, as far as its writes have shown that.
    pub fn sort_as_at_source(&self, table: &TableName, tags: &mut [String]) {
        if let Some(order) = self.at_source.lock().get(table) {
            tags.sort_by_key(|tag| order.iter().position(|known| known == tag).unwrap_or(usize::MAX));
        }
    }
}

/// Returns the value of a device's tag by its number, from the nodes of its path.
pub fn tag_value(nodes: &[&str], number: usize, layout: Layout<'_>) -> Option<String> {
    let node = nodes.get(number)?;
    // Without a word from the source, an inner `null` is a null. A path does not end in one.
    let is_null =
        layout.tags().nth(number).map_or(*node == "null" && number + 1 < nodes.len(), |tag| tag.is_null);
    (!is_null).then(|| path::unquote(node).into())
}
