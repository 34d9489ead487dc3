//! Checks what a login may read. IoTDB leaves out of a result what it may not, and gives no error.

use super::Client;
use crate::model::path;
use crate::net::iotdb::{Model, sql_name, sql_node, sql_path};
use crate::source::HistoryError;

/// The user that has every privilege.
const ADMINISTRATOR: &str = "root";

/// A login's privileges in one data model, with those of its roles.
pub struct Grants {
    username: String,
    /// Each privilege with its scope, such as `root.plant.**` or `plant.*`.
    granted: Vec<(String, String)>,
}

/// Logs in, and fails if the login may read nothing at all.
pub fn check_login(client: &mut Client) -> Result<(), HistoryError> {
    client.connect(Model::Tree)?;
    let of_tree = Grants::read(client, Model::Tree)?;
    let mut tops = of_tree.granted.iter().filter_map(|(_, scope)| scope.strip_suffix(".**"));
    if tops.any(|top| of_tree.require_path(top).is_ok())
        || Grants::read(client, Model::Table)?.has(&["SELECT"], |_| true)
    {
        return Ok(());
    }
    Err(HistoryError::lasting(format!(
        "the login may read nothing; in IoTDB, run GRANT READ_DATA, READ_SCHEMA ON root.** TO USER {}, or grant the same on each database that the triggers read",
        sql_node(&of_tree.username)
    )))
}

impl Grants {
    pub fn read(client: &mut Client, model: Model) -> Result<Self, HistoryError> {
        let username = client.access.server.username.clone();
        let mut granted = Vec::new();
        if username != ADMINISTRATOR {
            let name = if model == Model::Tree { sql_node(&username) } else { sql_name(&username) };
            let sql = format!("LIST PRIVILEGES OF USER {name}");
            // The first column names the role.
            for [_, scope, privilege] in client.ask(model, async |session| session.texts(&sql).await)? {
                granted.push((privilege, scope));
            }
        }
        Ok(Self { username, granted })
    }

    fn has(&self, privileges: &[&str], is_in_scope: impl Fn(&str) -> bool) -> bool {
        self.username == ADMINISTRATOR
            || self
                .granted
                .iter()
                .any(|(privilege, scope)| privileges.contains(&&**privilege) && is_in_scope(scope))
    }

    /// Requires that all devices at and below a path of the tree model can be listed and queried.
    pub fn require_path(&self, path: &str) -> Result<(), HistoryError> {
        let is_in_scope = |scope: &str| {
            let below = scope.strip_suffix(".**").and_then(|top| path.strip_prefix(top));
            below.is_some_and(|below| below.is_empty() || below.starts_with('.'))
        };
        if self.has(&["READ_DATA", "WRITE_DATA"], is_in_scope)
            && self.has(&["READ_SCHEMA", "WRITE_SCHEMA"], is_in_scope)
        {
            return Ok(());
        }
        let top = Vec::from_iter(path::split(path).take(2)).join(".");
        Err(HistoryError::lasting(format!(
            "the login may not read all of {path}; in IoTDB, run GRANT READ_DATA, READ_SCHEMA ON {}.** TO USER {}",
            sql_path(&top),
            sql_node(&self.username)
        )))
    }

    /// Requires that all tables of a database can be listed and queried.
    pub fn require_database(&self, database: &str) -> Result<(), HistoryError> {
        if self.has(&["SELECT"], |scope| scope == "*.*" || scope.strip_suffix(".*") == Some(database)) {
            return Ok(());
        }
        Err(HistoryError::lasting(format!(
            "the login may not read all tables of {database}; in IoTDB's table model, run GRANT SELECT ON DATABASE {} TO USER {}",
            sql_name(database),
            sql_name(&self.username)
        )))
    }
}
