//! Remembers what was worked out for a batch's device and names.

use std::sync::Arc;

use foldhash::HashMap;

use super::Batch;

/// Past this the cache starts again, so that series which come and go cannot fill memory.
const MAX_BYTES: usize = 8 << 20;
const BYTES_PER_ENTRY: usize = 128;

#[derive(Debug)]
pub struct ShapeCache<T: ?Sized> {
    entries: HashMap<Box<[u8]>, Arc<T>>,
    bytes: usize,
}

impl<T: ?Sized> Default for ShapeCache<T> {
    fn default() -> Self {
        Self { entries: HashMap::default(), bytes: 0 }
    }
}

impl<T: ?Sized> ShapeCache<T> {
    pub fn get(&mut self, batch: &Batch<'_>, work_out: impl FnOnce() -> Arc<T>) -> Arc<T> {
        if let Some(known) = self.entries.get(batch.shape()) {
            return known.clone();
        }
        if self.bytes > MAX_BYTES {
            *self = Self::default();
        }
        self.bytes += 2 * batch.shape().len() + BYTES_PER_ENTRY;
        self.entries.entry(batch.shape().into()).or_insert(work_out()).clone()
    }
}
