//! Lets a queue's messages grow from `batch_size` to `max_batch_size`, as far as the receiver copes.

/// How many messages must be accepted below a lowered ceiling, before longer ones are tried again.
const SENDS_BEFORE_RAISING: usize = 32;

/// The most points that a queue's messages may grow to.
#[derive(Debug, Clone, Copy)]
pub struct Ceiling {
    pub batch_size: usize,
    max_batch_size: usize,
    /// The current ceiling, from `batch_size` to `max_batch_size`.
    points: usize,
    sends_before_raising: usize,
}

impl Ceiling {
    pub fn new(batch_size: usize, max_batch_size: usize) -> Self {
        Self { batch_size, max_batch_size, points: max_batch_size, sends_before_raising: 0 }
    }

    pub fn points(self) -> usize {
        self.points
    }

    /// The ceiling after a message of `points` points may have been too long.
    pub fn lowered(self, points: usize) -> Self {
        if points <= self.batch_size {
            return self;
        }
        Self { points: self.batch_size.max(points / 2), sends_before_raising: SENDS_BEFORE_RAISING, ..self }
    }

    /// The ceiling once it is known that no message's length was to blame.
    pub fn lifted(self) -> Self {
        Self::new(self.batch_size, self.max_batch_size)
    }

    /// The ceiling after a message was accepted in good time.
    pub fn after_success(self) -> Self {
        match self.sends_before_raising {
            0 | 1 => self.lifted(),
            left => Self { sends_before_raising: left - 1, ..self },
        }
    }
}
