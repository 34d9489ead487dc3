//! Keeps lists of measurements as JSON strings, since a device that writes one row at a time repeats its list.

use std::ops::Range;

use super::assembly::SPARE;
use crate::bounded_cache::BoundedCache;
use crate::model::{Reader, put_text};

/// The size past which all lists are forgotten.
const MAX_BYTES: usize = 4 << 20;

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
pub(super) struct NameCache(BoundedCache<RenderedNames, MAX_BYTES>);

impl NameCache {
    /// Returns the strings for a batch's encoded names.
    #[inline]
    pub fn get(&mut self, encoded: &[u8]) -> Option<&RenderedNames> {
        self.0.get(encoded, || {
            let mut rendered = RenderedNames { text: Vec::new(), places: Vec::new() };
            let mut names = Reader::new(encoded);
            while let Ok(name) = names.prefixed() {
                let start = rendered.text.len();
                put_name(&mut rendered.text, name);
                rendered.places.push(start..rendered.text.len());
            }
            rendered.text.extend_from_slice(&SPARE);
            let size =
                size_of::<RenderedNames>() + rendered.text.len() + size_of_val(rendered.places.as_slice());
            Some((rendered, size))
        })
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
