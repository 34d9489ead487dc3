//! Keeps lists of measurements as JSON strings, since a device that writes one row at a time repeats its list.

use std::ops::Range;

use foldhash::HashMap;

use super::assembly::SPARE;
use crate::model::{Reader, put_text};

/// The size past which all lists are forgotten, so that measurements which come and go cannot fill memory.
const MAX_BYTES: usize = 4 << 20;
/// An estimate of a list's size, besides its names.
const BYTES_PER_LIST: usize = 256;

/// One list of measurements as JSON strings.
#[derive(Debug)]
pub(super) struct RenderedNames {
    /// The strings, followed by [`SPARE`].
    pub text: Vec<u8>,
    /// Where each column's string is in `text`.
    pub places: Vec<Range<usize>>,
}

/// The lists that have been rendered, by their encoded form.
#[derive(Debug, Default)]
pub(super) struct NameCache {
    indexes: HashMap<Box<[u8]>, usize>,
    lists: Vec<RenderedNames>,
    bytes: usize,
}

impl NameCache {
    /// Returns the strings for a batch's encoded names.
    #[inline]
    pub fn get(&mut self, encoded: &[u8]) -> Option<&RenderedNames> {
        let index = self.indexes.get(encoded).copied().unwrap_or_else(|| self.add(encoded));
        self.lists.get(index)
    }

    /// Renders a list, and returns its index.
    #[cold]
    fn add(&mut self, encoded: &[u8]) -> usize {
        if self.bytes > MAX_BYTES {
            *self = Self::default();
        }
        let mut rendered = RenderedNames { text: Vec::new(), places: Vec::new() };
        let mut names = Reader::new(encoded);
        while let Ok(name) = names.prefixed() {
            let start = rendered.text.len();
            put_name(&mut rendered.text, name);
            rendered.places.push(start..rendered.text.len());
        }
        rendered.text.extend_from_slice(&SPARE);
        self.bytes +=
            BYTES_PER_LIST + encoded.len() + rendered.text.len() + size_of_val(rendered.places.as_slice());
        self.indexes.insert(encoded.into(), self.lists.len());
        self.lists.push(rendered);
        self.lists.len() - 1
    }
}

/// Writes a name as a JSON string, with a fast path for names that need no escapes.
#[inline(always)]
pub(super) fn put_name(out: &mut Vec<u8>, name: &[u8]) {
    // Looking at every byte is quicker than stopping at the first that needs an escape.
    let needs_escapes = name
        .iter()
        .fold(false, |any, byte| any | !matches!(byte, b' '..=b'~') | matches!(byte, b'"' | b'\\'));
    if needs_escapes {
        put_text(out, &String::from_utf8_lossy(name));
        return;
    }
    out.push(b'"');
    out.extend_from_slice(name);
    out.push(b'"');
}
