//! A stream's fields and their types.

use std::collections::HashMap;
use std::fmt;

use super::lexer::{Dialect, Kind};
use super::parser::{Parsed, Parser};
use super::{Form, SqlError};
use crate::model::Value;
use crate::setting::suggest;

const SCALARS: [(&str, FieldType); 13] = [
    ("bigint", FieldType::Bigint),
    ("float", FieldType::Float),
    ("string", FieldType::String),
    ("datetime", FieldType::Datetime),
    ("boolean", FieldType::Boolean),
    ("bytea", FieldType::Bytea),
    ("int", FieldType::Bigint),
    ("integer", FieldType::Bigint),
    ("long", FieldType::Bigint),
    ("double", FieldType::Float),
    ("text", FieldType::String),
    ("timestamp", FieldType::Datetime),
    ("bool", FieldType::Boolean),
];

#[derive(Debug, Clone, PartialEq)]
pub enum FieldType {
    Bigint,
    Float,
    String,
    Datetime,
    Boolean,
    Bytea,
    Array(Box<FieldType>),
    Struct(Box<Fields>),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Field {
    pub name: String,
    pub kind: FieldType,
    pub default: Option<Value<'static>>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Fields {
    all: Vec<Field>,
    places: HashMap<String, usize>,
    /// By names in lower case. `None` where several fields differ only in that.
    folded: HashMap<String, Option<usize>>,
}

impl Fields {
    pub fn all(&self) -> &[Field] {
        &self.all
    }

    /// The field of this name, or the only one that has it in another letter case, with its place.
    pub fn find(&self, name: &str) -> Option<(usize, &Field)> {
        let place = self.places.get(name).copied().or_else(|| *self.folded.get(&name.to_lowercase())?)?;
        Some((place, self.all.get(place)?))
    }

    /// The end of a sentence about a name that is not among them.
    pub fn suggest(&self, name: &str) -> String {
        suggest(name, self.all.iter().map(|field| field.name.as_str()))
    }
}

impl FieldType {
    /// Without what is inside it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Array(_) => "array",
            Self::Struct(_) => "struct",
            scalar => SCALARS.iter().find(|(_, kind)| kind == scalar).map_or("", |(name, _)| name),
        }
    }

    pub fn is_scalar(&self) -> bool {
        !matches!(self, Self::Array(_) | Self::Struct(_))
    }
}

impl fmt::Display for FieldType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Array(items) => write!(f, "array({items})"),
            Self::Struct(fields) => {
                let members = fields.all.iter().map(|field| format!("{} {}", field.name, field.kind));
                write!(f, "struct({})", Vec::from_iter(members).join(", "))
            }
            scalar => f.write_str(scalar.name()),
        }
    }
}

/// A list of fields without its brackets.
pub fn parse_fields(text: &str) -> Parsed<Fields> {
    Parser::whole(text, Dialect::Stream, "a comma or the end", |parser| parser.fields())
}

impl Parser<'_> {
    pub(super) fn bracketed_fields(&mut self) -> Parsed<Fields> {
        self.require("(")?;
        let fields = self.fields()?;
        if self.takes(")") { Ok(fields) } else { Err(self.expected("a comma or `)`")) }
    }

    fn fields(&mut self) -> Parsed<Fields> {
        let mut fields = Fields::default();
        while self.tokens.peek().is_some_and(|token| !token.kind.is(")")) {
            let (at, name, place) = (self.at(), self.name()?, fields.all.len());
            if name.is_empty() || fields.places.insert(name.clone(), place).is_some() {
                return Err(SqlError::new(at, "each field needs a name of its own"));
            }
            fields.folded.entry(name.to_lowercase()).and_modify(|known| *known = None).or_insert(Some(place));
            let kind = self.nested(Self::field_type)?;
            let default = self.takes("DEFAULT").then(|| self.default(&kind)).transpose()?;
            fields.all.push(Field { name, kind, default });
            if !self.takes(",") {
                break;
            }
        }
        Ok(fields)
    }

    fn field_type(&mut self) -> Parsed<FieldType> {
        let at = self.at();
        if let Some(scalar) = self.takes_one_of(&SCALARS) {
            Ok(scalar)
        } else if self.takes("ARRAY") {
            self.require("(")?;
            let items = self.nested(Self::field_type)?;
            self.require(")").map(|()| FieldType::Array(items.into()))
        } else if self.takes("STRUCT") {
            let fields = Some(self.bracketed_fields()?).filter(|fields| !fields.all.is_empty());
            Ok(FieldType::Struct(fields.ok_or_else(|| SqlError::new(at, "a struct needs a field"))?.into()))
        } else {
            let word =
                self.next("a type", |kind| if let Kind::Word(word) = kind { Some(word) } else { None })?;
            let known = SCALARS.iter().take(6).map(|(name, _)| *name).chain(["array", "struct"]);
            Err(SqlError::new(at, format!("unknown type{}", suggest(word, known))))
        }
    }

    fn default(&mut self, kind: &FieldType) -> Parsed<Value<'static>> {
        let (error, sign) = (self.expected(&format!("a value of the type {}", kind.name())), self.takes("-"));
        match (self.primary()?.form, kind, if sign { -1 } else { 1 }) {
            (
                Form::Literal(Some(Value::Int64(whole))),
                FieldType::Bigint | FieldType::Float | FieldType::Datetime,
                sign,
            ) => Ok(Value::Int64(whole * i64::from(sign))),
            (Form::Literal(Some(Value::Double(real))), FieldType::Float, sign) => {
                Ok(Value::Double(real * f64::from(sign)))
            }
            (Form::Literal(Some(value @ Value::Boolean(_))), FieldType::Boolean, 1)
            | (Form::Literal(Some(value @ Value::Text(_))), FieldType::String | FieldType::Bytea, 1) => {
                Ok(value)
            }
            _ => Err(error),
        }
    }
}
