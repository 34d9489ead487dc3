//! Resolves an expression's names, and refuses what can be seen to be wrong before any point comes.

use super::function::{FUNCTIONS, Function};
use super::needs::{Aggregate, Followed, Needs, RowInput, SeriesPart, Statistic};
use super::warnings::warning_for;
use super::{CompiledExpression, NamedIndex, Node, Number, Scope, Variable};
use crate::matching::Pattern;
use crate::model::{Value, path};
use crate::setting::suggest;
use crate::sql::{self, Comparison, Form, SqlError};

/// The most fields that a query of a stream may name.
const MAX_FIELDS: usize = 1000;
/// The most measurements that `row.` may name, and the most series that `latest` may.
const MAX_ROW_NAMES: usize = 100;

const NOT_OF_A_SERIES: &str =
    "a series stays in one group, so this can use only node(n), device, measurement, series and attributes";

static VARIABLES: [(&str, Variable); 11] = [
    ("value", Variable::Value),
    ("timestamp", Variable::Timestamp),
    ("time", Variable::Timestamp),
    ("device", Variable::Device),
    ("measurement", Variable::Measurement),
    ("series", Variable::Series),
    ("previous", Variable::PreviousValue),
    ("previous.value", Variable::PreviousValue),
    ("previous.timestamp", Variable::PreviousTimestamp),
    ("kept.value", Variable::KeptValue),
    ("kept.timestamp", Variable::KeptTimestamp),
];
const STATISTICS: [(&str, Statistic); 12] = [
    ("count", Statistic::Count),
    ("sum", Statistic::Sum),
    ("avg", Statistic::Mean),
    ("min", Statistic::Min),
    ("max", Statistic::Max),
    ("first", Statistic::First),
    ("last", Statistic::Last),
    ("stddev", Statistic::Deviation),
    ("percentile", Statistic::Percentile(0.0)),
    ("time_avg", Statistic::TimeMean),
    ("increase", Statistic::Increase),
    ("duration", Statistic::Duration),
];

/// The unit that an expression is evaluated for, which decides the names that it may use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Level {
    /// A series, of which only the name and the attributes are known.
    Series,
    Point,
    Window,
    /// A window whose `select` has given it a `value`.
    WindowResult,
    /// A stream's row, whose fields are the only names.
    Row,
}

/// Compiles the expressions of one trigger or query, and collects their [`Needs`].
pub struct Compiler<'a> {
    attributes: &'a [String],
    pub needs: Needs,
    /// The index of the first aggregate that was named since this field was last cleared.
    pub first_aggregate: Option<usize>,
}

type Compiled<T = Node> = Result<T, SqlError>;

impl<'a> Compiler<'a> {
    pub fn new(attributes: &'a [String]) -> Self {
        Self { attributes, needs: Needs::default(), first_aggregate: None }
    }

    /// Parses and compiles an expression of any type.
    pub fn value(&mut self, text: &str, level: Level) -> Result<CompiledExpression, String> {
        let compiled = sql::parse_expression(text).and_then(|parsed| self.node(&parsed, level));
        compiled.map(CompiledExpression).map_err(|error| error.show_in(text))
    }

    /// Parses and compiles an expression that must be true or false.
    pub fn condition(&mut self, text: &str, level: Level) -> Result<CompiledExpression, String> {
        let compiled = sql::parse_expression(text).and_then(|parsed| self.truth(&parsed, level));
        compiled.map(CompiledExpression).map_err(|error| error.show_in(text))
    }

    pub fn parsed_value(&mut self, parsed: &sql::Expression, level: Level) -> Compiled<CompiledExpression> {
        self.node(parsed, level).map(CompiledExpression)
    }

    pub fn parsed_condition(
        &mut self,
        parsed: &sql::Expression,
        level: Level,
    ) -> Compiled<CompiledExpression> {
        self.truth(parsed, level).map(CompiledExpression)
    }

    /// Compiles a reference to a part of a stream's row or message.
    fn row_input(&mut self, at: usize, input: RowInput) -> Compiled {
        let known = self.needs.row_inputs.iter().position(|(_, known)| *known == input);
        let place = known.unwrap_or(self.needs.row_inputs.len());
        if place == MAX_FIELDS {
            return Err(SqlError::new(at, format!("a query names at most {MAX_FIELDS} fields")));
        }
        if known.is_none() {
            self.needs.row_inputs.push((at, input));
        }
        Ok(Node::Variable(Variable::Aggregate(place)))
    }

    /// Compiles a node, and refuses one that can never be a condition.
    fn truth(&mut self, parsed: &sql::Expression, level: Level) -> Compiled {
        let problem = match (self.node(parsed, level)?, &parsed.form) {
            (_, Form::Concatenation(_)) => "expected a condition; || joins text, and OR joins conditions",
            (Node::Arithmetic(..), _) => "expected a condition, such as a comparison",
            (Node::Constant(Some(value)), _) if !matches!(value, Value::Boolean(_)) => {
                "expected a condition, such as a comparison"
            }
            (node, _) => return Ok(node),
        };
        Err(SqlError::new(parsed.at, problem))
    }

    /// Compiles a node, and refuses a constant that is not a number.
    fn number(&mut self, parsed: &sql::Expression, level: Level) -> Compiled {
        match self.node(parsed, level)? {
            Node::Constant(Some(value)) if Number::of(&value).is_err() => {
                Err(SqlError::new(parsed.at, "expected a number; || joins text"))
            }
            node => Ok(node),
        }
    }

    fn nodes(&mut self, all: &[sql::Expression], level: Level) -> Compiled<Vec<Node>> {
        all.iter().map(|parsed| self.node(parsed, level)).collect()
    }

    /// Compiles a node, and records its warnings and needs.
    fn node(&mut self, parsed: &sql::Expression, level: Level) -> Compiled {
        let node = self.resolve(parsed, level)?;
        if let Some(warning) = warning_for(&node) {
            self.needs.warnings.push(warning);
        }
        if matches!(level, Level::Window | Level::WindowResult) {
            self.needs.parts_of_windows.extend(SeriesPart::read_by(&node, &self.needs.followed));
        }
        match &node {
            Node::IsNull(_) | Node::Call(Function::Coalesce, _) => self.needs.tests_null = true,
            Node::Junction { decided_by: true, .. } => self.needs.has_or = true,
            Node::Variable(Variable::KeptValue | Variable::KeptTimestamp) => self.needs.kept = true,
            Node::Call(Function::Node, arguments) => {
                if let [Node::Constant(Some(number))] = arguments.as_slice()
                    && let Ok(number) = Number::of(number)
                {
                    self.needs.nodes.push(number.real() as i64);
                }
            }
            _ => {}
        }
        Ok(node)
    }

    /// Translates one parsed form into a node.
    fn resolve(&mut self, parsed: &sql::Expression, level: Level) -> Compiled {
        let mut boxed = |parsed: &sql::Expression| self.node(parsed, level).map(Box::new);
        Ok(match &parsed.form {
            Form::Literal(value) => Node::Constant(value.clone()),
            Form::Name(steps) if level == Level::Row => {
                self.row_input(parsed.at, RowInput::Field(steps.clone()))?
            }
            Form::Item(steps, index) if level == Level::Row => {
                let list = self.row_input(parsed.at, RowInput::Field(steps.clone()))?;
                Node::Call(Function::Item, vec![list, self.number(index, level)?])
            }
            Form::Item(..) => return Err(SqlError::new(parsed.at, "only a stream's field can be a list")),
            Form::Call(name, arguments)
                if level == Level::Row && matches!(name.as_str(), "meta" | "mqtt") =>
            {
                let problem = "of a message's metadata there are meta(topic) and, for Kafka, meta(key)";
                let input = RowInput::of_meta(arguments).ok_or_else(|| SqlError::new(parsed.at, problem))?;
                self.row_input(parsed.at, input)?
            }
            Form::Call(name, arguments) if level == Level::Row && name == "topic" => {
                let problem = "topic takes a level, or a first and a last one; they count from 1, or from -1 at the end";
                let input = RowInput::of_topic(&self.nodes(arguments, level)?);
                self.row_input(parsed.at, input.ok_or_else(|| SqlError::new(parsed.at, problem))?)?
            }
            Form::Call(name, arguments) if level != Level::Row && name == "latest" => {
                let problem = "latest takes a series' whole path, as in latest(root.site.air.temperature); a sibling is latest.name";
                let series = whole_series(arguments).ok_or_else(|| SqlError::new(parsed.at, problem))?;
                let followed = self.follow(Followed::Series(series), level);
                Node::Variable(followed.map_err(|problem| SqlError::new(parsed.at, problem))?)
            }
            Form::Call(name, arguments) if level != Level::Row && name == "age" => {
                match self.nodes(arguments, level)?.as_slice() {
                    [Node::Variable(Variable::Latest(series))] if level == Level::Point => {
                        Node::Variable(Variable::Age(series.clone()))
                    }
                    _ => {
                        let problem = "age takes what `latest` names, as in age(latest.running); with a window, it stands in `where` or in an aggregate";
                        return Err(SqlError::new(parsed.at, problem));
                    }
                }
            }
            Form::Name(parts) => Node::Variable(
                self.variable(parts, level).map_err(|problem| SqlError::new(parsed.at, problem))?,
            ),
            Form::Call(name, arguments) => self.call(parsed.at, name, arguments, level)?,
            Form::Negative(inner) => {
                let inner = self.number(inner, level)?;
                let is_constant = matches!(inner, Node::Constant(_));
                let negative = Node::Call(Function::Negative, vec![inner]);
                match negative.value(&Scope::default()) {
                    Ok(value) if is_constant => Node::Constant(value.as_ref().map(Value::owned)),
                    _ => negative,
                }
            }
            Form::Arithmetic(first, rest) => {
                let first = self.number(first, level)?.into();
                let rest =
                    rest.iter().map(|(operator, operand)| Ok((*operator, self.number(operand, level)?)));
                Node::Arithmetic(first, rest.collect::<Compiled<_>>()?)
            }
            Form::Concatenation(items) => Node::Call(Function::Concat, self.nodes(items, level)?),
            Form::Comparison(_, Comparison::Equal | Comparison::NotEqual, b)
                if b.form == Form::Literal(None) =>
            {
                return Err(SqlError::new(
                    b.at,
                    "a comparison with NULL never holds; write IS NULL or IS NOT NULL",
                ));
            }
            Form::Comparison(a, comparison, b) => Node::Comparison(boxed(a)?, *comparison, boxed(b)?),
            Form::IsNull(subject) => Node::IsNull(boxed(subject)?),
            Form::In(subject, items) => Node::In(boxed(subject)?, self.nodes(items, level)?),
            Form::Between { subject, low, high } => {
                Node::Between([*boxed(subject)?, *boxed(low)?, *boxed(high)?].into())
            }
            Form::Like { subject, pattern, escape } => {
                Node::Like { subject: boxed(subject)?, pattern: boxed(pattern)?, escape: *escape }
            }
            Form::Not(inner) => Node::Not(self.truth(inner, level)?.into()),
            Form::And(items) | Form::Or(items) => Node::Junction {
                decided_by: matches!(parsed.form, Form::Or(_)),
                items: items.iter().map(|item| self.truth(item, level)).collect::<Compiled<_>>()?,
            },
            Form::Case { subject, branches, otherwise } => {
                let subject = subject.as_deref().map(&mut boxed).transpose()?;
                let mut otherwise = otherwise.as_deref().map_or(Ok(Node::Constant(None).into()), boxed)?;
                let branches = branches.iter().map(|(condition, result)| {
                    let condition = if subject.is_some() {
                        self.node(condition, level)
                    } else {
                        self.truth(condition, level)
                    };
                    Ok((condition?, self.node(result, level)?))
                });
                let mut branches = branches.collect::<Compiled<Vec<_>>>()?;
                untype_stand_ins(
                    branches.iter_mut().map(|(_, result)| result).chain([&mut *otherwise]).collect(),
                );
                Node::Case { branches, subject, otherwise }
            }
        })
    }

    /// Resolves a use of `latest`.
    fn follow(&mut self, followed: Followed, level: Level) -> Result<Variable, String> {
        if level == Level::Series {
            return Err(NOT_OF_A_SERIES.into());
        }
        let (Followed::Sibling(name) | Followed::Series(name)) = followed.clone();
        let place = place(&mut self.needs.followed, followed);
        if place == MAX_ROW_NAMES {
            return Err(format!("`latest` names at most {MAX_ROW_NAMES} series"));
        }
        self.needs.latest_uses += 1;
        Ok(Variable::Latest(NamedIndex { place, name }))
    }

    /// Resolves a name, and refuses one that is not available at this level.
    fn variable(&mut self, parts: &[String], level: Level) -> Result<Variable, String> {
        let written = parts.join(".");
        let attribute = |name: &String| {
            let place = self.attributes.iter().position(|known| known == name)?;
            Some(Variable::Attribute(NamedIndex { place, name: name.clone() }))
        };
        let attributes = self.attributes.iter().map(String::as_str);
        let variable = match parts {
            [scope, name] if scope.eq_ignore_ascii_case("row") => Variable::Row(NamedIndex {
                place: place(&mut self.needs.columns, path::quote(name).into()),
                name: name.clone(),
            }),
            [scope, name] if scope.eq_ignore_ascii_case("latest") && attribute(&written).is_none() => {
                self.follow(Followed::Sibling(path::quote(name).into()), level)?
            }
            [scope, name] if scope.eq_ignore_ascii_case("with") => attribute(name)
                .ok_or_else(|| format!("`with` has no `{name}`{}", suggest(name, attributes)))?,
            _ => {
                let built_in = VARIABLES.iter().find(|(name, _)| name.eq_ignore_ascii_case(&written));
                if let Some((_, variable)) = built_in {
                    variable.clone()
                } else if let Some(variable) = attribute(&written) {
                    variable
                } else if level == Level::Series {
                    return Err(format!("unknown name `{written}`; {NOT_OF_A_SERIES}"));
                } else {
                    let known = VARIABLES
                        .iter()
                        .map(|(name, _)| *name)
                        .chain(attributes)
                        .chain(["row.MEASUREMENT", "latest.MEASUREMENT"]);
                    return Err(format!("unknown name `{written}`{}", suggest(&written, known)));
                }
            }
        };
        if let Variable::Attribute(attribute) = &variable {
            place(&mut self.needs.attributes, attribute.name.clone());
        }
        if self.needs.columns.len() > MAX_ROW_NAMES {
            return Err(format!("`row.` names at most {MAX_ROW_NAMES} measurements"));
        }
        use Variable::{KeptTimestamp, KeptValue, PreviousTimestamp, PreviousValue, Row};
        let is_earlier = matches!(variable, PreviousValue | PreviousTimestamp | KeptValue | KeptTimestamp);
        self.needs.earlier_points |= is_earlier;
        self.needs.row_uses += usize::from(matches!(variable, Row(_)));
        let is_of_a_point = is_earlier
            || matches!(variable, Row(_))
            || (variable == Variable::Value && level != Level::WindowResult);
        if level == Level::Series && (is_of_a_point || variable == Variable::Timestamp) {
            return Err(NOT_OF_A_SERIES.into());
        }
        if is_of_a_point && level != Level::Point {
            return Err(format!(
                "a window has many points; use an aggregate, such as avg({written}) or last({written})"
            ));
        }
        Ok(variable)
    }

    /// Compiles a call of an aggregate or a scalar function. `at` is its position in the text.
    fn call(&mut self, at: usize, name: &str, arguments: &[sql::Expression], level: Level) -> Compiled {
        if let Some((_, statistic)) = STATISTICS.iter().find(|(known, _)| *known == name) {
            if matches!(level, Level::Series | Level::Point | Level::Row) {
                let advice = match statistic {
                    Statistic::Min | Statistic::Max => "; least and greatest compare their arguments",
                    _ => "",
                };
                let problem = format!(
                    "{name} needs a `window`, and stands neither in `where` nor in another aggregate{advice}"
                );
                return Err(SqlError::new(at, problem));
            }
            return self.aggregate(at, name, *statistic, arguments);
        }
        let Some((_, function, count)) = FUNCTIONS.iter().find(|(known, ..)| *known == name) else {
            let of_this_level: &[&str] =
                if level == Level::Row { &["topic", "meta"] } else { &["latest", "age"] };
            let known = FUNCTIONS.iter().map(|(name, ..)| *name).chain(of_this_level.iter().copied());
            let known = known.chain(STATISTICS.iter().map(|(name, _)| *name));
            return Err(SqlError::new(at, format!("unknown function `{name}`{}", suggest(name, known))));
        };
        if !count.contains(&arguments.len()) {
            let expected = match count.clone().into_inner() {
                (1, 1) => "1 argument".into(),
                (least, most) if least == most => format!("{least} arguments"),
                (least, usize::MAX) => format!("{least} or more arguments"),
                (least, most) => format!("{least} or {most} arguments"),
            };
            return Err(SqlError::new(at, format!("{name} takes {expected}")));
        }
        let mut arguments = self.nodes(arguments, level)?;
        if *function == Function::Coalesce {
            untype_stand_ins(arguments.iter_mut().collect());
        }
        Ok(Node::Call(*function, arguments))
    }

    /// Compiles a call of an aggregate. Equal calls share one entry in [`Needs::aggregates`].
    fn aggregate(
        &mut self,
        at: usize,
        name: &str,
        statistic: Statistic,
        arguments: &[sql::Expression],
    ) -> Compiled {
        let arguments = match (statistic, arguments) {
            (Statistic::Duration, [condition]) => vec![self.truth(condition, Level::Point)?],
            _ => self.nodes(arguments, Level::Point)?,
        };
        let (statistic, argument) = match (statistic, arguments.as_slice()) {
            (Statistic::Percentile(_), [argument, Node::Constant(Some(rank))])
                if let Ok(rank @ 0.0..=1.0) = Number::of(rank).map(Number::real) =>
            {
                (Statistic::Percentile(rank), argument.clone())
            }
            (Statistic::Percentile(_), _) => {
                return Err(SqlError::new(
                    at,
                    "percentile takes a value and a rank from 0 to 1, as in percentile(value, 0.95)",
                ));
            }
            (Statistic::Count, []) => (statistic, Node::Variable(Variable::Value)),
            (_, [argument]) => (statistic, argument.clone()),
            _ => return Err(SqlError::new(at, format!("{name} takes 1 argument"))),
        };
        self.needs.computed_arguments |= argument != Node::Variable(Variable::Value);
        let aggregate = Aggregate { statistic, argument: CompiledExpression(argument) };
        let place = place(&mut self.needs.aggregates, aggregate);
        self.first_aggregate.get_or_insert(place);
        Ok(Node::Variable(Variable::Aggregate(place)))
    }
}

/// Reads the argument of `latest`: a series' path, bare or as a text.
fn whole_series(arguments: &[sql::Expression]) -> Option<String> {
    let written = match &arguments.first().filter(|_| arguments.len() == 1)?.form {
        Form::Name(steps) => Vec::from_iter(steps.iter().map(|step| path::quote(step))).join("."),
        Form::Literal(Some(Value::Text(text))) => text.to_string(),
        _ => return None,
    };
    let pattern: Pattern = written.parse().ok()?;
    (pattern.is_prefix() && pattern.depth() >= 2).then(|| pattern.to_string())
}

/// Makes the constants and attributes among the alternatives of a CASE or `coalesce` untyped, unless all
/// alternatives are integer constants or NULL.
///
/// A written `0` that stands in for a reading would otherwise make its series an INT64.
fn untype_stand_ins(alternatives: Vec<&mut Node>) {
    if alternatives.iter().all(|node| matches!(node, Node::Constant(None | Some(Value::Int64(_))))) {
        return;
    }
    for node in alternatives {
        if matches!(node, Node::Constant(_) | Node::Variable(Variable::Attribute(_))) {
            *node = Node::Call(Function::Untyped, vec![node.clone()]);
        }
    }
}

/// Returns the item's index in the list, after adding it if it is not there.
fn place<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    if let Some(place) = items.iter().position(|known| *known == item) {
        return place;
    }
    items.push(item);
    items.len() - 1
}
