//! Compresses a request's body.

use std::io::{self, Write};

use bytes::Bytes;
use flate2::write::GzEncoder;
use schemars::JsonSchema;
use serde::Deserialize;

/// The longest body that is compressed on the sender's thread. A longer one would delay other sinks there.
const MAX_INLINE_LEN: usize = 32 << 10;

/// The values of the key `compression`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Compression {
    #[default]
    None,
    Gzip,
    Zstd,
}

impl Compression {
    /// Returns the value of the Content-Encoding header.
    pub fn encoding(self) -> Option<&'static str> {
        match self {
            Self::None => None,
            Self::Gzip => Some("gzip"),
            Self::Zstd => Some("zstd"),
        }
    }

    /// Compresses a body, on a thread of its own if the body is long.
    pub async fn pack(self, body: Bytes) -> io::Result<Bytes> {
        if self == Self::None || body.len() <= MAX_INLINE_LEN {
            return self.pack_here(body);
        }
        tokio::task::spawn_blocking(move || self.pack_here(body)).await?
    }

    /// Compresses a body on the calling thread.
    fn pack_here(self, body: Bytes) -> io::Result<Bytes> {
        Ok(match self {
            Self::None => body,
            Self::Gzip => {
                let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::default());
                encoder.write_all(&body)?;
                encoder.finish()?.into()
            }
            Self::Zstd => zstd::bulk::compress(&body, zstd::DEFAULT_COMPRESSION_LEVEL)?.into(),
        })
    }
}
