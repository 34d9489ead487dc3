//! Describes which partitions of a source's topics are assigned to this process.

use serde::{Deserialize, Serialize};

use super::{Micros, path};

/// Identifies a partition of one source's topic. The default stands for a source without partitions. Ids are
/// stored, so the way they are computed never changes.
///
/// The lower half names the partition. The upper half is zero, unless the id is that of one lease of it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PartitionId(pub u64);

impl PartitionId {
    /// The id for a timer's outputs, which say nothing about the partition on which their device's points
    /// arrive.
    pub const UNKNOWN: Self = Self(u32::MAX as u64);

    /// Computes a partition's id, which is never the default or [`Self::UNKNOWN`].
    pub fn of(source: &str, topic: &str, partition: i32) -> Self {
        Self(
            crc32fast::hash(format!("{source}\0{topic}\0{partition}").as_bytes())
                .clamp(1, u32::MAX - 1)
                .into(),
        )
    }

    /// Draws an id for a new lease of this partition.
    pub fn leased(self) -> Self {
        Self(self.stable().0 | u64::from(fastrand::u32(1..)) << 32)
    }

    pub fn is_leased(self) -> bool {
        self != self.stable()
    }

    /// Returns the id of the partition itself, which is the same for all its leases.
    pub fn stable(self) -> Self {
        Self(self.0 & u64::from(u32::MAX))
    }
}

/// The partitions of a source that this process reads, and the partitions that it leaves to others.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    /// The time of the end-offset poll that found this assignment.
    pub since: Micros,
    /// For each topic, how many partitions it has and which are ours.
    pub topics: Vec<(u32, Vec<u32>)>,
    /// The partitions that are not ours, ascending.
    pub foreign: Vec<PartitionId>,
    /// How many nodes after `root` the records' keys have, if they are not whole devices. Only a lease sets
    /// this.
    #[serde(skip)]
    pub key_depth: Option<usize>,
}

impl Assignment {
    /// Whether the partition is assigned elsewhere.
    pub fn is_foreign(&self, partition_id: PartitionId) -> bool {
        self.foreign.binary_search(&partition_id).is_ok()
    }

    /// Whether a record of this device would go to a partition that is not ours, in every topic.
    pub fn is_foreign_key(&self, device: &str) -> bool {
        let key = self.key_depth.map_or(device, |depth| path::prefix(device, depth));
        let hash = murmur2(key.as_bytes()) & 0x7fff_ffff;
        let is_ours =
            |(count, ours): &(u32, Vec<u32>)| hash.checked_rem(*count).is_some_and(|n| ours.contains(&n));
        !self.foreign.is_empty() && !self.topics.iter().any(is_ours)
    }
}

/// Hashes a key as Kafka's Java client does to choose a partition.
fn murmur2(bytes: &[u8]) -> u32 {
    const MULTIPLIER: u32 = 0x5bd1_e995;
    let mix = |word: u32, shift: u32| (word ^ word >> shift).wrapping_mul(MULTIPLIER);
    let (words, rest) = bytes.as_chunks();
    let mut hash = words.iter().fold(0x9747_b28c ^ bytes.len() as u32, |hash, word| {
        hash.wrapping_mul(MULTIPLIER) ^ mix(u32::from_le_bytes(*word).wrapping_mul(MULTIPLIER), 24)
    });
    if !rest.is_empty() {
        let tail = rest.iter().rfold(0, |tail, byte| tail << 8 | u32::from(*byte));
        hash = (hash ^ tail).wrapping_mul(MULTIPLIER);
    }
    hash = mix(hash, 13);
    hash ^ hash >> 15
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected hashes come from Kafka's `Utils.murmur2`.
    #[test]
    fn keys_hash_as_in_java() {
        for (key, hash) in [
            ("21", -973932308),
            ("abc", 479470107),
            ("foobar", -790332482),
            ("a-little-bit-long-string", -985981536),
        ] {
            assert_eq!(murmur2(key.as_bytes()) as i32, hash, "{key}");
        }
    }
}
