//! Shows live queries what the sources read. A slow query misses some input, and never slows a source.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};

use super::LastMessage;
use crate::codec::stream::{Message, OwnedMessage, Prepared};
use crate::matching::{Selection, Selector};
use crate::model::{Batch, Batches};
use crate::notifier::Notifier;

const MAX_WATCHES: usize = 32;
/// The most bytes that may be queued for one watch. One larger item is accepted if the queue is empty.
const MAX_WAITING_LEN: usize = 4 << 20;

/// One item that a watch delivers.
pub enum WatchItem {
    Batches(Batches),
    Message(OwnedMessage, Arc<Prepared>),
    /// This many points or messages were dropped here, because the queue was full.
    Missed(u64),
}

/// The input that a watch asks for.
enum WatchTarget {
    Points(Selector, Box<Mutex<Selection>>),
    Messages { source: String },
}

/// The queue of one watch, which the sources fill and the query empties.
struct WatchQueue {
    target: WatchTarget,
    /// The queued items, and their size in bytes.
    waiting: Mutex<(VecDeque<WatchItem>, usize)>,
    notifier: Notifier,
}

impl WatchQueue {
    /// Queues a copy of an item of `len` bytes. If there is no room, counts its points or messages as missed.
    fn offer(&self, len: usize, copy: impl FnOnce() -> WatchItem, count: impl FnOnce() -> u64) {
        let len = len + size_of::<WatchItem>();
        let mut waiting = self.waiting.lock();
        let (items, size) = &mut *waiting;
        let was_empty = *size == 0;
        if was_empty || *size + len <= MAX_WAITING_LEN {
            items.push_back(copy());
            *size += len;
            if was_empty {
                self.notifier.notify();
            }
        } else if let Some(WatchItem::Missed(missed)) = items.back_mut() {
            *missed += count();
        } else {
            items.push_back(WatchItem::Missed(count()));
        }
    }
}

/// The watches of all live queries, and the last message of each stream. Clones share them.
#[derive(Clone, Default)]
pub struct Watchers {
    queues: Arc<RwLock<Vec<Arc<WatchQueue>>>>,
    /// Each stream's last message, by the source's name. The source owns the message, which is dropped with
    /// it.
    last_messages: Arc<Mutex<BTreeMap<String, Weak<Mutex<LastMessage>>>>>,
}

impl Watchers {
    /// Returns the place in which a stream keeps its last message.
    pub(super) fn keep_last_message(&self, source: &str) -> Arc<Mutex<LastMessage>> {
        let place = Arc::default();
        let mut all = self.last_messages.lock();
        all.retain(|_, place| place.strong_count() > 0);
        all.insert(source.into(), Arc::downgrade(&place));
        place
    }

    /// Returns a copy of the last message of a stream that is running.
    pub fn last_message(&self, source: &str) -> Option<LastMessage> {
        let place = self.last_messages.lock().get(source)?.upgrade()?;
        Some(place.lock().clone())
    }

    /// Starts a watch on the points that the selector matches.
    pub fn watch_points(&self, selector: Selector) -> Result<Watch, String> {
        let selection = Selection::new([&selector.path]);
        self.watch(WatchTarget::Points(selector, Box::new(selection.into())))
    }

    /// Starts a watch on the raw messages of a source.
    pub fn watch_messages(&self, source: &str) -> Result<Watch, String> {
        self.watch(WatchTarget::Messages { source: source.into() })
    }

    fn watch(&self, target: WatchTarget) -> Result<Watch, String> {
        let mut all = self.queues.write();
        if all.len() == MAX_WATCHES {
            return Err(format!(
                "{MAX_WATCHES} queries are running, which is the most that can run at once; end one, and try again"
            ));
        }
        let queue = Arc::new(WatchQueue { target, waiting: Mutex::default(), notifier: Notifier::default() });
        all.push(queue.clone());
        Ok(Watch { queue, watchers: self.clone() })
    }

    /// Offers a batch to each watch that wants any of its points.
    pub(super) fn show_batch(&self, source: &str, batch: &Batch<'_>) {
        for watch in self.queues.read().iter() {
            let WatchTarget::Points(selector, selection) = &watch.target else { continue };
            let chosen = selection.lock().columns(batch);
            if !chosen.is_empty() && selector.sees(source) {
                let copy = || {
                    let mut copy = Batches::default();
                    copy.push(batch);
                    WatchItem::Batches(copy)
                };
                watch.offer(batch.encoded_len(), copy, || batch.points_from(&chosen, 0) as u64);
            }
        }
    }

    /// Offers a message to each watch on the source `from`.
    pub(super) fn show_message(&self, from: &str, message: &Message<'_>, prepared: Prepared) {
        let queues = self.queues.read();
        let watches_source = |watch: &&Arc<WatchQueue>| match &watch.target {
            WatchTarget::Messages { source } => source == from,
            WatchTarget::Points(..) => false,
        };
        if !queues.iter().any(|watch| watches_source(&watch)) {
            return;
        }
        let len = message.topic.len() + message.payload.len() + prepared.size();
        let prepared = Arc::new(prepared);
        for watch in queues.iter().filter(watches_source) {
            let copy = || {
                WatchItem::Message(message.to_owned_with(message.payload.to_vec().into()), prepared.clone())
            };
            watch.offer(len, copy, || 1);
        }
    }
}

/// One live query's subscription. It receives what the sources read until it is dropped.
pub struct Watch {
    queue: Arc<WatchQueue>,
    watchers: Watchers,
}

impl Watch {
    /// Waits for input, and returns all that is queued. Returns nothing if the timeout passes first.
    pub fn take(&self, timeout: Duration) -> VecDeque<WatchItem> {
        self.queue.notifier.wait(timeout);
        let (items, _) = std::mem::take(&mut *self.queue.waiting.lock());
        items
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.watchers.queues.write().retain(|watch| !Arc::ptr_eq(watch, &self.queue));
    }
}
