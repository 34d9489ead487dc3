//! Takes the place of this folder in a build without the feature `kafka`.

use super::{MessageFormat, SinkType};
use crate::setting::{Invalid, Keys};

pub const TYPE: SinkType = SinkType {
    name: "kafka",
    read: |_, _| Err(Invalid::needs_feature("type", "kafka")),
    keys: Keys::default,
    formats: MessageFormat::JSON,
    database: None,
};
