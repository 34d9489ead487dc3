//! What is remembered of each edge node, and its stored form.
//!
//! A session is stored under `/sparkplug-1/<group>/<node>`, and a birth under that key, a slash and its device, which
//! is empty for the node's own. Both are postcard. An empty value removes its key.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::birth::{Birth, Declared};
use crate::model::Micros;

/// The start of each stored key. It ends with the version of the values.
pub const KEY_PREFIX: &str = "/sparkplug-1/";
/// The most bytes that a stream's births and sessions may take. Each segment of the journal repeats them.
const MAX_STORED_LEN: usize = 16 << 20;
/// What a key and a session are counted as, beside the names in the key.
const ENTRY_LEN: usize = 64;

/// The state of an edge node's session, as of its last message.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Session {
    /// The `bdSeq` of the node's birth, which its death must have.
    pub bd_seq: Option<u64>,
    /// The `seq` of the last message.
    pub seq: Option<u8>,
    /// The timestamps of the last message and of the node's birth, by the node's clock.
    pub sent_at: u64,
    pub born_at: u64,
}

/// An edge node that has not died.
#[derive(Default)]
pub(super) struct EdgeNode {
    pub session: Session,
    /// The births of the node, under the empty name, and of each of its devices that is online.
    pub births: BTreeMap<String, Birth>,
    /// When the node was last asked for a rebirth.
    pub asked_at: Option<Micros>,
}

/// The edge nodes of one stream, by `<group>/<node>`, with the changes that are not stored yet.
#[derive(Default)]
pub(super) struct NodeStore {
    nodes: HashMap<String, EdgeNode>,
    stored_len: usize,
    /// The nodes that have sent no birth, which are forgotten when room is short.
    unborn: BTreeSet<String>,
    /// The nodes whose session has changed.
    unsaved_sessions: BTreeSet<String>,
    unsaved_births: BTreeMap<String, Vec<u8>>,
}

impl NodeStore {
    /// Restores the nodes from the entries of [`Self::take_unsaved`]. Entries with other keys are ignored.
    pub fn restore<'a>(entries: impl Iterator<Item = (&'a str, &'a [u8])>) -> Self {
        let mut store = Self::default();
        for (key, value) in entries {
            let Some(path) = key.strip_prefix(KEY_PREFIX) else { continue };
            match *Vec::from_iter(path.split('/')) {
                [_, _] => {
                    if let (Ok(session), Ok(node)) = (postcard::from_bytes(value), store.change(path)) {
                        node.session = session;
                    }
                }
                [group, node, device] => {
                    if let Ok((sent_at, metrics)) = postcard::from_bytes(value) {
                        // All that was stored has fitted before.
                        let _ = store.set_birth(&[group, node].join("/"), device, sent_at, metrics);
                    }
                }
                _ => {}
            }
        }
        store.take_unsaved();
        store
    }

    pub fn get(&self, id: &str) -> Option<&EdgeNode> {
        self.nodes.get(id)
    }

    /// Returns a node whose session is about to change. A new node is added if there is room.
    pub fn change(&mut self, id: &str) -> Result<&mut EdgeNode, String> {
        if !self.nodes.contains_key(id) {
            self.reserve(ENTRY_LEN + id.len())?;
            self.unborn.insert(id.into());
        }
        if !self.unsaved_sessions.contains(id) {
            self.unsaved_sessions.insert(id.into());
        }
        Ok(self.nodes.entry(id.into()).or_default())
    }

    /// Replaces the birth of a node or a device. If the new one has no room, the old one is gone all the same.
    pub fn set_birth(
        &mut self,
        id: &str,
        device: &str,
        sent_at: u64,
        metrics: Vec<Declared>,
    ) -> Result<(), String> {
        self.remove_birth(id, device);
        self.change(id)?;
        self.unborn.remove(id);
        let stored = postcard::to_stdvec(&(sent_at, &metrics)).map_err(|cause| cause.to_string())?;
        let stored_len = ENTRY_LEN + id.len() + device.len() + stored.len();
        self.reserve(stored_len)?;
        self.change(id)?.births.insert(device.into(), Birth::new(sent_at, metrics, stored_len));
        self.unsaved_births.insert(format!("{KEY_PREFIX}{id}/{device}"), stored);
        Ok(())
    }

    pub fn remove_birth(&mut self, id: &str, device: &str) {
        if let Some(birth) = self.nodes.get_mut(id).and_then(|node| node.births.remove(device)) {
            self.stored_len -= birth.stored_len;
            self.unsaved_births.insert(format!("{KEY_PREFIX}{id}/{device}"), Vec::new());
        }
    }

    /// Returns the names of a node's devices that are online.
    pub fn devices(&self, id: &str) -> Vec<String> {
        let names = self.get(id).into_iter().flat_map(|node| node.births.keys());
        names.filter(|name| !name.is_empty()).cloned().collect()
    }

    /// Forgets a node with all its births.
    pub fn remove(&mut self, id: &str) {
        for device in self.devices(id) {
            self.remove_birth(id, &device);
        }
        self.remove_birth(id, "");
        self.unborn.remove(id);
        if self.nodes.remove(id).is_some() {
            self.stored_len -= ENTRY_LEN + id.len();
            self.unsaved_sessions.insert(id.into());
        }
    }

    fn reserve(&mut self, added: usize) -> Result<(), String> {
        while self.stored_len + added > MAX_STORED_LEN
            && let Some(id) = self.unborn.pop_first()
        {
            self.remove(&id);
        }
        let len = self.stored_len + added;
        if len > MAX_STORED_LEN {
            let limit = MAX_STORED_LEN >> 20;
            return Err(format!(
                "the stream's births take {limit} MiB, which is the most; make a stream for each Sparkplug group"
            ));
        }
        self.stored_len = len;
        Ok(())
    }

    /// Returns the entries that have changed since the last call.
    pub fn take_unsaved(&mut self) -> BTreeMap<String, Vec<u8>> {
        let mut entries = std::mem::take(&mut self.unsaved_births);
        for id in std::mem::take(&mut self.unsaved_sessions) {
            let session = self.get(&id).and_then(|node| postcard::to_stdvec(&node.session).ok());
            entries.insert(format!("{KEY_PREFIX}{id}"), session.unwrap_or_default());
        }
        entries
    }
}
