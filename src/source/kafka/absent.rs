//! Takes the place of this folder in a build without the feature `kafka`.

use super::{Capabilities, SourceType};
use crate::setting::{Invalid, Keys};

pub const TYPE: SourceType = SourceType {
    name: "kafka",
    read: |_| Err(Invalid::needs_feature("type", "kafka")),
    keys: Keys::default,
    capabilities: Capabilities {
        topic_separator: '.',
        has_keys: true,
        read_for_stream: Some(|_| Err(Invalid::needs_feature("type", "kafka"))),
        ..Capabilities::NONE
    },
};
