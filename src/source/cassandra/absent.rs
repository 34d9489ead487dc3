//! Takes the place of this folder in a build without the feature `cassandra`.

use super::{Capabilities, SourceType};
use crate::setting::{Invalid, Keys};

pub const TYPE: SourceType = SourceType {
    name: "cassandra",
    read: |_| Err(Invalid::needs_feature("type", "cassandra")),
    keys: Keys::default,
    capabilities: Capabilities::NONE,
};
