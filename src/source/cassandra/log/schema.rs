//! Describes the tables, as far as decoding needs them. The log names a table by its id and states no types.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use foldhash::HashMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::types::Type;
use crate::model::path;
use crate::sql::cql::{self, CqlToken};

/// The rows of the `system_schema` tables. Each field is named for its table.
#[derive(Debug, Default, Deserialize)]
pub struct SystemSchema {
    pub tables: Vec<TableRow>,
    pub views: Vec<TableRow>,
    pub columns: Vec<ColumnRow>,
    pub dropped_columns: Vec<ColumnRow>,
    pub types: Vec<TypeRow>,
}

/// A row of `system_schema.tables` or `system_schema.views`.
#[derive(Debug, Deserialize)]
pub struct TableRow {
    keyspace_name: String,
    #[serde(alias = "view_name")]
    table_name: String,
    id: Uuid,
    cdc: Option<bool>,
    base_table_name: Option<String>,
}

/// A row of `system_schema.columns` or `system_schema.dropped_columns`.
#[derive(Debug, Deserialize)]
pub struct ColumnRow {
    keyspace_name: String,
    table_name: String,
    column_name: String,
    kind: Option<String>,
    position: Option<i32>,
    clustering_order: Option<String>,
    r#type: String,
}

/// A row of `system_schema.types`, which describes a user type.
#[derive(Debug, Deserialize)]
pub struct TypeRow {
    keyspace_name: String,
    type_name: String,
    field_names: Vec<String>,
    field_types: Vec<String>,
}

/// As `keyspace.table.column` is written in CQL.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct ColumnName {
    pub keyspace: String,
    pub table: String,
    pub column: String,
}

impl TryFrom<String> for ColumnName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let read = || match Vec::from_iter(cql::tokens(&text)).as_slice() {
            [keyspace, CqlToken::Sign('.'), table, CqlToken::Sign('.'), column] => Some(Self {
                keyspace: keyspace.name()?.into(),
                table: table.name()?.into(),
                column: column.name()?.into(),
            }),
            _ => None,
        };
        read().ok_or("expected keyspace.table.column")
    }
}

impl fmt::Display for ColumnName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.keyspace, self.table, self.column)
    }
}

/// How the source treats a table's writes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// The table has CDC, so its changes are forwarded.
    Forwarded,
    /// The table has no CDC, but can share an entry with a table that has, so its updates are parsed.
    Walked,
    /// No table in the keyspace has CDC, so the table's entries are skipped.
    Skipped,
    /// The table is one of Cassandra's own, and its entries are skipped.
    System,
    /// The table is one of Cassandra's own, and a write to it can mean that the schema has changed.
    Cue,
}

/// A table's role and columns. It is stored as JSON, since the last entries of a dropped table still need it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CqlTable {
    pub keyspace: String,
    /// `root.<keyspace>.<table>`.
    pub path: String,
    pub role: Role,
    pub partition_key: Vec<CqlColumn>,
    pub clustering: Vec<CqlColumn>,
    /// The columns outside the primary key, including dropped ones, by name.
    pub others: BTreeMap<String, CqlColumn>,
    /// The column that gives rows their timestamp, in place of the write time.
    pub time_column: Option<String>,
}

/// A column of a [`CqlTable`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CqlColumn {
    pub name: String,
    /// The name as the last node of a path, quoted where needed.
    pub measurement: String,
    /// The type as CQL spells it.
    pub cql_type: String,
    /// The parsed type.
    pub kind: Type,
    /// Whether the column has a cell for each element.
    pub is_complex: bool,
    /// Whether this is a clustering column that sorts in descending order.
    pub is_descending: bool,
}

/// A table with CDC, as a query sees it.
#[derive(Debug)]
pub struct LiveTable {
    pub id: Uuid,
    /// The table's name within its keyspace.
    pub name: String,
    /// The name of a view's base table.
    pub base_name: Option<String>,
    pub table: CqlTable,
    /// The columns outside the primary key, less the dropped ones, in the order that the log has them.
    pub columns: Vec<LiveColumn>,
}

/// A column of a [`LiveTable`].
#[derive(Debug)]
pub struct LiveColumn {
    pub column: CqlColumn,
    pub is_static: bool,
}

/// The tables by their id.
pub type CqlSchema = HashMap<Uuid, CqlTable>;

impl SystemSchema {
    /// Returns the ids of the tables and views that have `cdc = true`.
    pub fn with_cdc(&self) -> BTreeSet<Uuid> {
        self.tables.iter().chain(&self.views).filter(|row| row.cdc == Some(true)).map(|row| row.id).collect()
    }

    /// Builds the schema. A table that is forwarded in the `former` schema stays forwarded.
    ///
    /// Also returns a message for each of the `time_columns` that cannot be used.
    pub fn schema(&self, time_columns: &[ColumnName], former: &CqlSchema) -> (CqlSchema, Vec<String>) {
        let is_forwarded = |row: &TableRow| {
            row.cdc == Some(true) || former.get(&row.id).is_some_and(|table| table.role == Role::Forwarded)
        };
        let former_keyspaces =
            former.values().filter(|table| table.role == Role::Forwarded).map(|table| &table.keyspace);
        let cdc_tables = self.tables.iter().chain(&self.views).filter(|row| is_forwarded(row));
        let cdc_keyspaces =
            BTreeSet::from_iter(cdc_tables.map(|row| &row.keyspace_name).chain(former_keyspaces));
        let mut columns = BTreeMap::<_, Vec<_>>::new();
        // A column that was dropped and added again is in both lists, and the current one wins.
        for row in self
            .dropped_columns
            .iter()
            .chain(&self.columns)
            .filter(|row| cdc_keyspaces.contains(&row.keyspace_name))
        {
            columns.entry((&row.keyspace_name, &row.table_name)).or_default().push(row);
        }
        let mut schema = CqlSchema::default();
        for row in self.tables.iter().chain(&self.views) {
            let TableRow { keyspace_name, table_name, id, .. } = row;
            let keyspace_has_cdc = cdc_keyspaces.contains(keyspace_name);
            let role = match (keyspace_name.as_str(), table_name.as_str()) {
                _ if is_forwarded(row) => Role::Forwarded,
                _ if keyspace_has_cdc => Role::Walked,
                ("system_schema", _) | ("system", "local") => Role::Cue,
                ("system" | "system_auth" | "system_distributed" | "system_traces", _) => Role::System,
                _ => Role::Skipped,
            };
            let table =
                self.table(row, role, columns.remove(&(keyspace_name, table_name)).unwrap_or_default());
            // A table without a key was dropped between our queries for the tables and for the columns.
            if keyspace_has_cdc && table.partition_key.is_empty() {
                continue;
            }
            schema.insert(*id, table);
        }
        let problems = set_time_columns(&mut schema, time_columns);
        (schema, problems)
    }

    /// Returns the tables and views that have `cdc = true`, sorted by path.
    pub fn live_tables(&self, time_columns: &[ColumnName]) -> Vec<LiveTable> {
        let (mut schema, _) = self.schema(time_columns, &CqlSchema::default());
        let mut tables = Vec::new();
        for row in self.tables.iter().chain(&self.views).filter(|row| row.cdc == Some(true)) {
            let Some(table) = schema.remove(&row.id) else { continue };
            let is_own =
                |own: &&ColumnRow| own.keyspace_name == row.keyspace_name && own.table_name == row.table_name;
            let mut columns = Vec::from_iter(self.columns.iter().filter(is_own).filter_map(|own| {
                let column = table.others.get(&own.column_name)?.clone();
                Some(LiveColumn { column, is_static: own.kind.as_deref() == Some("static") })
            }));
            columns.sort_by_key(|live| (live.column.is_complex, live.column.name.clone()));
            tables.push(LiveTable {
                id: row.id,
                name: row.table_name.clone(),
                base_name: row.base_table_name.clone(),
                table,
                columns,
            });
        }
        tables.sort_by(|a, b| a.table.path.cmp(&b.table.path));
        tables
    }

    /// Builds a table from its own row and the rows of its columns.
    fn table(&self, row: &TableRow, role: Role, mut rows: Vec<&ColumnRow>) -> CqlTable {
        let mut table = CqlTable {
            keyspace: row.keyspace_name.clone(),
            path: cql::table_path(&row.keyspace_name, &row.table_name),
            role,
            partition_key: Vec::new(),
            clustering: Vec::new(),
            others: BTreeMap::new(),
            time_column: None,
        };
        rows.sort_by_key(|row| row.position);
        for row in rows {
            let user_types = |name: &str| self.user_type_fields(&row.keyspace_name, name);
            let (kind, is_complex) = Type::of_column(&row.r#type, &user_types);
            let column = CqlColumn {
                name: row.column_name.clone(),
                measurement: path::quote(&row.column_name).into(),
                cql_type: row.r#type.clone(),
                is_descending: row.clustering_order.as_deref() == Some("desc"),
                kind,
                is_complex,
            };
            match row.kind.as_deref() {
                Some("partition_key") => table.partition_key.push(column),
                Some("clustering") => table.clustering.push(column),
                _ => {
                    table.others.insert(row.column_name.clone(), column);
                }
            }
        }
        table
    }

    /// Returns a user type's fields, each as its name and the text of its type.
    fn user_type_fields(&self, keyspace: &str, name: &str) -> Option<Vec<(&str, &str)>> {
        let row = self.types.iter().find(|row| row.keyspace_name == keyspace && row.type_name == name)?;
        let names = row.field_names.iter().map(String::as_str);
        let types = row.field_types.iter().map(String::as_str);
        Some(names.zip(types).collect())
    }
}

/// Sets the time columns of the tables, and returns a message for each column that cannot be used.
fn set_time_columns(schema: &mut CqlSchema, time_columns: &[ColumnName]) -> Vec<String> {
    let mut problems = Vec::new();
    for name in time_columns {
        let path = cql::table_path(&name.keyspace, &name.table);
        let table = schema.values_mut().find(|table| table.path == path && table.role == Role::Forwarded);
        let outcome = match table {
            Some(table) => table.set_time(&name.column),
            None => Err("there is no such table with cdc = true"),
        };
        if let Err(problem) = outcome {
            problems.push(format!("time_columns has {name}, but {problem}"));
        }
    }
    problems
}

impl CqlTable {
    /// Makes a column the time column, or returns why it cannot be.
    fn set_time(&mut self, name: &str) -> Result<(), &'static str> {
        let mut columns = self.partition_key.iter().chain(&self.clustering).chain(self.others.values());
        match columns.find(|column| column.name == name).ok_or("the table has no such column")?.kind {
            Type::Timestamp | Type::Timeuuid | Type::Date | Type::Bigint | Type::Int => {
                self.time_column = Some(name.into());
            }
            _ => return Err("that column is no timestamp, timeuuid, date, bigint or int"),
        }
        Ok(())
    }

    pub fn has_counters(&self) -> bool {
        self.others.values().any(|column| column.kind == Type::Counter)
    }

    /// Whether this is the table's time column.
    pub fn is_time(&self, column: &CqlColumn) -> bool {
        self.time_column.as_ref() == Some(&column.name)
    }
}
