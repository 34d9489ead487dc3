//! Gathers a message's items into payloads: one for each target, such as a topic or a URL, and envelope.

use std::hash::Hash;

use bytes::Bytes;
use foldhash::HashMap;

use super::{Item, JsonTemplate, Shape};
use crate::codec::Format;
use crate::codec::placeholders::node_number;
use crate::sink::Message;

/// The text before and after the items of a payload.
type Surround = [Vec<u8>; 2];

/// A payload that can take further items.
struct OpenPayload<Target> {
    key: (Target, Surround),
    /// The text up to the last item.
    text: Vec<u8>,
}

/// The payloads of one message, in the order of their first items. Items with one target keep their order.
pub struct Payloads<'a, Target> {
    shape: &'a Shape,
    message: &'a Message,
    /// Whether an item may join a payload before the last. That would reorder a series if its items can differ
    /// in their target or envelope.
    may_overtake: bool,
    payloads: Vec<OpenPayload<Target>>,
    /// The index of the latest payload for each target and envelope.
    latest: HashMap<(Target, Surround), usize>,
    /// Scratch space for the current item, and for its envelope.
    body: Vec<u8>,
    surround: Surround,
    /// How many items lacked a placeholder's value, and an example.
    missing: Option<(u64, String)>,
}

impl<'a, Target: Clone + Eq + Hash> Payloads<'a, Target> {
    /// Begins a message's payloads. `in_target` names the placeholders by which the targets differ.
    pub fn new<'b>(
        shape: &'a Shape,
        message: &'a Message,
        mut in_target: impl Iterator<Item = &'b str>,
    ) -> Self {
        // A delete or an alert can be about a whole device.
        let has_points = message.encoder.json_format() == Some(Format::Points);
        let is_steady = |name: &str| {
            name == "device"
                || (has_points && (["measurement", "series"].contains(&name) || node_number(name).is_some()))
        };
        let mut in_envelope = shape.envelope.iter().flatten().flat_map(JsonTemplate::names);
        // A delete with wildcards reaches the series of other targets.
        let has_delete = message.encoder.json_format() == Some(Format::Changes)
            && message.json().array_windows().any(|part| part == br#""op":"delete""#);
        Self {
            may_overtake: !has_delete && in_target.all(is_steady) && in_envelope.all(is_steady),
            shape,
            message,
            payloads: Vec::new(),
            latest: HashMap::default(),
            body: Vec::new(),
            surround: Surround::default(),
            missing: None,
        }
    }

    /// Adds an item. Its target gets a further payload where one would pass `max_len` or the message's own limit.
    pub fn push(&mut self, target: Target, item: &Item<'_>, max_len: usize) {
        self.render(item);
        let max_len = max_len.min(self.message.max_len);
        let key = (target, std::mem::take(&mut self.surround));
        let [opening, closing] = &key.1;
        // Consecutive items mostly have one key, which saves looking it up.
        let latest = match self.payloads.last() {
            _ if self.shape.is_single() => None,
            Some(last) if last.key == key => Some(self.payloads.len() - 1),
            _ if self.may_overtake => self.latest.get(&key).copied(),
            _ => None,
        };
        match latest.and_then(|place| self.payloads.get_mut(place)) {
            Some(payload) if payload.text.len() + self.body.len() + closing.len() < max_len => {
                payload.text.push(b',');
                payload.text.extend_from_slice(&self.body);
            }
            _ => {
                if !self.shape.is_single() {
                    self.latest.insert(key.clone(), self.payloads.len());
                }
                let text = [opening.as_slice(), &self.body].concat();
                self.payloads.push(OpenPayload { key: key.clone(), text });
            }
        }
        self.surround = key.1;
    }

    /// Writes an item's body and what surrounds it into the scratch space.
    fn render(&mut self, item: &Item<'_>) {
        let [opening, closing] = &mut self.surround;
        for text in [&mut self.body, opening, closing] {
            text.clear();
        }
        match &self.shape.body {
            Some(body) => body.write(item, &mut self.body),
            None => self.body.extend_from_slice(item.json),
        }
        if !self.shape.is_single() {
            closing.push(b']');
            if let Some([before, after]) = &self.shape.envelope {
                before.write(item, opening);
                after.write(item, closing);
            }
            opening.push(b'[');
        }
        if let Some(example) = item.missing() {
            let (count, _) = self.missing.get_or_insert((0, example));
            *count += 1;
        }
    }

    /// Closes the payloads, and tells the message's sender of placeholders without a value.
    pub fn finish(self) -> Vec<(Target, Bytes)> {
        self.message.notes.lock().missing = self.missing;
        let close = |OpenPayload { key: (target, [_, closing]), mut text }: OpenPayload<Target>| {
            text.extend(closing);
            (target, text.into())
        };
        self.payloads.into_iter().map(close).collect()
    }
}
