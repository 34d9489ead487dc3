//! The points of one send, in the form that the sink's [`Encoder`] gives them.

use std::ops::ControlFlow;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::dead_letter::put_layout;
use super::{Encoder, SendNotes, TypedPoint};
use crate::codec::{Format, Template};
use crate::lease::Lease;
use crate::matching::PathSet;
use crate::model::{Alert, Batches, Point, PointWriter, Reader};

/// The encoded points of one send.
#[derive(Debug)]
pub struct Message {
    pub encoder: Encoder,
    /// The trigger's `batch_bytes`, for a sink that spells typed points at greater length than a queue does.
    pub max_len: usize,
    /// The trigger's path, for a sink that applies deletes. `None` if the trigger is gone.
    pub trigger_path: Option<Arc<PathSet>>,
    /// The lease that each alert came under. The list is empty for points, and where no source has leases.
    pub leases: Vec<Option<Arc<Lease>>>,
    /// A number that tells this message from others with the same content, and stays the same for a retry.
    pub origin: u64,
    pub notes: Mutex<SendNotes>,
    /// The encoded points between brackets, with commas between them. For JSON that is the array to send.
    bytes: Bytes,
    /// Each point's length, with the comma or bracket after it.
    lens: Vec<u32>,
    /// The points' series. Empty unless the encoder keeps them.
    series: Vec<SeriesRun>,
}

/// The series of consecutive points that come from one batch.
#[derive(Debug, Clone)]
pub struct SeriesRun {
    /// The batch's device and measurements, as [`crate::model::Batch::shape`] has them.
    pub shape: Arc<[u8]>,
    /// Each point's cell number in that batch.
    pub cells: Vec<u32>,
}

/// One point's JSON object, with its series.
pub struct Object<'a> {
    pub device: &'a str,
    pub measurement: &'a str,
    pub json: &'a [u8],
}

impl Message {
    /// Makes a message of the encoded points in `array`. `lens` counts each with the comma or bracket after it.
    pub fn new(encoder: Encoder, array: Bytes, lens: Vec<u32>, series: Vec<SeriesRun>) -> Self {
        Self {
            encoder,
            max_len: usize::MAX,
            trigger_path: None,
            leases: Vec::new(),
            origin: 0,
            notes: Mutex::default(),
            bytes: array,
            lens,
            series,
        }
    }

    /// The number of points.
    pub fn points(&self) -> usize {
        self.lens.len()
    }

    /// Iterates over each point's bytes, without the comma.
    pub(super) fn encoded_points(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = self.bytes.get(1..).unwrap_or_default();
        self.lens.iter().filter_map(move |len| {
            let (_comma, point) = rest.split_off(..*len as usize)?.split_last()?;
            Some(point)
        })
    }

    /// The points as a JSON array. Typed points are spelt as changes.
    pub fn json(&self) -> Bytes {
        if self.encoder.json_format().is_some() {
            return self.bytes.clone();
        }
        self.spell(|point, out| {
            let mut template = Template::of_changes(point.precision);
            template.style.format = Format::Full;
            for batch in point.to_batches().iter() {
                let _ = template.render(&batch, &[0], 0, b',', out, |_, _| ControlFlow::Continue(()));
            }
            out.pop();
            put_layout(point.layout, out);
        })
    }

    /// Makes a JSON array of typed points, each of which `write` spells as an object.
    pub(super) fn spell(&self, write: impl Fn(&TypedPoint<'_>, &mut Vec<u8>)) -> Bytes {
        let mut json = Vec::new();
        for point in self.typed_points() {
            json.push(if json.is_empty() { b'[' } else { b',' });
            write(&point, &mut json);
        }
        json.push(b']');
        json.into()
    }

    /// Iterates over each object with its series. Only for [`Encoder::JsonWithSeries`].
    pub fn objects(&self) -> impl Iterator<Item = Object<'_>> {
        let series = self.series.iter().flat_map(|run| {
            let mut reader = Reader::new(&run.shape);
            let mut names = std::iter::from_fn(move || str::from_utf8(reader.prefixed().ok()?).ok());
            let device = names.next().unwrap_or_default();
            let measurements = Vec::from_iter(names);
            run.cells.iter().map(move |cell| {
                let column = (*cell as usize).checked_rem(measurements.len()).unwrap_or(0);
                (device, measurements.get(column).copied().unwrap_or_default())
            })
        });
        series.zip(self.encoded_points()).map(|((device, measurement), json)| Object {
            device,
            measurement,
            json,
        })
    }

    /// Reads the alerts of a message in the format `alerts`. Returns `None` if the message has points, as the
    /// backlog of a sink whose format was changed can.
    pub fn alerts(&self) -> Option<Vec<Alert>> {
        self.encoded_points().map(Object::alert_in).collect()
    }

    /// Iterates over the points in their order. Only for the typed encoders.
    pub(super) fn typed_points(&self) -> impl Iterator<Item = TypedPoint<'_>> {
        self.encoded_points().filter_map(TypedPoint::read)
    }

    /// Gathers the points into columns. Only for [`Encoder::Typed`].
    pub fn batches(&self) -> Batches {
        let mut writer = PointWriter::default();
        for TypedPoint { device, measurement, timestamp, value, .. } in self.typed_points() {
            writer.push(&Point { device, measurement, timestamp, value });
        }
        writer.take()
    }
}

impl Object<'_> {
    /// Reads the object as an alert. Returns `None` if it is a point.
    pub fn alert(&self) -> Option<Alert> {
        Self::alert_in(self.json)
    }

    /// Parses an alert. The journal stores an alert as its JSON, so nothing has parsed it before.
    fn alert_in(json: &[u8]) -> Option<Alert> {
        serde_json::from_slice(json).ok()
    }
}
