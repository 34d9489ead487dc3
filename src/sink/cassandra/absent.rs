//! Takes the place of this folder in a build without the feature `cassandra`.

use super::SinkType;
use crate::net::Database;
use crate::setting::{Invalid, Keys};

pub const TYPE: SinkType = SinkType {
    name: "cassandra",
    read: |_, _| Err(Invalid::needs_feature("type", "cassandra")),
    keys: Keys::default,
    formats: &[],
    database: Some(Database::Cassandra),
};
