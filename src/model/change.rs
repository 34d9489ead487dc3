//! The kinds of changes that a database logs, such as values and deletes, and the sets of kinds that triggers
//! take.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::{Value, put_text};

/// The measurement name that stands for the whole row.
pub const WHOLE_ROW: &str = "*";
/// The measurement name that stands for all series of the device and below it.
pub const ALL_BELOW: &str = "**";

/// The kind of a change. The discriminants are stored in the journal, and in [`Kinds`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// An insert of a plain value.
    Value = 1,
    /// An insert that is no plain value, such as one element of a collection.
    Part = 2,
    /// A delete. Its device and measurement together are a path, which may hold wildcards.
    Delete = 4,
    /// A script's statement for a database. No source makes one.
    Statement = 8,
}

impl Kind {
    pub fn from_code(code: u8) -> Option<Self> {
        [Self::Value, Self::Part, Self::Delete, Self::Statement].into_iter().find(|kind| *kind as u8 == code)
    }

    /// Returns the `op` that the `changes` format writes for this kind.
    pub fn op(self) -> &'static str {
        match self {
            Self::Value | Self::Part => "insert",
            Self::Delete => "delete",
            Self::Statement => "execute",
        }
    }
}

/// A set of [`Kind`]s, one bit for each.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kinds(u8);

impl Kinds {
    pub const NONE: Self = Self(0);
    pub const VALUES: Self = Self::NONE.with(Kind::Value, true);
    /// All kinds that a source can make.
    pub const LOGGED: Self = Self::VALUES.with(Kind::Part, true).with(Kind::Delete, true);

    /// Returns this set, with `kind` added if `is_wanted` is true.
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
    /// The value, or [`Value::NONE`] if the change has none.
    pub value: Value<'a>,
    pub kind: Kind,
    /// Further members of the change's JSON object, each after a comma.
    pub details: &'a [u8],
}

/// The details of a delete that say what it covers.
#[derive(Debug, Deserialize)]
pub struct DeleteDetails {
    pub range: DeletedRange,
    /// The tags, counted from 1, that must not be null.
    #[serde(default)]
    pub not_null: Vec<usize>,
    /// Set where Cassandra has deleted only a range of rows, or only one element of a collection.
    pub rows: Option<IgnoredAny>,
    pub element: Option<IgnoredAny>,
}

/// The timestamps that a delete covers, with both ends included.
#[derive(Debug, Deserialize)]
pub struct DeletedRange {
    pub from: i64,
    pub to: i64,
}

impl DeleteDetails {
    /// Reads the details of a row and of its change, which the journal holds as JSON members.
    pub fn read(details: [&[u8]; 2]) -> Option<Self> {
        let members = details.concat();
        serde_json::from_slice(&[b"{", members.strip_prefix(b",")?, b"}"].concat()).ok()
    }
}

/// Begins one of a change's details by writing `,"name":`. The caller writes the value.
pub fn put_detail(details: &mut Vec<u8>, name: &str) {
    details.push(b',');
    put_text(details, name);
    details.push(b':');
}

/// Writes the `range` detail: the timestamps that a delete covers, with both ends included.
pub fn put_range(details: &mut Vec<u8>, from: i64, to: i64) {
    details.extend_from_slice(format!(r#","range":{{"from":{from},"to":{to}}}"#).as_bytes());
}
