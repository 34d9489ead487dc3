//! One batch of points, ready to send.

use bytes::{Bytes, BytesMut};

#[derive(Debug, Clone)]
pub struct Message {
    body: Bytes,
    /// Each object's length, with the comma or bracket after it.
    lens: Vec<u32>,
}

impl Message {
    /// `objects` are one or more template objects, each followed by a comma that `lens` counts.
    pub fn new(mut buffer: BytesMut, objects: &[u8], lens: Vec<u32>) -> Self {
        let unseparated = objects.strip_suffix(b",").unwrap_or(objects);
        buffer.clear();
        buffer.reserve(unseparated.len() + 2);
        [b"[", unseparated, b"]"].into_iter().for_each(|part| buffer.extend_from_slice(part));
        Self { body: buffer.freeze(), lens }
    }

    /// From a JSON array that was a message before.
    pub fn parse(body: &[u8]) -> Option<Self> {
        let objects: Vec<&serde_json::value::RawValue> = serde_json::from_slice(body).ok()?;
        let text = String::from_iter(objects.iter().flat_map(|object| [object.get(), ","]));
        Some(Self::new(
            BytesMut::new(),
            text.as_bytes(),
            objects.iter().map(|object| object.get().len() as u32 + 1).collect(),
        ))
    }

    /// The JSON array.
    pub fn body(&self) -> Bytes {
        self.body.clone()
    }

    pub fn points(&self) -> usize {
        self.lens.len()
    }

    pub fn objects(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = self.body.get(1..).unwrap_or_default();
        self.lens.iter().filter_map(move |len| Some(rest.split_off(..*len as usize)?.split_last()?.1))
    }
}
