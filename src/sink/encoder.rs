//! The forms in which a sink can ask for its points. Points are encoded as they enter a queue.

use std::ops::ControlFlow;

use super::TypedPoint;
use crate::codec::{Format, Style, Template};
use crate::model::{Batch, Kind, Layout};

/// The form in which a sink's queues hold its points.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encoder {
    /// JSON that is sent as it is: [`super::Message::json`].
    Json(Format),
    /// JSON with each object's series beside it, to choose a topic or a key by: [`super::Message::objects`].
    JsonWithSeries(Format),
    /// Plain values with their types: [`super::Message::batches`] gives columns, and
    /// [`super::Message::typed_points`] single points.
    Typed,
    /// Plain values and scripts' statements, which only `typed_points` gives.
    TypedWithStatements,
    /// Plain values and deletes, with their devices' layouts, which only `typed_points` gives.
    TypedWithDeletes,
}

impl Default for Encoder {
    fn default() -> Self {
        Self::Json(Format::Points)
    }
}

impl Encoder {
    /// Returns the template's format, or `None` for a typed encoder.
    pub fn json_format(self) -> Option<Format> {
        match self {
            Self::Json(format) | Self::JsonWithSeries(format) => Some(format),
            Self::Typed | Self::TypedWithStatements | Self::TypedWithDeletes => None,
        }
    }

    pub fn keeps_series(self) -> bool {
        matches!(self, Self::JsonWithSeries(_))
    }

    /// Whether a sink that has chosen this encoder can take a message that another has made.
    pub fn can_read(self, other: Self) -> bool {
        match self {
            Self::Json(_) => other.json_format().is_some(),
            Self::JsonWithSeries(_) => other.keeps_series(),
            Self::Typed | Self::TypedWithStatements | Self::TypedWithDeletes => self == other,
        }
    }

    /// Whether this encoder writes changes of this kind, and does not leave them out.
    pub fn takes(self, kind: Kind) -> bool {
        let has_changes = self.json_format() == Some(Format::Changes);
        match kind {
            Kind::Value => true,
            Kind::Part => has_changes,
            Kind::Delete => has_changes || self == Self::TypedWithDeletes,
            Kind::Statement => self == Self::TypedWithStatements,
        }
    }

    /// Appends the `chosen` columns from `first_cell` on, row by row, with one byte after each point.
    /// `encoded` gets each point's cell number and length, and may stop there.
    #[inline]
    pub fn encode(
        self,
        template: &mut Template,
        batch: &Batch<'_>,
        chosen: &[u32],
        first_cell: u32,
        out: &mut Vec<u8>,
        mut encoded: impl FnMut(u32, usize) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        if self.json_format().is_some() {
            return template.render(batch, chosen, first_cell, b',', out, encoded);
        }
        let style: Style = template.style;
        let layout = if self == Self::TypedWithDeletes { batch.layout } else { Layout::Unknown };
        let numbered = (0u32..).zip(batch.flagged_columns(chosen));
        let columns =
            Vec::from_iter(numbered.filter(|(_, (column, is_chosen))| *is_chosen && self.takes(column.kind)));
        let device = batch.device();
        let width = batch.width() as u32;
        let first_row = first_cell.checked_div(width).unwrap_or(0);
        for (row, time) in (0u32..).zip(batch.times()).skip(first_row as usize) {
            for (number, (column, _)) in &columns {
                let cell = row.saturating_mul(width).saturating_add(*number);
                if cell < first_cell {
                    continue;
                }
                let Some(value) = column.get(row as usize) else { continue };
                let start = out.len();
                // A delete's range stays in its source's unit, and so does its timestamp.
                let style =
                    if column.kind == Kind::Delete { Style { rescale: None, ..style } } else { style };
                let point = TypedPoint {
                    device,
                    layout,
                    measurement: column.name(),
                    timestamp: style.rescaled(time),
                    precision: style.rescale.unwrap_or(style.precision),
                    value,
                    kind: column.kind,
                    details: [batch.details.unwrap_or_default(), column.details],
                };
                point.write(out);
                out.push(b',');
                encoded(cell, out.len() - start)?;
            }
        }
        ControlFlow::Continue(())
    }
}
