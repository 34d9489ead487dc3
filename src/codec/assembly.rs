//! The template's fast path: puts JSON objects together from the parts that they repeat.
//!
//! A buffer of a fixed size stays in the cache and never grows, so a part is one copy of a fixed size.

use std::ops::Range;

use crate::model::Column;
use crate::model::json::{CELL_LEN, put_cell};

/// The padding that must follow the last part, so that a copy of a fixed size can read past its end.
pub(super) const SPARE: [u8; 64] = [0; 64];
/// The size of the buffer in bytes.
pub(super) const LEN: usize = 4096;
/// The buffer counts as full with less room than this. Most objects are shorter.
const ROOM: usize = 512;

/// A part of an object: a text that ends with [`SPARE`], and the place of the part in it.
pub(super) type Part<'a> = (&'a [u8], &'a Range<usize>);

/// An object's parts, in their order. The value goes before the `ending`.
pub(super) struct Parts<'a> {
    pub device: Part<'a>,
    pub name: Part<'a>,
    pub time: Part<'a>,
    pub ending: Part<'a>,
}

/// A buffer of finished objects, of which the first `len` bytes are in use.
pub(super) struct Assembly<'a> {
    buffer: &'a mut [u8; LEN],
    len: usize,
}

impl<'a> Assembly<'a> {
    pub fn new(buffer: &'a mut [u8; LEN]) -> Self {
        Self { buffer, len: 0 }
    }

    /// Adds the object for one cell, and returns its length. Returns `None` and adds nothing if the cell
    /// needs the template's general path.
    #[inline(always)]
    pub fn put(&mut self, parts: Parts<'_>, column: &Column<'_>, row: usize) -> Option<usize> {
        let mut end = self.put_part::<64>(self.len, parts.device)?;
        end = self.put_part::<32>(end, parts.name)?;
        end = self.put_part::<48>(end, parts.time)?;
        end += put_cell(self.buffer.get_mut(end..end + CELL_LEN)?.first_chunk_mut()?, column, row)?;
        end = self.put_part::<64>(end, parts.ending)?;
        let object_len = end - self.len;
        self.len = end;
        Some(object_len)
    }

    /// Copies a part to `at`, and returns where it ends. A part of up to `BLOCK` bytes is copied as a whole
    /// block, whose excess is overwritten later.
    #[inline(always)]
    fn put_part<const BLOCK: usize>(&mut self, at: usize, (text, part): Part<'_>) -> Option<usize> {
        let len = part.end - part.start;
        if len <= BLOCK {
            self.buffer.get_mut(at..at + BLOCK)?.copy_from_slice(text.get(part.start..part.start + BLOCK)?);
        } else {
            self.buffer.get_mut(at..at + len)?.copy_from_slice(text.get(part.clone())?);
        }
        Some(at + len)
    }

    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.len > LEN - ROOM
    }

    /// Moves the finished objects to `out`.
    #[inline(always)]
    pub fn empty_into(&mut self, out: &mut Vec<u8>) {
        out.extend_from_slice(self.buffer.get(..self.len).unwrap_or_default());
        self.len = 0;
    }
}
