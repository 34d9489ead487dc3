//! Reads the `[users]` tables: who may manage the process, and with which privileges.

use std::collections::BTreeMap;
use std::fmt;

use argon2::password_hash::phc::PasswordHash;
use schemars::JsonSchema;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::matching::{Paths, Pattern};
use crate::setting::table::{Table, typed};
use crate::setting::{self, Invalid, Secret, suggest};

pub const TOKEN_HASH_PREFIX: &str = "sha256:";
/// The shortest token allowed. A token's hash is fast to compute, so a token must be too long to guess.
const MIN_TOKEN_LEN: usize = 20;

/// An action that a user can be granted on a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Privilege {
    CreateTrigger,
    DropTrigger,
    StartTrigger,
    StopTrigger,
    CreateStream,
    DropStream,
    ReadData,
    Replay,
    Backfill,
    DeadLetters,
}

/// Each privilege with its name in the configuration.
const PRIVILEGES: [(&str, Privilege); 10] = [
    ("CREATE_TRIGGER", Privilege::CreateTrigger),
    ("DROP_TRIGGER", Privilege::DropTrigger),
    ("START_TRIGGER", Privilege::StartTrigger),
    ("STOP_TRIGGER", Privilege::StopTrigger),
    ("CREATE_STREAM", Privilege::CreateStream),
    ("DROP_STREAM", Privilege::DropStream),
    ("READ_DATA", Privilege::ReadData),
    ("REPLAY", Privilege::Replay),
    ("BACKFILL", Privilege::Backfill),
    ("DEAD_LETTERS", Privilege::DeadLetters),
];

impl fmt::Display for Privilege {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(PRIVILEGES.iter().find(|(_, privilege)| privilege == self).map_or("", |(name, _)| name))
    }
}

/// A user's credentials and grants.
#[derive(Debug, Clone)]
pub struct User {
    pub password_hash: Option<Secret>,
    pub token_hash: Option<[u8; 32]>,
    grants: Vec<(Privilege, Pattern)>,
}

impl User {
    /// Whether the user's grants together give the privilege on all of the path.
    pub fn may(&self, privilege: Privilege, path: &impl Paths) -> bool {
        self.has_anywhere(privilege) && path.is_within(self.paths(privilege))
    }

    /// Iterates over the paths on which the user has the privilege.
    pub fn paths(&self, privilege: Privilege) -> impl Iterator<Item = &Pattern> {
        self.grants.iter().filter(move |(granted, _)| *granted == privilege).map(|(_, path)| path)
    }

    /// Whether the user has the privilege on any path.
    pub fn has_anywhere(&self, privilege: Privilege) -> bool {
        self.paths(privilege).next().is_some()
    }
}

pub fn token_hash(token: &str) -> [u8; 32] {
    Sha256::digest(token).into()
}

/// A `[users.NAME]` table as it is written.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct UserTable {
    /// The Argon2 hash of the user's password, for HTTP basic authentication. `afterwrite user NAME` makes
    /// it.
    password_hash: Option<Secret>,
    /// A token of at least 20 characters, for bearer authentication. Give this or `token_hash`, not both.
    token: Option<Secret>,
    /// The hash of a token, for bearer authentication. `afterwrite user NAME --token` makes it.
    token_hash: Option<Secret>,
    /// A table from a path to the privileges that the user has there, such as `"root.plant" = ["READ_DATA"]`.
    /// `ALL` stands for every privilege. By default the user has none.
    #[serde(default)]
    grants: BTreeMap<String, PrivilegeNames>,
}

/// The names of the privileges that are granted on one path.
#[derive(Deserialize, JsonSchema)]
struct PrivilegeNames(#[serde(deserialize_with = "setting::list")] Vec<String>);

/// Reads and checks a user's table.
pub(super) fn read(table: Table) -> Result<User, Invalid> {
    let UserTable { password_hash, token, token_hash: hashed, grants } = typed(table)?;
    let not_made = |key| Invalid::new(key, "expected a hash as `afterwrite user` makes it");
    let is_argon2 = |hash: PasswordHash| hash.algorithm.as_str().starts_with("argon2") && hash.hash.is_some();
    if password_hash.as_ref().is_some_and(|hash| !PasswordHash::new(hash.expose()).is_ok_and(is_argon2)) {
        return Err(not_made("password_hash"));
    }
    let token_hash = match (token, hashed) {
        (Some(_), Some(_)) => return Err(Invalid::new("token", "give the token or its hash, not both")),
        (Some(token), None) if token.expose().len() < MIN_TOKEN_LEN => {
            return Err(Invalid::new("token", format!("needs at least {MIN_TOKEN_LEN} characters")));
        }
        (Some(token), None) => Some(token_hash(token.expose())),
        (None, Some(hash)) => {
            let bytes =
                hash.expose().strip_prefix(TOKEN_HASH_PREFIX).and_then(|digits| hex::decode(digits).ok());
            Some(bytes.and_then(|bytes| bytes.try_into().ok()).ok_or_else(|| not_made("token_hash"))?)
        }
        (None, None) if password_hash.is_none() => {
            return Err(Invalid::new(
                "",
                "needs password_hash, token or token_hash; `afterwrite user` makes them",
            ));
        }
        (None, None) => None,
    };
    let mut user = User { password_hash, token_hash, grants: Vec::new() };
    for (path, PrivilegeNames(names)) in grants {
        let granted =
            grant(&path, &names).map_err(|problem| Invalid::new(&format!("grants.{path}"), problem))?;
        user.grants.extend(granted);
    }
    Ok(user)
}

/// Parses one entry of `grants`. The name `ALL` stands for every privilege.
fn grant(path: &str, names: &[String]) -> Result<Vec<(Privilege, Pattern)>, String> {
    let path = path.parse::<Pattern>().map_err(|cause| cause.to_string())?;
    let mut granted = Vec::new();
    for name in names {
        let named = PRIVILEGES
            .iter()
            .filter(|(known, _)| [known, "ALL"].iter().any(|one| one.eq_ignore_ascii_case(name)));
        match Vec::from_iter(named.map(|(_, privilege)| *privilege)).as_slice() {
            [] => {
                let known = PRIVILEGES.iter().map(|(known, _)| *known).chain(["ALL"]);
                return Err(format!("unknown privilege{}", suggest(name, known)));
            }
            [Privilege::DeadLetters] if !path.covers(&Pattern::everything()) => {
                return Err("DEAD_LETTERS is granted on root, since an unreadable message has no path".into());
            }
            named => granted.extend(named.iter().map(|privilege| (*privilege, path.clone()))),
        }
    }
    Ok(granted)
}
