//! Unpacks a compressed payload, up to a limit.

use std::io::Read;

use flate2::bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use schemars::JsonSchema;
use serde::Deserialize;

/// A way in which payloads are compressed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Compression {
    Gzip,
    Zlib,
    Zstd,
    /// Deflate without a header, by eKuiper's name for it.
    Flate,
}

impl Compression {
    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Zlib => "zlib",
            Self::Zstd => "zstd",
            Self::Flate => "flate",
        }
    }

    /// Guesses the compression from the header that the bytes begin with. The guess serves only for advice.
    pub fn by_header(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0x78, 0x01 | 0x9c | 0xda, ..] => Some(Self::Zlib),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Self::Zstd),
            _ => None,
        }
    }

    /// Unpacks the bytes. Returns `None`, without reading on, once they give more than `max_len`.
    pub fn unpack(self, packed: &[u8], max_len: usize) -> Result<Option<Vec<u8>>, String> {
        let unreadable = |cause: std::io::Error| format!("not {}: {cause}", self.name());
        let reader: Box<dyn Read> = match self {
            Self::Gzip => Box::new(MultiGzDecoder::new(packed)),
            Self::Zlib => Box::new(ZlibDecoder::new(packed)),
            Self::Zstd => Box::new(zstd::Decoder::with_buffer(packed).map_err(unreadable)?),
            Self::Flate => Box::new(DeflateDecoder::new(packed)),
        };
        let mut unpacked = Vec::new();
        reader.take(max_len as u64 + 1).read_to_end(&mut unpacked).map_err(unreadable)?;
        Ok((unpacked.len() <= max_len).then_some(unpacked))
    }
}
