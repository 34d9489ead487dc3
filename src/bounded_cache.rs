//! A cache that empties itself at a size, so that keys which come and go cannot fill memory.

use foldhash::HashMap;

/// An estimate of an entry's size, besides its key and what its value points to.
const BYTES_PER_ENTRY: usize = 128;

/// Values by keys of bytes, which take about `MAX_BYTES` at most.
#[derive(Debug)]
pub struct BoundedCache<T, const MAX_BYTES: usize> {
    /// Indexes into `values`. With them a hit takes one lookup, though a miss changes the map.
    indexes: HashMap<Box<[u8]>, usize>,
    values: Vec<T>,
    /// The estimated size of the entries.
    bytes: usize,
}

impl<T, const MAX_BYTES: usize> Default for BoundedCache<T, MAX_BYTES> {
    fn default() -> Self {
        Self { indexes: HashMap::default(), values: Vec::new(), bytes: 0 }
    }
}

impl<T, const MAX_BYTES: usize> BoundedCache<T, MAX_BYTES> {
    /// Returns the key's value. If there is none, `compute` gives it with its size in bytes.
    #[inline]
    pub fn get(&mut self, key: &[u8], compute: impl FnOnce() -> Option<(T, usize)>) -> Option<&T> {
        let index = self.indexes.get(key).copied().or_else(|| self.add(key, compute))?;
        self.values.get(index)
    }

    /// Computes and keeps a value, and returns its index.
    #[cold]
    fn add(&mut self, key: &[u8], compute: impl FnOnce() -> Option<(T, usize)>) -> Option<usize> {
        let (value, size) = compute()?;
        if self.bytes > MAX_BYTES {
            *self = Self::default();
        }
        self.bytes += BYTES_PER_ENTRY + key.len() + size;
        self.indexes.insert(key.into(), self.values.len());
        self.values.push(value);
        Some(self.values.len() - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_computed_once_until_the_cache_is_full() {
        let mut cache = BoundedCache::<u8, 1000>::default();
        assert_eq!(cache.get(b"a", || None), None);
        assert_eq!(cache.get(b"a", || Some((1, 0))), Some(&1));
        assert_eq!(cache.get(b"b", || Some((2, 1000))), Some(&2));
        assert_eq!(cache.get(b"a", || None), Some(&1));
        assert_eq!(cache.get(b"c", || Some((3, 0))), Some(&3));
        assert_eq!(cache.get(b"a", || None), None);
    }
}
