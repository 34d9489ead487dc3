//! What a database logs beside plain values, and which of that a trigger takes.

use serde::{Deserialize, Serialize};

use super::{Value, put_text};

/// As a measurement: the whole row.
pub const WHOLE_ROW: &str = "*";
/// As a measurement: all of the device and all below it.
pub const ALL_BELOW: &str = "**";

/// The discriminants are stored in the journal, and in [`Kinds`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Value = 1,
    /// An insert that is no plain value, such as one element of a collection.
    Part = 2,
    /// Its device and measurement together are a path, which may hold wildcards.
    Delete = 4,
    /// A script's statement for a database. No source makes one.
    Statement = 8,
}

impl Kind {
    pub(super) fn from_code(code: u8) -> Option<Self> {
        [Self::Value, Self::Part, Self::Delete, Self::Statement].into_iter().find(|kind| *kind as u8 == code)
    }

    pub fn op(self) -> &'static str {
        match self {
            Self::Value | Self::Part => "insert",
            Self::Delete => "delete",
            Self::Statement => "execute",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kinds(u8);

impl Kinds {
    pub const NONE: Self = Self(0);
    pub const VALUES: Self = Self::NONE.with(Kind::Value, true);
    pub const LOGGED: Self = Self::VALUES.with(Kind::Part, true).with(Kind::Delete, true);

    pub const fn with(self, kind: Kind, is_wanted: bool) -> Self {
        if is_wanted { Self(self.0 | kind as u8) } else { self }
    }

    pub fn has(self, kind: Kind) -> bool {
        self.0 & kind as u8 != 0
    }
}

impl Default for Kinds {
    fn default() -> Self {
        Self::VALUES
    }
}

/// One cell of a row that only the `changes` format shows in full.
#[derive(Debug, Clone)]
pub struct Change<'a> {
    pub measurement: &'a str,
    /// [`Value::NONE`] if it has none.
    pub value: Value<'a>,
    pub kind: Kind,
    /// Further members of its JSON object, each after a comma.
    pub details: &'a [u8],
}

/// Begins one of a change's details.
pub fn put_detail(details: &mut Vec<u8>, name: &str) {
    details.push(b',');
    put_text(details, name);
    details.push(b':');
}

/// The timestamps that a delete covers, both included.
pub fn put_range(details: &mut Vec<u8>, from: i64, to: i64) {
    details.extend_from_slice(format!(r#","range":{{"from":{from},"to":{to}}}"#).as_bytes());
}
