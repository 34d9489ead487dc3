//! A live query's columns and filter: points or rows in, JSON objects out.

use crate::codec::stream::{Message, Row, Stream, within_element};
use crate::expression::{Attribute, CompiledExpression, Compiler, Level, RowInput, Scope};
use crate::matching::{Pattern, Selection};
use crate::model::{Batch, Value, put_text, put_value};
use crate::sql::{self, Form, Select, SqlError};

/// The columns that `*` stands for in a query of points.
const POINT_COLUMNS: [&str; 4] = ["device", "measurement", "timestamp", "value"];

/// The further column of a trigger's outputs, which names the sinks that each is for.
const SINKS_COLUMN: &str = "sinks";

/// The size limit for a row's JSON, and for the lists and structs that go into it.
const MAX_ROW_LEN: usize = 64 << 20;

/// A callback that gets each row's JSON, or `None` for a row that is too large. It returns whether more rows
/// are wanted.
type RowCallback<'a> = &'a mut dyn FnMut(Option<&[u8]>) -> bool;

/// A query's compiled columns, each with its heading, and its filter.
struct Projection {
    columns: Vec<(String, CompiledExpression)>,
    filter: Option<CompiledExpression>,
}

impl Projection {
    fn compile(
        columns: &[(String, sql::Expression)],
        select: &Select,
        compiler: &mut Compiler<'_>,
        level: Level,
    ) -> Result<Self, SqlError> {
        let columns = columns
            .iter()
            .map(|(heading, parsed)| Ok((heading.clone(), compiler.parsed_value(parsed, level)?)));
        Ok(Self {
            columns: columns.collect::<Result<_, _>>()?,
            filter: select
                .filter
                .as_ref()
                .map(|parsed| compiler.parsed_condition(parsed, level))
                .transpose()?,
        })
    }

    fn passes(&self, scope: &Scope<'_>) -> bool {
        self.filter.as_ref().is_none_or(|filter| filter.truth(scope) == Ok(Some(true)))
    }

    /// Renders a row as a JSON object, or returns `None` if it is too large. A column whose expression meets
    /// the wrong type is null.
    ///
    /// `whole` gives a column's JSON where that is more than a single value.
    fn render(&self, scope: &Scope<'_>, whole: impl Fn(usize) -> Option<String>) -> Option<Vec<u8>> {
        let mut json = Vec::new();
        for (number, (heading, expression)) in self.columns.iter().enumerate() {
            json.push(if number == 0 { b'{' } else { b',' });
            put_text(&mut json, heading);
            json.push(b':');
            match (whole(number), expression.value(scope)) {
                (Some(whole), _) => json.extend_from_slice(whole.as_bytes()),
                (None, Ok(Some(value))) => put_value(&mut json, &value),
                (None, _) => json.extend_from_slice(b"null"),
            }
            if json.len() > MAX_ROW_LEN {
                return None;
            }
        }
        json.push(b'}');
        Some(json)
    }

    fn headings(&self) -> Vec<String> {
        self.columns.iter().map(|(heading, _)| heading.clone()).collect()
    }
}

/// A `SELECT … FROM root.…`, which has a row for each point.
pub struct PointQuery {
    projection: Projection,
    selection: Selection,
    /// The measurements that `row.` names.
    others: Vec<String>,
    /// All series that the query reads.
    pub reach: Vec<Pattern>,
    /// The value of [`SINKS_COLUMN`], in a query of outputs.
    sinks: [Attribute; 1],
}

impl PointQuery {
    pub fn new(select: &Select, path: &Pattern) -> Result<Self, SqlError> {
        Self::with_columns(select, path, &[])
    }

    /// Makes a query of a trigger's outputs. Call [`Self::set_sinks`] before each batch.
    pub fn of_outputs(select: &Select) -> Result<Self, SqlError> {
        Self::with_columns(select, &Pattern::everything(), &[SINKS_COLUMN.into()])
    }

    pub fn set_sinks(&mut self, sinks: &[String]) {
        let text = sinks.join(", ");
        self.sinks = [Attribute { value: Some(Value::Text(text.clone().into())), text }];
    }

    fn with_columns(select: &Select, path: &Pattern, further: &[String]) -> Result<Self, SqlError> {
        let named =
            |name: &str| (name.to_owned(), sql::Expression { at: 0, form: Form::Name(vec![name.into()]) });
        let all =
            Vec::from_iter(POINT_COLUMNS.into_iter().chain(further.iter().map(String::as_str)).map(named));
        let mut compiler = Compiler::new(further);
        let columns = if select.columns.is_empty() { &all } else { select.columns.as_slice() };
        let projection = Projection::compile(columns, select, &mut compiler, Level::Point)?;
        if compiler.needs.earlier_points || !compiler.needs.followed.is_empty() {
            return Err(SqlError::new(
                0,
                "a query keeps no earlier points, so it has neither `previous` nor `kept` nor `latest`",
            ));
        }
        let others = compiler.needs.columns;
        let reach = others.iter().filter_map(|name| path.sibling(name)).chain([path.clone()]).collect();
        Ok(Self {
            projection,
            selection: Selection::new([path]),
            others,
            reach,
            sinks: [Attribute::default()],
        })
    }

    pub fn headings(&self) -> Vec<String> {
        self.projection.headings()
    }

    /// Gives `out` a row for each point that passes the filter, and returns whether more rows are wanted.
    pub fn take(&mut self, batch: &Batch<'_>, out: RowCallback<'_>) -> bool {
        let others = Vec::from_iter(self.others.iter().map(|name| batch.column(name)));
        let chosen = self.selection.columns(batch);
        let chosen = Vec::from_iter(batch.flagged_columns(&chosen).filter(|(_, is_chosen)| *is_chosen));
        for (row, timestamp) in batch.times().enumerate() {
            for (column, _) in &chosen {
                let Some(value) = column.get(row) else { continue };
                let scope = Scope {
                    device: batch.device(),
                    measurement: column.name(),
                    timestamp,
                    value: Some(&value),
                    columns: &others,
                    attributes: &self.sinks,
                    row,
                    ..Scope::default()
                };
                if !self.projection.passes(&scope) {
                    continue;
                }
                let wants_more = out(self.projection.render(&scope, |_| None).as_deref());
                if !wants_more {
                    return false;
                }
            }
        }
        true
    }
}

/// A `SELECT … FROM stream`, which filters and projects the stream's rows.
pub struct RowQuery {
    projection: Projection,
    /// What the query reads of a row and its message.
    inputs: Vec<RowInput>,
    /// For each column that is just a field, that field's index in `inputs`.
    bare: Vec<Option<usize>>,
}

impl RowQuery {
    pub fn new(select: &Select, stream: &Stream, alias: Option<&str>) -> Result<Self, SqlError> {
        let mut compiler = Compiler::new(&[]);
        let projection = Projection::compile(&select.columns, select, &mut compiler, Level::Row)?;
        let named = compiler.needs.row_inputs;
        let bare = select.columns.iter().map(|(_, column)| {
            let Form::Name(own) = &column.form else { return None };
            named.iter().position(|(_, input)| matches!(input, RowInput::Field(steps) if own == steps))
        });
        let resolve = |(at, input): &(usize, RowInput)| {
            let RowInput::Field(steps) = input else { return Ok(input.clone()) };
            // Leave out a leading name or alias of the stream, unless a field has that name.
            let steps = match steps.as_slice() {
                [first, rest @ ..]
                    if !rest.is_empty()
                        && stream.fields.find(first).is_none()
                        && [Some(&*stream.name), alias].contains(&Some(first)) =>
                {
                    rest
                }
                all => all,
            };
            let steps = within_element(steps, &stream.unnest);
            stream.type_of(steps).map_err(|problem| SqlError::new(*at, problem))?;
            Ok(RowInput::Field(steps.into()))
        };
        Ok(Self {
            projection,
            bare: bare.collect(),
            inputs: named.iter().map(resolve).collect::<Result<_, _>>()?,
        })
    }

    /// Returns the column headings. There are none for `*` of a schemaless stream, or of one with `UNNEST`.
    pub fn headings(&self, stream: &Stream) -> Vec<String> {
        let headings = self.projection.headings();
        if headings.is_empty() && stream.unnest.is_empty() {
            return stream.fields.all().iter().map(|field| field.name.clone()).collect();
        }
        headings
    }

    /// Gives `out` the row if it passes the filter, and returns whether more rows are wanted.
    pub fn take(&self, stream: &Stream, row: Row<'_>, message: &Message<'_>, out: RowCallback<'_>) -> bool {
        let row = row.flattened(stream.precision);
        let found = Vec::from_iter(self.inputs.iter().map(|input| stream.read_input(input, &row, message)));
        let mut values = Vec::new();
        let mut len = 0;
        for datum in &found {
            let value = datum.as_ref().and_then(|datum| datum.shown());
            len += value.as_ref().map_or(0, Value::heap_len);
            if len > MAX_ROW_LEN {
                return out(None);
            }
            values.push(value);
        }
        let scope = Scope { aggregates: &values, ..Scope::default() };
        if !self.projection.passes(&scope) {
            return true;
        }
        // `SELECT *` lists no columns.
        if self.bare.is_empty() {
            return out(Some(row.fields.json(true).as_bytes()));
        }
        let whole = |column: usize| {
            let field = self.bare.get(column).copied().flatten()?;
            Some(found.get(field)?.as_ref()?.json(true))
        };
        out(self.projection.render(&scope, whole).as_deref())
    }
}
