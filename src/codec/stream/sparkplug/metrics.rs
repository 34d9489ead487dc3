//! Turns the metrics of one message into rows.

use std::borrow::Cow;

use super::birth::{Birth, Declared};
use super::protobuf::{self, Metric, MetricValue, Template};
use super::topic::Topic;
use super::values::{Converted, convert};
use super::{BD_SEQ, ONLINE, REBIRTH};
use crate::codec::stream::datum::StructMembers;
use crate::codec::stream::{BYTES_PER_VALUE, Budget, Datum, Row, deeper};
use crate::metrics::{PendingWarnings, Warning};
use crate::model::{Precision, Value, path};

/// The codes of the `Quality` property that mean a good value. Sparkplug names 192, and OPC's variants follow it.
const GOOD_QUALITIES: std::ops::RangeInclusive<u32> = 192..=255;

/// Why a message's metrics cannot be read.
pub(super) enum MetricError {
    Malformed(String),
    /// The birth that explains a metric is missing, or is not the present one.
    NeedsBirth(String),
}

impl From<String> for MetricError {
    fn from(problem: String) -> Self {
        Self::Malformed(problem)
    }
}

/// Reads the metrics of one birth or data message.
pub(super) struct MetricReader<'a> {
    topic: Topic<'a>,
    /// The birth by which data is read, if it is known.
    birth: Option<&'a Birth>,
    budget: &'a mut Budget,
    /// The metrics that a birth declares. `None` for data.
    pub declared: Option<Vec<Declared>>,
    pub rows: Vec<Row<'static>>,
    /// The folders of the last row, with their last slash.
    last_folders: String,
    pub warnings: PendingWarnings,
}

impl<'a> MetricReader<'a> {
    pub fn for_birth(topic: Topic<'a>, budget: &'a mut Budget) -> Self {
        Self { declared: Some(Vec::new()), ..Self::for_data(topic, None, budget) }
    }

    pub fn for_data(topic: Topic<'a>, birth: Option<&'a Birth>, budget: &'a mut Budget) -> Self {
        let warnings = PendingWarnings::default();
        Self { topic, birth, budget, declared: None, rows: Vec::new(), last_folders: String::new(), warnings }
    }

    /// Reads the metrics of a payload, or the members of a template. `prefix` is the template's name and a slash,
    /// and `time` applies to metrics that have none.
    pub fn read(
        &mut self,
        metrics: Vec<Metric>,
        prefix: &str,
        time: Option<u64>,
        depth: usize,
    ) -> Result<(), MetricError> {
        for metric in metrics {
            let (name, datatype) = self.identify(&metric, prefix)?;
            self.budget.spend(name.len() / BYTES_PER_VALUE)?;
            if name.len() > path::MAX_LEN {
                return Err(format!("a metric's name has at most {} bytes", path::MAX_LEN).into());
            }
            if let Some(declared) = &mut self.declared {
                declared.push(Declared { name: name.clone(), alias: metric.alias, datatype });
            }
            let is_good = metric.quality().is_none_or(|quality| GOOD_QUALITIES.contains(&quality));
            let time = metric.timestamp.filter(|time| *time != 0).or(time);
            let Some(value) = metric.value else { continue };
            if metric.is_null || name == BD_SEQ || name == REBIRTH {
                continue;
            }
            if let MetricValue::Template(bytes) = &value {
                let template: Template = protobuf::decode(bytes, self.budget)?;
                if !template.is_definition {
                    self.read(template.metrics, &format!("{name}/"), time, deeper(depth)?)?;
                }
                continue;
            }
            if !is_good {
                self.warnings.add(Warning::BadQuality, 1, || format!("the metric {name}"));
                continue;
            }
            match convert(value, datatype, self.budget)? {
                Converted::Value(datum) => self.push(&name, time, datum)?,
                Converted::Mismatch if self.declared.is_none() && datatype == 0 => {
                    return Err(MetricError::NeedsBirth(format!(
                        "no birth has given the type of {name:.100}"
                    )));
                }
                Converted::Mismatch if self.declared.is_none() && metric.datatype == 0 => {
                    return Err(MetricError::NeedsBirth(format!(
                        "{name:.100} has another type than its birth gave it"
                    )));
                }
                Converted::Mismatch | Converted::Unsupported => {
                    self.warnings
                        .add(Warning::MetricType, 1, || format!("the metric {name}, of type {datatype}"));
                }
            }
        }
        Ok(())
    }

    /// Returns a metric's whole name and its type, from the birth where the metric leaves them out.
    fn identify(&self, metric: &Metric, prefix: &str) -> Result<(String, u32), MetricError> {
        if !metric.name.is_empty() {
            let name = [prefix, &metric.name].concat();
            let of_birth = || self.birth?.named(&name).map(|declared| declared.datatype);
            let datatype = if metric.datatype == 0 { of_birth().unwrap_or(0) } else { metric.datatype };
            return Ok((name, datatype));
        }
        let Some(alias) = metric.alias.filter(|_| self.declared.is_none()) else {
            return Err(String::from("a metric has no name").into());
        };
        match self.birth.and_then(|birth| birth.with_alias(alias)) {
            Some(declared) if metric.datatype == 0 || metric.datatype == declared.datatype => {
                Ok((declared.name.clone(), declared.datatype))
            }
            Some(_) => Err(MetricError::NeedsBirth(format!(
                "the alias {alias} has another type than its birth gave it"
            ))),
            None => {
                Err(MetricError::NeedsBirth(format!("the alias {alias} is unknown: no birth has named it")))
            }
        }
    }

    /// Adds a value to the last row if that has the same folders and time, and else begins a row.
    fn push(&mut self, name: &str, time: Option<u64>, datum: Datum<'static>) -> Result<(), String> {
        let (folders, last_part) = name.split_at(name.rfind('/').map_or(0, |slash| slash + 1));
        if name == ONLINE {
            self.warnings
                .add(Warning::MergedSeries, 1, || format!("the metric {ONLINE}, and births and deaths"));
        }
        let time = time.map(|millis| Precision::Ms.nanos(millis.cast_signed()));
        let member = (Cow::from(last_part.to_owned()), datum);
        if folders == self.last_folders
            && let Some(Row { time: last_time, fields: Datum::Struct(members), .. }) = self.rows.last_mut()
            && *last_time == time
        {
            members.push(member);
            return Ok(());
        }
        let mut tags = self.topic.tags(self.topic.device);
        let parts = folders.split('/').filter(|part| !part.is_empty());
        tags.extend(
            parts.enumerate().map(|(number, part)| (format!("_folder{}", number + 1).into(), text(part))),
        );
        self.budget.spend(tags.iter().map(|(_, tag)| tag.cost()).sum())?;
        folders.clone_into(&mut self.last_folders);
        self.rows.push(Row { tags, time, fields: Datum::Struct(vec![member]) });
        Ok(())
    }
}

fn text(text: &str) -> Datum<'static> {
    Datum::Scalar(Value::Text(text.to_owned().into()))
}

impl Topic<'_> {
    /// Returns the tags of one of the edge node's devices, or of the node itself if `device` is empty.
    fn tags(&self, device: &str) -> StructMembers<'static> {
        let mut tags = vec![("_group".into(), text(self.group)), ("_node".into(), text(self.node))];
        if !device.is_empty() {
            tags.push(("_device".into(), text(device)));
        }
        tags
    }

    /// Returns the row that says whether the edge node or one of its devices is online. The row gets the time of
    /// its arrival, since a node writes its death when it connects, and so births and deaths share one clock.
    pub(super) fn online_row(&self, device: &str, is_online: bool) -> Row<'static> {
        let fields = Datum::Struct(vec![(ONLINE.into(), Datum::Scalar(Value::Boolean(is_online)))]);
        Row { tags: self.tags(device), time: None, fields }
    }
}
