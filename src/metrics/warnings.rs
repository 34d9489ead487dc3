//! Tells the operator whenever data is skipped, merged or guessed at.
//!
//! Each report is counted, logged with a rate limit, and kept for the status page with an example
//! and the setting that would mend it.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use prometheus::IntCounterVec;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::throttle::Throttle;

/// The length to which an example is cut. An example can quote a device's own text, which has any length.
const MAX_EXAMPLE_LEN: usize = 300;

/// A way in which data was skipped, merged or guessed at.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Warning {
    // Warnings of a trigger.
    Late,
    Future,
    ClockJump,
    NoPrevious,
    Mismatch,
    NotANumber,
    MissingSibling,
    MissingLatest,
    NewerLatest,
    Replaced,
    PartialWindow,
    LongGap,
    MissingGroup,
    SplitGroup,
    Merged,
    MergedAlerts,
    ExpectedSeries,
    ExpectedParent,
    Evicted,
    Expired,
    // Warnings of a source.
    MissingKey,
    Misfit,
    BareNotANumber,
    UnsetClock,
    TimeUnit,
    TimeZone,
    AmbiguousTime,
    RoundedTime,
    MissingValue,
    MergedSeries,
    OtherSchema,
    SequenceGap,
    UnmatchedDeath,
    LaterBirth,
    BadQuality,
    MetricType,
    AheadOfClock,
    Redelivered,
    TextChanged,
    MissingTime,
    MergedRows,
    PartialCounter,
    DeleteDropped,
    DeleteOrder,
    PipedDelete,
    GapDeletes,
    GapNotFound,
    LoginRefused,
    PartDropped,
    DeadLettersFull,
    // Warnings of a sink.
    SameTimestamp,
    MissingPlaceholder,
    SmallBatches,
}

/// The texts that explain a [`Warning`] to the operator.
pub struct Explanation {
    /// The value of the metric's `reason` label.
    pub reason: &'static str,
    /// Says what happened to the data.
    pub message: &'static str,
    /// Says how to mend the cause.
    pub advice: &'static str,
}

impl Warning {
    pub fn explanation(self) -> Explanation {
        let (reason, message, advice) = match self {
            Self::Late => (
                "late",
                "a point is out of order, or repeats a timestamp, and is skipped",
                "set or raise the window's `grace` or `correct_for`, or check the device's clock and, in a stream, that KEY tells devices apart; the trigger's `late` can send such points to a sink",
            ),
            Self::Future => (
                "future",
                "a point is more than max_ahead in the future and is skipped",
                "check the device's clock and time zone and the source's `precision`, or raise `max_ahead`",
            ),
            Self::ClockJump => (
                "clock_jump",
                "a series' time has jumped back to the present, so a window may have two partial results",
                "check the device's clock; a lower `max_ahead` skips points from the future",
            ),
            Self::NoPrevious => (
                "no_previous",
                "a point is out of order, so `previous` and `kept` are NULL for it",
                "check the device's clock, and that a stream's KEY tells devices apart",
            ),
            Self::Mismatch => (
                "mismatch",
                "a value is of the wrong kind for an expression, and is skipped",
                "narrow `path`, or guard the expression with `where = \"is_number(value)\"`",
            ),
            Self::NotANumber => (
                "nan",
                "a reading is NaN, which conditions and aggregates take as missing",
                "check the sensor; `where = \"is_finite(value)\"` leaves such readings out without a warning",
            ),
            Self::MissingSibling => (
                "missing_sibling",
                "`row.` names a measurement that did not come in the same write, so the expression is NULL",
                "write the measurements together, give a default with coalesce(), or take its last value with `latest.`",
            ),
            Self::MissingLatest => (
                "missing_latest",
                "`latest` names a series that has had no point since the trigger began, so the expression is NULL",
                "check the name, or give a default with coalesce()",
            ),
            Self::NewerLatest => (
                "newer_latest",
                "a late point joins its window by a value of `latest` that is newer than the point",
                "write the measurements together and use `row.`, or backfill that time",
            ),
            Self::Replaced => (
                "replaced",
                "a point has the time of an earlier one and another value, and replaces it in its window",
                "give the window `duplicates = \"keep\"` if both count, or `duplicates = \"replace\"` if this is meant",
            ),
            Self::PartialWindow => (
                "partial_window",
                "a late point corrects a window that began before the trigger's first point of the series, so the new result lacks any points from before then, and replaces a backfilled one",
                "backfill that time again, unless the series is newer than the trigger",
            ),
            Self::LongGap => (
                "long_gap",
                "a series has no point for more than 10,000 windows, which get no result from its last value",
                "use longer windows, or have the device repeat its value",
            ),
            Self::MissingGroup => (
                "missing_group",
                "`group_by` is NULL for a series, which shares its group with all such series",
                "narrow `path`, or give a default with coalesce()",
            ),
            Self::SplitGroup => (
                "split_group",
                "a group has series in two Kafka partitions, which give a partial result each unless one worker without a `state_topic` has both",
                "set `key_depth` on the sink that fills the topic, so that a group's devices share a key",
            ),
            Self::Merged => (
                "merged",
                "several series are given one output series, where they overwrite each other",
                "put what tells them apart into `into`, such as {{.device}} and {{.measurement}}",
            ),
            Self::MergedAlerts => (
                "merged_alerts",
                "the alerts of several series have the same labels, so in Alertmanager one resolves another",
                "put what tells them apart into `alert.labels`, such as {{.device}} and {{.measurement}}",
            ),
            Self::ExpectedSeries => (
                "expected_series",
                "`expected` names a series as a device, which is taken for silent though the series reports",
                "set `alert.per = \"series\"`, or name the series' device",
            ),
            Self::ExpectedParent => (
                "expected_parent",
                "`expected` names a device that has no series of its own, which is taken for silent though a device below it reports",
                "name the device below it, such as the one that a nested object of its messages gives",
            ),
            Self::Evicted => (
                "evicted",
                "the state is at state.max_size, so a series is forgotten with its windows and alerts",
                "raise `state.max_size`",
            ),
            Self::Expired => (
                "expired",
                "a quiet series has expired, and its open window gives no result",
                "set `window.idle` to send what there is, or raise `state.expire_after`",
            ),
            Self::MissingKey => (
                "missing_key",
                "a row lacks the stream's KEY, so it shares its series with all such rows",
                "set `KEY` to what every row has, such as a level of the topic: topic(2)",
            ),
            Self::Misfit => (
                "misfit",
                "a value is left out, as it does not fit its field",
                "change the field's type; `STRICT_VALIDATION` would dead-letter the message",
            ),
            Self::BareNotANumber => (
                "nan",
                "a message has a bare NaN or Infinity, which JSON does not have, so that value is left out",
                "check the sensor that has no reading",
            ),
            Self::UnsetClock => (
                "unset_clock",
                "a row's date is in 1970, as if the device's clock were not set, and is taken as it is",
                "give the device a time server, or remove the stream's `TIMESTAMP` to use the time of arrival",
            ),
            Self::TimeUnit => (
                "time_unit",
                "a timestamp looks as if it had another unit, and is taken as it is",
                "set a stream's `TIMESTAMP_UNIT`, or else the source's `precision`, to the sender's unit",
            ),
            Self::TimeZone => (
                "time_zone",
                "a row's time is whole hours or half hours from its arrival, as if it were of another zone, and is taken as it is",
                "set the stream's `TIMEZONE` to the device's, or have the device send its offset",
            ),
            Self::AmbiguousTime => (
                "ambiguous_time",
                "a local time falls into a change of daylight saving, and the reading nearer to its arrival is taken",
                "have the device send UTC or its offset",
            ),
            Self::RoundedTime => (
                "same_timestamp",
                "two rows get one timestamp in the stream's coarser unit, so the later overwrites the earlier",
                "set the stream's `PRECISION` to us or ns",
            ),
            Self::MissingValue => (
                "missing_value",
                "a row lacks the stream's VALUE, and makes no point",
                "check the device and `VALUE`; coalesce(name, NULL) leaves such rows out without a warning",
            ),
            Self::MergedSeries => (
                "merged",
                "values that differ in their topic, their tags or their place in a list are given one series",
                "put what tells them apart into `KEY` or `MEASUREMENT`; topic(3, -1) is all levels from the third",
            ),
            Self::OtherSchema => (
                "other_schema",
                "messages name different Avro schemas, and are all read by the stream's one",
                "set `SCHEMA_REGISTRY`, which gives each message its own",
            ),
            Self::SequenceGap => (
                "sequence_gap",
                "gap: an edge node's `seq` has a hole, so messages were lost, and perhaps a birth with new aliases",
                "set `REBIRTH` to ask for the present values; while afterwrite is away, Sparkplug's messages are kept only by a broker that queues QoS 0",
            ),
            Self::UnmatchedDeath => (
                "unmatched_death",
                "an edge node's death has another `bdSeq` than its last birth, and is ignored",
                "nothing, if the node has just reconnected; otherwise its birth was missed, which `REBIRTH` mends",
            ),
            Self::LaterBirth => (
                "later_birth",
                "a resent message of Sparkplug is read by the aliases of a birth that came after it",
                "nothing, if the edge node's aliases are stable; otherwise check the points that it made",
            ),
            Self::BadQuality => (
                "bad_quality",
                "a metric's `Quality` is not good, so its value is left out",
                "check the edge node's link to that device",
            ),
            Self::MetricType => (
                "metric_type",
                "a metric is a DataSet, or its value is not of its type, so it is left out",
                "have the edge node send scalars, arrays or templates",
            ),
            Self::Redelivered => (
                "redelivered",
                "the broker repeats a message whose rows have no timestamp, so they get new times and may count twice",
                "have the device send its time, and name it with `TIMESTAMP`",
            ),
            Self::TextChanged => (
                "text_changed",
                "a text is read as IoTDB reads it: `null` makes no point, and enclosing quotes are stripped",
                "to keep it as it is, enclose it in a further pair of quotes, or send it with `measurement` and `value`",
            ),
            Self::MissingTime => (
                "missing_time",
                "a write lacks its table's time column, and gets the time of the write",
                "set that column in every write, or name a key column in `time_columns`",
            ),
            Self::MergedRows => (
                "merged_rows",
                "two rows differ only in a timeuuid that gives one timestamp, so the later overwrites the earlier",
                "set `precision` to ns, or take the column out of `time_columns`",
            ),
            Self::PartialCounter => (
                "partial_counter",
                "a counter has several replicas, and its point holds only what one of them has counted",
                "read the counter's value from Cassandra, or leave the table out of the trigger's `path`",
            ),
            Self::PipedDelete => (
                "piped_delete",
                "a delete that seems to have come by pipe was taken for a replica's copy, and is not forwarded",
                "delete that data at the receiver; `replicated = false` forwards every copy",
            ),
            Self::GapDeletes => (
                "gap_deletes",
                "a heal restores a gap's points but not its deletes, so a receiver may keep deleted points",
                "run any DELETE from that time again; a longer delete_wal_files_period_in_ms in IoTDB makes gaps rarer",
            ),
            Self::GapNotFound => (
                "gap_not_found",
                "IoTDB has no points for a device that a gap's data files list, so those are not forwarded",
                "unless they were deleted or have expired, check `address`, and run `afterwrite backfill` for the gap's times",
            ),
            Self::LoginRefused => (
                "login_refused",
                "the source's login does not work, so gaps cannot be healed and backfills fail",
                "correct the source's `username` and `password` or the user's grants, and try them with `afterwrite check --connect`",
            ),
            Self::AheadOfClock => (
                "ahead_of_clock",
                "a device sends more rows than the stream's unit can tell apart, so their times run ahead of the clock",
                "set `precision` to us or ns, or name the device's own `TIMESTAMP`",
            ),
            Self::DeleteDropped => (
                "delete_dropped",
                "a delete is dropped, as the source's store cannot apply it",
                "delete the data in the database, or give `store` an iotdb sink with `address`, or one with format = \"changes\"",
            ),
            Self::DeleteOrder => (
                "delete_order",
                "one region's copy of a delete may erase newer rows of another region at the receiver",
                "write those rows again; deletes of single devices, or one region for each database, avoid it",
            ),
            Self::PartDropped => (
                "part_dropped",
                "a null or a change to a collection is dropped, as the source's store takes only plain values",
                "give `store` a sink with format = \"changes\"",
            ),
            Self::DeadLettersFull => (
                "dead_letters_full",
                "a malformed message is dropped, as the source has used up its share of the dead letters",
                "run `afterwrite dead-letters drop`, or raise `dead_letters.max_size`",
            ),
            Self::SameTimestamp => (
                "same_timestamp",
                "two rows get one timestamp in the sink's coarser unit, so the later overwrites the earlier",
                "set the sink's `precision`, and the database's, to the source's unit",
            ),
            Self::MissingPlaceholder => (
                "missing_placeholder",
                "a point or an alert has no value for a placeholder of the sink, which gives null or empty text",
                "check the placeholder's name, and the trigger's `path` or its alert's labels and annotations",
            ),
            Self::SmallBatches => (
                "small_batches",
                "small batches hold the sink back: its messages are full, and points keep waiting",
                "set or raise the trigger's `max_batch_size`; a sink with a `body` also needs an `envelope`",
            ),
        };
        Explanation { reason, message, advice }
    }
}

/// All reports of one [`Warning`] so far.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Occurrences {
    pub warning: Warning,
    /// The number of points or rows that were affected.
    pub count: u64,
    /// The example of the report that was last logged.
    pub example: String,
    pub last_seen: Timestamp,
}

/// The warnings of one source, trigger or sink.
#[derive(Clone)]
pub struct Warnings(Arc<WarningsState>);

/// The state that the clones of a [`Warnings`] share.
struct WarningsState {
    /// The kind of the owner: `source`, `trigger` or `sink`.
    kind: &'static str,
    name: String,
    /// The counters by reason. A series appears with its first report, since most owners never have one.
    counters: IntCounterVec,
    /// The reports of each warning so far, and the rate limit of its log line.
    seen: Mutex<BTreeMap<Warning, (Occurrences, Throttle)>>,
}

impl Warnings {
    pub(super) fn new(kind: &'static str, name: &str, counters: IntCounterVec) -> Self {
        Self(Arc::new(WarningsState { kind, name: name.into(), counters, seen: Mutex::default() }))
    }

    /// Reports `count` points or rows. `example` names a series, and is called only when a line is logged.
    #[cold]
    pub fn report(&self, warning: Warning, count: u64, example: impl FnOnce() -> String) {
        let Explanation { reason, message, advice } = warning.explanation();
        self.0.counters.with_label_values(&[reason]).inc_by(count);

        let now = Timestamp::now();
        let mut seen = self.0.seen.lock();
        let (occurrences, throttle) = seen.entry(warning).or_insert_with(|| {
            (Occurrences { warning, count: 0, example: String::new(), last_seen: now }, Throttle::default())
        });
        occurrences.count += count;
        occurrences.last_seen = now;
        if throttle.allows() {
            occurrences.example = format!("{:.MAX_EXAMPLE_LEN$}", example());
            let name_if = |kind| (self.0.kind == kind).then_some(self.0.name.as_str());
            warn!(
                source = name_if("source"),
                trigger = name_if("trigger"),
                sink = name_if("sink"),
                reason,
                example = occurrences.example,
                so_far = occurrences.count,
                advice,
                "{message}"
            );
        }
    }

    /// Returns the reports so far, one entry for each warning.
    pub fn all(&self) -> Vec<Occurrences> {
        self.0.seen.lock().values().map(|(occurrences, _)| occurrences.clone()).collect()
    }

    /// Returns the reports since the last call, so that another process can take them over.
    pub fn take(&self) -> Vec<Occurrences> {
        std::mem::take(&mut *self.0.seen.lock()).into_values().map(|(occurrences, _)| occurrences).collect()
    }
}
