//! The records of the state topic, and which of them a change must write.
//!
//! The state of an input partition lies in the state topic's partition of the same number.
//!
//! ```text
//! key    group \0 topic \0 section \0 chunk number \0 name
//! value  u8 format version, then up to 512 KiB of the row's value. A tombstone removes the record
//! ```
//!
//! A section is a stage's name, or starts with `\x01` and belongs to the source. In a stage's section, a name
//! is a trigger, `\0`, and a key of its state. Within this module, keys lack the group and the topic.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;

use anyhow::{Context, ensure};
use foldhash::quality::FixedState;
use serde::{Deserialize, Serialize};

use crate::model::Micros;

const VERSION: u8 = 1;
/// The most bytes of a row in one record. Kafka's default limit is about twice that.
const CHUNK_LEN: usize = 512 << 10;

/// The section of the decoder's checkpoints, such as Sparkplug's births.
pub const DECODER: &str = "\u{1}decoder";
/// The section of the dead letters.
pub const LETTERS: &str = "\u{1}letters";
/// The key of the [`CommitRecord`].
pub const COMMIT_KEY: &str = "\u{1}commit\u{0}0\u{0}";

/// Records by their keys. `None` is a tombstone.
pub type Changes = BTreeMap<String, Option<Vec<u8>>>;
/// The records that a partition's state consists of.
pub type Records = BTreeMap<String, Vec<u8>>;

/// The last record of each commit for a partition. It is stored as JSON.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct CommitRecord {
    /// The offset of the first input record that the state does not include.
    pub next: i64,
    /// A number that was drawn for the partition's first commit. It tells a topic that was made anew.
    pub lineage: u64,
    pub time: Micros,
}

impl CommitRecord {
    pub fn encode(&self) -> Vec<u8> {
        [&[VERSION], serde_json::to_vec(self).unwrap_or_default().as_slice()].concat()
    }

    pub fn find_in(records: &Records) -> anyhow::Result<Option<Self>> {
        records.get(COMMIT_KEY).map(|value| Ok(serde_json::from_slice(content(value)?)?)).transpose()
    }
}

/// The metadata of a committed offset, which says where the state for that offset ends.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Marker {
    pub lineage: u64,
    /// The offset of the [`CommitRecord`] in the state topic.
    pub offset: i64,
}

impl Marker {
    pub fn encode(self) -> String {
        format!("afterwrite-state-{VERSION} {} {}", self.lineage, self.offset)
    }

    /// Returns `None` for an offset that another program has committed, or afterwrite without a state topic.
    pub fn decode(metadata: &str) -> Option<Self> {
        let (lineage, offset) =
            metadata.strip_prefix(&format!("afterwrite-state-{VERSION} "))?.split_once(' ')?;
        Some(Self { lineage: lineage.parse().ok()?, offset: offset.parse().ok()? })
    }
}

/// Returns what the keys of a group's input topic start with.
pub fn key_prefix(group: &str, topic: &str) -> String {
    format!("{group}\0{topic}\0")
}

fn key(section: &str, chunk: usize, name: &str) -> String {
    format!("{section}\0{chunk}\0{name}")
}

/// Returns a record's value without its version.
fn content(value: &[u8]) -> anyhow::Result<&[u8]> {
    let (version, content) = value.split_first().context("a record of the state topic is empty")?;
    ensure!(
        *version == VERSION,
        "the state topic has format {version}, which a newer afterwrite wrote; this one reads format {VERSION}, so upgrade this worker"
    );
    Ok(content)
}

/// Passes each row to `take` with its section and its name, in the order of those.
pub fn each_row(records: &Records, mut take: impl FnMut(&str, &str, &[u8])) -> anyhow::Result<()> {
    for (first_key, value) in records {
        let mut parts = first_key.splitn(3, '\0');
        let (Some(section), Some("0"), Some(name)) = (parts.next(), parts.next(), parts.next()) else {
            continue;
        };
        let first = content(value)?;
        if first.len() < CHUNK_LEN {
            take(section, name, first);
            continue;
        }
        let mut whole = first.to_vec();
        for further in (1..).map_while(|chunk| records.get(&key(section, chunk, name))) {
            whole.extend_from_slice(content(further)?);
        }
        take(section, name, &whole);
    }
    Ok(())
}

/// Turns a partition's changed rows into records, and leaves out those that Kafka has already.
#[derive(Default)]
pub struct ChangeSet {
    /// The hash of each record that Kafka has, once `unsent` is committed.
    hashes: BTreeMap<String, u64>,
    pub unsent: Changes,
}

fn hash(value: &[u8]) -> u64 {
    FixedState::default().hash_one(value)
}

impl ChangeSet {
    pub fn new(stored: &Records) -> Self {
        let hashes = stored
            .iter()
            .filter(|(key, _)| *key != COMMIT_KEY)
            .map(|(key, value)| (key.clone(), hash(value)));
        Self { hashes: hashes.collect(), unsent: Changes::new() }
    }

    /// Sets or removes a row. Returns the number of records that it has.
    pub fn set(&mut self, section: &str, name: &str, value: Option<&[u8]>) -> usize {
        let mut count = 0;
        let mut rest = value;
        // The last chunk is never a full one, so a short first chunk is known to be the only one.
        while let Some(bytes) = rest {
            let (chunk, after) = bytes.split_at(bytes.len().min(CHUNK_LEN));
            let key = key(section, count, name);
            let record = [&[VERSION], chunk].concat();
            if self.hashes.insert(key.clone(), hash(&record)) != Some(hash(&record)) {
                self.unsent.insert(key, Some(record));
            }
            rest = (chunk.len() == CHUNK_LEN).then_some(after);
            count += 1;
        }
        for chunk in count.. {
            let Some((key, _)) = self.hashes.remove_entry(&key(section, chunk, name)) else { break };
            self.unsent.insert(key, None);
        }
        count
    }

    /// Removes the rows of a section, other than the `kept` ones.
    pub fn remove_others(&mut self, section: &str, kept: &BTreeSet<String>) {
        let start = key(section, 0, "");
        let names = self.hashes.range(start.clone()..).map_while(|(key, _)| key.strip_prefix(&start));
        for name in Vec::from_iter(names.filter(|name| !kept.contains(*name)).map(String::from)) {
            self.set(section, &name, None);
        }
    }

    /// Returns the stages that have any rows.
    pub fn stages(&self) -> Vec<String> {
        let mut stages = Vec::new();
        // The source's own sections sort first.
        let mut from = "\u{2}".to_owned();
        while let Some((section, _)) =
            self.hashes.range(from..).next().and_then(|(key, _)| key.split_once('\0'))
        {
            from = format!("{section}\u{1}");
            stages.push(section.into());
        }
        stages
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(40))]

        #[test]
        fn the_records_give_back_the_rows_and_an_unchanged_row_writes_none(
            steps in prop::collection::vec((0..2usize, 0..3usize, prop::option::of((0..6usize, 0..2u8)), 0..8u8), 1..25),
        ) {
            const LENS: [usize; 6] = [0, 3, CHUNK_LEN - 1, CHUNK_LEN, CHUNK_LEN + 1, 2 * CHUNK_LEN];
            let (mut records, mut expected, mut set) = (Records::new(), BTreeMap::new(), ChangeSet::default());
            for (section, name, value, action) in steps {
                let (section, name) = (["a", "a b"][section], ["", "t\u{0}1\u{0}k", "t\u{0}k"][name]);
                let value = value.map(|(len, byte)| vec![byte; LENS[len]]);
                let row = (section.to_owned(), name.to_owned());
                let is_same = expected.get(&row) == value.as_ref();
                set.set(section, name, value.as_deref());
                prop_assert_eq!(set.unsent.is_empty(), is_same);
                expected.remove(&row);
                expected.extend(value.map(|value| (row, value)));
                if action == 0 {
                    set.remove_others(section, &[name.to_owned()].into());
                    expected.retain(|(of, other), _| of != section || other == name);
                }
                for (key, record) in std::mem::take(&mut set.unsent) {
                    records.remove(&key);
                    records.extend(record.map(|record| (key, record)));
                }
                if action == 1 {
                    set = ChangeSet::new(&records);
                }
                let mut rows = BTreeMap::new();
                each_row(&records, |section, name, value| drop(rows.insert((section.into(), name.into()), value.to_vec()))).unwrap();
                prop_assert!(rows == expected);
                let stages = BTreeSet::from_iter(expected.keys().map(|(section, _)| section.clone()));
                prop_assert_eq!(set.stages(), Vec::from_iter(stages));
            }
        }
    }

    #[test]
    fn a_record_of_a_later_format_is_refused() {
        let records = Records::from([(key("a", 0, "n"), vec![VERSION + 1])]);
        assert!(each_row(&records, |_, _, _| {}).unwrap_err().to_string().contains("newer afterwrite"));
    }
}
