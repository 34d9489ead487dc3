//! Holds the encoded points of one queue, and lends the first of them to a message without copying them.
//!
//! Each point is followed by a comma. A message is the same bytes with brackets in place of the comma before them
//! and of their last one. Bytes that are lent out cannot change, so new points go to a second buffer, which takes
//! the place of the first once that is used up.

use bytes::{Bytes, BytesMut};

/// The text of a queue's points, in their order.
#[derive(Debug, Default)]
pub struct QueueText {
    /// The first points, from `front_start` on. There is at least one byte before them.
    front: Bytes,
    front_start: usize,
    /// The index in `front` of the comma that the last message has made a bracket.
    closed_at: Option<usize>,
    /// The other points, from `back_start` on.
    back: Vec<u8>,
    back_start: usize,
    /// The capacity of `front`, which [`Bytes`] does not tell.
    front_capacity: usize,
}

impl QueueText {
    pub fn len(&self) -> usize {
        self.front_len() + self.back.len() - self.back_start
    }

    fn front_len(&self) -> usize {
        self.front.len() - self.front_start
    }

    /// The bytes that are allocated.
    pub fn capacity(&self) -> usize {
        self.front_capacity + self.back.capacity()
    }

    /// Returns the buffer to which further points are appended.
    pub fn end(&mut self) -> &mut Vec<u8> {
        if self.back.is_empty() {
            // This leaves room for an opening bracket.
            self.back.push(b',');
            self.back_start = 1;
        }
        &mut self.back
    }

    /// Takes back what was appended beyond this length of the whole text.
    pub fn truncate(&mut self, len: usize) {
        self.back.truncate(self.back_start + len.saturating_sub(self.front_len()));
    }

    /// Returns the first `len` bytes as an array between brackets. They must be one or more whole points.
    pub fn lend(&mut self, len: usize) -> Option<Bytes> {
        let mut front = self.reclaim_front();
        if self.front_start == front.len() {
            front.clear();
            let filled = std::mem::replace(&mut self.back, front.into());
            front = Bytes::from(filled).into();
            self.front_start = std::mem::take(&mut self.back_start);
        }
        let missing = (self.front_start + len).saturating_sub(front.len());
        if missing > 0 {
            // The points that are settled make room first, or the front would grow for as long as a backlog lasts.
            let kept = front.len() - (self.front_start - 1);
            front.copy_within(self.front_start - 1.., 0);
            front.truncate(kept);
            self.front_start = 1;
            front.extend_from_slice(self.back.get(self.back_start..self.back_start + missing)?);
            self.drop_from_back(missing);
        }
        let opening = self.front_start.checked_sub(1)?;
        let closing = self.front_start + len - 1;
        *front.get_mut(opening)? = b'[';
        *front.get_mut(closing)? = b']';
        self.closed_at = Some(closing);
        self.front_capacity = front.capacity();
        self.front = front.freeze();
        Some(self.front.slice(opening..=closing))
    }

    /// Takes the front out, with the last message's bracket a comma again. The front is copied only if a sink
    /// still holds that message.
    fn reclaim_front(&mut self) -> BytesMut {
        let mut front = BytesMut::from(std::mem::take(&mut self.front));
        if let Some(bracket) = self.closed_at.take().and_then(|at| front.get_mut(at)) {
            *bracket = b',';
        }
        front
    }

    /// Removes the first `len` bytes.
    pub fn pop(&mut self, len: usize) {
        let from_front = len.min(self.front_len());
        self.front_start += from_front;
        self.drop_from_back(len - from_front);
    }

    /// Removes the first `len` bytes of the back, and moves the rest up once that frees more than it copies.
    fn drop_from_back(&mut self, len: usize) {
        self.back_start += len;
        if self.back_start > 1 && 2 * self.back_start > self.back.len() {
            self.back.drain(1..self.back_start);
            self.back_start = 1;
        }
    }

    /// Moves the text to memory of its own size. Shrinking in place would leave a small block at the start of each
    /// large one, and the allocator could not join what lies between them.
    pub fn shrink(&mut self) {
        let mut all = Vec::new();
        if self.len() > 0 {
            let front = self.front.get(self.front_start..).unwrap_or_default();
            all = [b",", front, self.back.get(self.back_start..).unwrap_or_default()].concat();
        }
        let closed_at = self.closed_at.and_then(|at| (at + 1).checked_sub(self.front_start));
        if let Some(bracket) = closed_at.and_then(|at| all.get_mut(at)) {
            *bracket = b',';
        }
        *self = Self { back_start: all.len().min(1), back: all, ..Self::default() };
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_message_is_the_first_points_whatever_was_sent_or_held_before(
            steps in prop::collection::vec((0..5, 1..6usize, any::<bool>()), 0..60),
        ) {
            let mut text = QueueText::default();
            let mut points = VecDeque::new();
            let mut numbers = (0..).map(|number: u32| (number * 7).to_string());
            let mut held = Vec::new();
            for (step, count, is_held) in steps {
                let first = Vec::from_iter(points.iter().take(count).cloned());
                let len = first.iter().map(|point: &String| point.len() + 1).sum();
                match step {
                    0 | 1 => {
                        for point in numbers.by_ref().take(count) {
                            let kept = text.len() + point.len() + 1;
                            text.end().extend(format!("{point},no room").bytes());
                            text.truncate(kept);
                            points.push_back(point);
                        }
                    }
                    2 if len > 0 => {
                        let message = text.lend(len).unwrap();
                        let expected = format!("[{}]", first.join(","));
                        prop_assert_eq!(&message, &expected);
                        held.extend(is_held.then_some((message, expected)));
                    }
                    3 => {
                        text.pop(len);
                        points.drain(..first.len());
                    }
                    _ if is_held => text.shrink(),
                    _ => {}
                }
                prop_assert_eq!(text.len(), points.iter().map(|point| point.len() + 1).sum::<usize>());
            }
            prop_assert!(held.iter().all(|(message, expected)| message == expected));
        }
    }

    #[test]
    fn memory_stays_bounded_in_a_backlog_whose_messages_never_end_with_the_front() {
        let mut text = QueueText::default();
        text.end().extend(b"1,".repeat(101));
        for _ in 0..10_000 {
            text.lend(14).unwrap();
            text.pop(14);
            text.end().extend(b"1,".repeat(7));
        }
        assert!(text.capacity() < 10 * text.len(), "{}", text.capacity());
    }
}
