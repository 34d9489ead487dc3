//! Says where a read of the tables goes on, by tokens and keys, which outlast a restart of the node.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// The format's version, which stands before a cursor's JSON.
const VERSION: &str = "1:";

/// A table, and a place in it. Tables are read in the order of their paths.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Cursor {
    pub path: String,
    pub id: Uuid,
    /// Whether partitions are read against their clustering order.
    pub is_reversed: bool,
    pub place: Place,
}

/// What is read next in a table.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Place {
    /// The partitions after this token.
    After(i64),
    /// The static columns of a partition that is read by itself.
    Partition { token: i64, key: Vec<Serialized> },
    /// The rows of such a partition that follow all whose clustering key starts with `after`, and share all
    /// but its last value. If `after` is empty, all its rows.
    Rows { token: i64, key: Vec<Serialized>, after: Vec<Serialized> },
}

/// A value in the bytes of the native protocol. It is stored as hex.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Serialized(pub Vec<u8>);

impl Cursor {
    pub fn parse(text: &str) -> Result<Self, String> {
        let json = text.strip_prefix(VERSION).ok_or("another version of afterwrite saved the backfill's position; end it with --cancel, and start it again")?;
        serde_json::from_str(json).map_err(|_| {
            "the backfill's saved position is damaged; end it with --cancel, and start it again".into()
        })
    }

    pub fn text(&self) -> String {
        format!("{VERSION}{}", serde_json::to_string(self).unwrap_or_default())
    }
}

impl Place {
    /// The start of a table. No key has the least token.
    pub const START: Self = Self::After(i64::MIN);

    /// Returns the share of the token ring that lies before this place.
    pub fn share(&self) -> f64 {
        let (Self::After(token) | Self::Partition { token, .. } | Self::Rows { token, .. }) = self;
        token.abs_diff(i64::MIN) as f64 / u64::MAX as f64
    }
}

impl TryFrom<String> for Serialized {
    type Error = hex::FromHexError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        hex::decode(text).map(Self)
    }
}

impl From<Serialized> for String {
    fn from(value: Serialized) -> Self {
        hex::encode(value.0)
    }
}
