//! The expressions of a stream's `KEY`, `MEASUREMENT`, `VALUE` and `TIMESTAMP`.

use std::borrow::Cow;

use super::{Datum, Message, Row, Stream};
use crate::expression::{CompiledExpression, Compiler, Level, Mismatch, RowInput, Scope};
use crate::model::Value;
use crate::sql::{self, FieldType, Form, SqlError};

/// An expression over a stream's row and its message.
#[derive(Debug, Clone, PartialEq)]
pub struct RowExpression {
    /// The expression as it was written. A top-level field of exactly this name is read in its place, so the
    /// text is kept as a list of one step.
    text: [String; 1],
    /// What the expression reads.
    inputs: Vec<RowInput>,
    /// How the result follows from the inputs. `None` if the result is simply the only input.
    computation: Option<CompiledExpression>,
    /// Whether the expression calls `coalesce`, which says that an input may be missing.
    expects_missing: bool,
}

impl RowExpression {
    /// Makes the expression for the top-level field of this name, whatever characters it has.
    pub fn field(name: &str) -> Self {
        Self {
            text: [name.into()],
            inputs: vec![RowInput::Field(vec![name.into()])],
            computation: None,
            expects_missing: false,
        }
    }

    /// Compiles an expression. `list` is the stream's `UNNEST`, by whose name an element's fields may be called.
    pub fn parse(text: &str, list: &[String]) -> Result<Self, SqlError> {
        let parsed = sql::parse_expression(text)?;
        let is_bare = match &parsed.form {
            // A name such as `42` or `null` can only mean a field.
            Form::Literal(value) if !matches!(value, Some(Value::Text(_))) => return Ok(Self::field(text)),
            Form::Name(_) => true,
            Form::Call(name, _) => matches!(name.as_str(), "topic" | "meta" | "mqtt"),
            _ => false,
        };
        let mut compiler = Compiler::new(&[]);
        let compiled = compiler.parsed_value(&parsed, Level::Row)?;
        let inputs = compiler.needs.row_inputs.into_iter().map(|(_, input)| match input {
            RowInput::Field(steps) => RowInput::Field(within_element(&steps, list).into()),
            other => other,
        });
        Ok(Self {
            text: [text.into()],
            inputs: inputs.collect(),
            computation: (!is_bare).then_some(compiled),
            expects_missing: matches!(&parsed.form, Form::Call(name, _) if name == "coalesce"),
        })
    }

    pub fn text(&self) -> &str {
        let [text] = &self.text;
        text
    }

    pub fn inputs(&self) -> &[RowInput] {
        &self.inputs
    }

    /// Returns the steps to the field, if the expression simply names one.
    pub fn steps(&self) -> Option<&[String]> {
        match (self.inputs.as_slice(), &self.computation) {
            ([RowInput::Field(steps)], None) => Some(steps),
            _ => None,
        }
    }

    /// Returns the steps to the field of this row that the expression simply names.
    fn steps_in(&self, row: &Row<'_>) -> Option<&[String]> {
        if row.fields.find(&self.text).is_some() { Some(&self.text) } else { self.steps() }
    }

    /// Evaluates the expression. The result is `None` if it has no value for want of a field or a level.
    pub(super) fn evaluate<'a>(
        &'a self,
        stream: &Stream,
        row: &'a Row<'_>,
        message: &'a Message<'_>,
    ) -> Result<Option<Datum<'a>>, String> {
        let read = |input| stream.read_input(input, row, message).filter(|datum| is_sent(datum));
        if let Some(steps) = self.steps_in(row) {
            return Ok(row.find(steps).filter(|datum| is_sent(datum)).map(Datum::borrowed));
        }
        let Some(computation) = &self.computation else {
            return Ok(self.inputs.first().and_then(read).map(Cow::into_owned));
        };
        let found = Vec::from_iter(self.inputs.iter().map(read));
        let values = Vec::from_iter(found.iter().map(|datum| datum.as_ref()?.shown()));
        match computation.value(&Scope { aggregates: &values, ..Scope::default() }) {
            Ok(None) if !self.expects_missing && found.iter().any(Option::is_none) => Ok(None),
            Ok(value) => Ok(Some(value.map_or(Datum::Null, |value| Datum::Scalar(value.owned())))),
            Err(Mismatch(expected)) => Err(format!("{:.100}: expected {expected}", self.text())),
        }
    }

    /// Leaves null in place of the field that the expression simply names, so that it makes no point.
    pub(super) fn clear_in(&self, row: &mut Row<'_>) {
        if let Some(steps) = self.steps_in(row) {
            row.fields.take(steps);
        }
    }
}

fn is_sent(datum: &Datum<'_>) -> bool {
    !matches!(datum, Datum::Missing(_))
}

/// Returns the steps without those to the `UNNEST` list, if they lead through it and on to a member.
pub fn within_element<'a>(steps: &'a [String], list: &[String]) -> &'a [String] {
    match steps.split_at_checked(list.len()) {
        Some((start, rest)) if !rest.is_empty() && is_same_field(start, list) => rest,
        _ => steps,
    }
}

/// Whether two lists of steps are equal, in any letter case.
pub(super) fn is_same_field(one: &[impl AsRef<str>], other: &[String]) -> bool {
    one.len() == other.len()
        && one.iter().zip(other).all(|(one, other)| one.as_ref().eq_ignore_ascii_case(other))
}

impl Stream {
    /// Returns a part of a row or of its message, if that is there.
    pub fn read_input<'a>(
        &self,
        input: &RowInput,
        row: &'a Row<'_>,
        message: &'a Message<'_>,
    ) -> Option<Cow<'a, Datum<'a>>> {
        let text = match input {
            RowInput::Field(steps) => return row.find(steps).map(Cow::Borrowed),
            RowInput::TopicLevels { from, to } => {
                message.topic_levels(self.topic_separator, *from, *to)?.into()
            }
            RowInput::RecordKey => message.key_text()?,
        };
        Some(Cow::Owned(Datum::Scalar(Value::Text(text))))
    }

    /// Returns the declared type of a row's field, or `None` if the stream declares no fields. With `UNNEST`, an
    /// element's fields come before those around it.
    pub fn type_of(&self, steps: &[String]) -> Result<Option<&FieldType>, String> {
        if self.fields.all().is_empty() {
            return Ok(None);
        }
        if let Ok(FieldType::Array(element)) = self.fields.type_at(&self.unnest) {
            match (&**element, steps) {
                (FieldType::Struct(members), [first, ..])
                    if members.find(first).is_some() || self.fields.find(first).is_none() =>
                {
                    return members.type_at(steps).map(Some);
                }
                (_, [name]) if self.unnest.last() == Some(name) => return Ok(Some(element)),
                _ => {}
            }
        }
        self.fields.type_at(steps).map(Some)
    }

    /// Whether the `KEY` reads the declared field at this place of a message. The place has the indexes of lists.
    pub(super) fn is_read_by_key(&self, place: &[Cow<'_, str>]) -> bool {
        let in_element = match place.split_at_checked(self.unnest.len() + 1) {
            Some(([list @ .., _index], rest)) if is_same_field(list, &self.unnest) && !list.is_empty() => {
                rest
            }
            _ => place,
        };
        let is_named = |name: &RowExpression| is_same_field(in_element, &name.text);
        let is_read =
            |input: &RowInput| matches!(input, RowInput::Field(steps) if is_same_field(in_element, steps));
        self.key.iter().any(|member| is_named(member) || member.inputs.iter().any(is_read))
    }
}
