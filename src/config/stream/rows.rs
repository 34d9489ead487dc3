//! The options of a stream that say how its rows become points: their names, their values and their times.

use super::StreamTable;
use crate::codec::stream::{
    Encoding, RowExpression, Stream, TimeFormat, TimeReader, TimeUnit, parse_zone, within_element,
};
use crate::expression::RowInput;
use crate::setting::{Invalid, TextOrList};
use crate::source::SourceType;
use crate::sql::{self, FieldType};

/// Reads the expressions of one stream.
struct ExpressionReader<'a> {
    stream: &'a Stream,
    source_type: &'a SourceType,
}

impl ExpressionReader<'_> {
    /// Reads a text as an expression, or else as a field's name. Also returns what is wrong with the text, if
    /// anything is.
    fn read(&self, text: &str) -> (RowExpression, Option<String>) {
        let is_declared = self.stream.type_of(&[text.into()]).is_ok_and(|kind| kind.is_some());
        let expression = match RowExpression::parse(text, &self.stream.unnest) {
            Ok(expression) if !is_declared => expression,
            // Brackets and quotes show that an expression was meant.
            Err(error) if !is_declared && text.contains(['(', '`', '\'', ',']) => {
                return (RowExpression::field(text), Some(error.show_in(text)));
            }
            _ => RowExpression::field(text),
        };
        self.check(expression)
    }

    /// Returns the expression, and a problem if it reads something that the stream does not have.
    fn check(&self, expression: RowExpression) -> (RowExpression, Option<String>) {
        let problem = expression.inputs().iter().find_map(|input| match input {
            RowInput::Field(steps) => self.stream.type_of(steps).err(),
            RowInput::RecordKey if !self.source_type.capabilities.has_keys => Some(format!(
                "a message of {} has no key; topic(n) gives a level of its topic",
                self.source_type.name
            )),
            _ => None,
        });
        (expression, problem)
    }

    /// Reads the expression of an option, and refuses one that is wrong.
    fn require(&self, key: &str, text: &str) -> Result<RowExpression, Invalid> {
        match self.read(text) {
            (expression, None) => Ok(expression),
            (_, Some(problem)) => Err(Invalid::new(key, problem)),
        }
    }

    /// Returns the declared type of the field that an expression simply names.
    fn type_of(&self, expression: &RowExpression) -> Option<&FieldType> {
        self.stream.type_of(expression.steps()?).ok()?
    }

    /// Refuses an expression that names an array or a struct.
    fn require_scalar(&self, key: &str, expression: &RowExpression) -> Result<(), Invalid> {
        if self.type_of(expression).is_some_and(|kind| !kind.is_scalar()) {
            return Err(Invalid::new(key, "cannot be an array or a struct"));
        }
        Ok(())
    }
}

impl StreamTable {
    /// Sets the stream's `UNNEST`, `KEY`, `MEASUREMENT`, `VALUE` and `TIMESTAMP`.
    pub(super) fn add_expressions(
        &self,
        stream: &mut Stream,
        source_type: &SourceType,
        warnings: &mut Vec<String>,
    ) -> Result<(), Invalid> {
        if let Some(text) = &self.unnest {
            stream.unnest = unnest(text, &ExpressionReader { stream, source_type })?;
        }
        let reader = ExpressionReader { stream, source_type };
        let (key, whole_key) = self.key(&reader, warnings)?;
        let timestamp =
            self.timestamp.as_deref().map(|text| timestamp(text, &reader, warnings)).transpose()?;
        let measurement =
            self.measurement.as_deref().map(|text| reader.require("measurement", text)).transpose()?;
        let mut value = self.value.as_deref().map(|text| reader.require("value", text)).transpose()?;
        if let Some(measurement) = &measurement {
            reader.require_scalar("measurement", measurement)?;
            let payload = match stream.encoding {
                Encoding::Value => "value",
                Encoding::Binary => "self",
                // With a VALUE, the payload's name is not used.
                _ if value.is_some() => "",
                _ => {
                    return Err(Invalid::new(
                        "measurement",
                        "needs VALUE, which says what the point's value is",
                    ));
                }
            };
            let payload = stream.fields.all().first().map_or(payload, |field| &field.name);
            value.get_or_insert_with(|| RowExpression::field(payload));
        }
        *stream = Stream { key, whole_key, timestamp, measurement, value, ..std::mem::take(stream) };
        refuse_hidden_field(stream)
    }

    /// Returns the members of `KEY` and, if it has several in one text, the field that this text would name.
    ///
    /// Any text has been a valid `KEY`, so a mistake in it is only a warning.
    fn key(
        &self,
        reader: &ExpressionReader<'_>,
        warnings: &mut Vec<String>,
    ) -> Result<(Vec<RowExpression>, Option<RowExpression>), Invalid> {
        let mut whole = None;
        let mut texts = match &self.key {
            None => Vec::new(),
            Some(TextOrList::List(texts)) => Vec::from_iter(texts.iter().map(String::as_str)),
            Some(TextOrList::Text(text)) => match sql::split_expressions(text) {
                Ok(texts) if texts.len() > 1 && reader.stream.fields.find(text).is_none() => {
                    whole = Some(RowExpression::field(text));
                    texts
                }
                _ => vec![text.as_str()],
            },
        };
        // eKuiper's own examples name one field as both KEY and TIMESTAMP.
        if let ([only], Some(timestamp)) = (texts.as_slice(), &self.timestamp)
            && only.eq_ignore_ascii_case(timestamp)
        {
            texts.clear();
            warnings
                .push("KEY has no effect, as it is the TIMESTAMP field; it should name the device".into());
        }
        let mut members = Vec::new();
        for text in texts {
            // A name such as `device-id` would read as a difference.
            let is_name = text.contains(['-', '/'])
                && text.chars().all(|one| one.is_alphanumeric() || "_-/".contains(one));
            let (member, problem) =
                if is_name { reader.check(RowExpression::field(text)) } else { reader.read(text) };
            warnings.extend(problem.map(|problem| format!("KEY has no effect: {problem}")));
            reader.require_scalar("key", &member)?;
            members.push(member);
        }
        Ok((members, whole))
    }

    /// Works out how the stream's times are read.
    pub(super) fn time_reader(
        &self,
        stream: &Stream,
        warnings: &mut Vec<String>,
    ) -> Result<TimeReader, Invalid> {
        let format = self.timestamp_format.as_deref().map(TimeFormat::new).transpose();
        let format = format.map_err(|problem| Invalid::new("timestamp_format", problem))?.unwrap_or_default();
        let zone = self.timezone.as_deref().map(parse_zone).transpose();
        let zone = zone.map_err(|problem| Invalid::new("timezone", problem))?;
        let is_line = stream.encoding == Encoding::Line;
        let is_avro = matches!(stream.encoding, Encoding::Avro(_) | Encoding::FramedAvro(_));
        let may_be_time = |kind: &FieldType| *kind == FieldType::Datetime || !kind.is_scalar();
        let has_times =
            stream.timestamp.is_some() || stream.fields.all().iter().any(|field| may_be_time(&field.kind));
        let no_effect = "has no effect without TIMESTAMP or a DATETIME field";
        if self.timestamp_unit.is_some() && !has_times && !is_line {
            return Err(Invalid::new("timestamp_unit", no_effect));
        }
        if zone.is_some() && !has_times && !is_avro {
            return Err(Invalid::new("timezone", no_effect));
        }
        if self.timestamp_format.is_some() && !has_times {
            warnings.push(format!("TIMESTAMP_FORMAT {no_effect}"));
        } else if format.is_local() && zone.is_none() {
            warnings.push("TIMESTAMP_FORMAT has no offset, so its times are read as UTC, where eKuiper takes the local zone; set TIMEZONE".into());
        }
        let default_unit = if is_line { TimeUnit::Ns } else { stream.precision.into() };
        Ok(TimeReader { format, unit: self.timestamp_unit.unwrap_or(default_unit), zone })
    }
}

/// Reads `UNNEST`, and returns the steps to its list.
fn unnest(text: &str, reader: &ExpressionReader<'_>) -> Result<Vec<String>, Invalid> {
    let expression = reader.require("unnest", text)?;
    if reader.type_of(&expression).is_some_and(|kind| !matches!(kind, FieldType::Array(_))) {
        return Err(Invalid::new("unnest", "must name an array"));
    }
    match expression.steps() {
        Some(steps) => Ok(steps.into()),
        None if text.contains('(') => {
            Err(Invalid::new("unnest", "must name a field, such as values or data.readings"))
        }
        // A name such as `tag-list` reads as a difference.
        None => Ok(vec![text.into()]),
    }
}

/// Refuses options that name both `id` and `<list>.id`, since an element's field hides the one around the list.
fn refuse_hidden_field(stream: &Stream) -> Result<(), Invalid> {
    let options = stream.key.iter().chain(&stream.measurement).chain(&stream.value).chain(&stream.timestamp);
    let as_written =
        Vec::from_iter(options.filter_map(|option| RowExpression::parse(option.text(), &[]).ok()));
    let fields =
        Vec::from_iter(as_written.iter().flat_map(RowExpression::inputs).filter_map(|input| match input {
            RowInput::Field(steps) => Some(&steps[..]),
            _ => None,
        }));
    for steps in &fields {
        let own = within_element(steps, &stream.unnest);
        if own.len() < steps.len() && fields.contains(&own) {
            let (own, steps) = (own.join("."), steps.join("."));
            let problem = format!(
                "{own} and {steps} are the same field, as an element's own hides the one around the list; a DECODER can keep them apart"
            );
            return Err(Invalid::new("unnest", problem));
        }
    }
    Ok(())
}

/// Reads `TIMESTAMP`. Without fields any text has been valid, so a mistake in it is then only a warning.
fn timestamp(
    text: &str,
    reader: &ExpressionReader<'_>,
    warnings: &mut Vec<String>,
) -> Result<RowExpression, Invalid> {
    let (expression, problem) = reader.read(text);
    match problem {
        Some(problem) if reader.stream.fields.all().is_empty() => {
            warnings.push(format!("TIMESTAMP can only mean a field of that very name: {problem}"));
        }
        Some(problem) => return Err(Invalid::new("timestamp", problem)),
        None => {}
    }
    match reader.type_of(&expression) {
        None | Some(FieldType::Datetime | FieldType::Bigint | FieldType::Float | FieldType::String) => {
            Ok(expression)
        }
        Some(kind) => {
            Err(Invalid::new("timestamp", format!("a field of the type {} holds no time", kind.name())))
        }
    }
}
