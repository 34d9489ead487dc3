//! Recognises a record that librdkafka gives out twice, which a lease's state must count only once.
//!
//! For a rebalance, the library pauses all partitions from a thread of its own, and later resumes each after
//! the last record that was unpacked. A record that a poll has fetched but not yet unpacked at that moment
//! comes again.

/// What tells a record from another at its offset, which a log can have after it was cut back or made anew.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RecordId {
    pub offset: i64,
    /// The record's timestamp, in milliseconds.
    pub time: Option<i64>,
    /// The length of its payload.
    pub len: usize,
}

/// How a record relates to the last one that was taken from its partition.
#[derive(Debug, PartialEq, Eq)]
pub enum RecordOrder {
    New,
    /// The record is the same as the last one.
    Repeated,
    /// The record differs from the last one, but is at an offset that was read before.
    Rewound,
}

impl RecordOrder {
    pub fn of(record: RecordId, last: Option<RecordId>) -> Self {
        match last {
            Some(last) if record == last => Self::Repeated,
            Some(last) if record.offset <= last.offset => Self::Rewound,
            _ => Self::New,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_very_record_that_was_taken_last_counts_as_repeated() {
        let last = RecordId { offset: 7, time: Some(1000), len: 20 };
        let after_last = |record| RecordOrder::of(record, Some(last));
        assert_eq!(RecordOrder::of(last, None), RecordOrder::New);
        assert_eq!(after_last(last), RecordOrder::Repeated);
        assert_eq!(after_last(RecordId { offset: 8, ..last }), RecordOrder::New);
        // Producers can stamp the records of a new log with old times.
        assert_eq!(after_last(RecordId { offset: 0, time: Some(5), len: 20 }), RecordOrder::Rewound);
        assert_eq!(after_last(RecordId { time: Some(5), ..last }), RecordOrder::Rewound);
        assert_eq!(after_last(RecordId { len: 21, ..last }), RecordOrder::Rewound);
    }
}
