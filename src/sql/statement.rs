//! The grammar of statements.

use super::lexer::{Dialect, Token, TokenKind};
use super::parser::{Parsed, Parser};
use super::{Expression, Fields, Form, SqlError};
use crate::matching::{PathSet, Pattern, parse_patterns};
use crate::model::path;
use crate::setting::suggest;

const MAX_COLUMNS: usize = 1000;
/// The words with which a statement can begin.
pub(super) const VERBS: [&str; 9] =
    ["CREATE", "DROP", "START", "STOP", "SHOW", "DESCRIBE", "DESC", "EXPLAIN", "SELECT"];

/// A parsed statement.
#[derive(Debug, Clone, PartialEq)]
pub enum Statement {
    CreateTrigger(CreateTrigger),
    /// Drops a trigger. `on` is the table, in Cassandra's form of the statement.
    DropTrigger {
        name: String,
        if_exists: bool,
        on: Option<Pattern>,
    },
    StartTrigger(String),
    StopTrigger(String),
    ShowTriggers,
    ShowCreateTrigger(String),
    CreateStream(CreateStream),
    DropStream {
        name: String,
        if_exists: bool,
    },
    DescribeStream(String),
    ExplainStream(String),
    ShowStreams,
    ShowGaps,
    ShowAlerts,
    Select(Select),
}

/// One entry of a `WITH` list.
#[derive(Debug, Clone, PartialEq)]
pub struct WithEntry {
    /// The key's offset in the statement, in bytes.
    pub at: usize,
    pub key: String,
    pub value: String,
}

/// A `CREATE TRIGGER` statement, in IoTDB's form or in Cassandra's.
#[derive(Debug, Clone, PartialEq)]
pub struct CreateTrigger {
    pub name: String,
    pub if_not_exists: bool,
    pub or_replace: bool,
    pub is_before: bool,
    /// Whether the statement has Cassandra's form, `ON keyspace.table`.
    pub is_on_table: bool,
    pub path: PathSet,
    /// The name of a Java class or a script, with its offset in the statement.
    pub executor: Option<(usize, String)>,
    pub attributes: Vec<WithEntry>,
}

/// A `CREATE STREAM` statement.
#[derive(Debug, Clone, PartialEq)]
pub struct CreateStream {
    pub name: String,
    pub if_not_exists: bool,
    pub fields: Fields,
    pub options: Vec<WithEntry>,
}

/// A `SELECT` statement.
#[derive(Debug, Clone, PartialEq)]
pub struct Select {
    /// The columns, each with its heading. An empty list stands for `*`.
    pub columns: Vec<(String, Expression)>,
    pub from: FromClause,
    pub filter: Option<Expression>,
    pub limit: Option<u64>,
}

/// The stream, path or trigger that a `SELECT` reads from.
#[derive(Debug, Clone, PartialEq)]
pub enum FromClause {
    Stream {
        name: String,
        alias: Option<String>,
    },
    Path(Pattern),
    /// The outputs of the trigger with this name.
    Trigger(String),
}

/// Parses one statement, which may end with a semicolon.
pub fn parse_statement(text: &str) -> Parsed<Statement> {
    Parser::whole(text, Dialect::Statement, "the end of the statement", |parser| {
        let statement = parser.statement(text)?;
        parser.takes(";");
        Ok(statement)
    })
}

impl Parser<'_> {
    fn statement(&mut self, text: &str) -> Parsed<Statement> {
        let at = self.at();
        let verb = self.next("a statement, such as SHOW TRIGGERS", |kind| match kind {
            TokenKind::Word(word) => Some(word.to_ascii_uppercase()),
            _ => None,
        })?;
        Ok(match verb.as_str() {
            "CREATE" if self.takes("STREAM") => Statement::CreateStream(self.create_stream()?),
            "CREATE" => Statement::CreateTrigger(self.create_trigger()?),
            "DROP" if self.takes("STREAM") => {
                Statement::DropStream { if_exists: self.condition(&[])?, name: self.name()? }
            }
            "DROP" if self.takes("TRIGGER") => Statement::DropTrigger {
                if_exists: self.condition(&[])?,
                name: self.name()?,
                on: if self.takes("ON") { Some(self.table()?) } else { None },
            },
            "DROP" => return Err(self.expected("TRIGGER or STREAM")),
            "START" => Statement::StartTrigger(self.named("TRIGGER")?),
            "STOP" => Statement::StopTrigger(self.named("TRIGGER")?),
            "SHOW" if self.takes("TRIGGERS") => Statement::ShowTriggers,
            "SHOW" if self.takes("STREAMS") => Statement::ShowStreams,
            "SHOW" if self.takes("GAPS") => Statement::ShowGaps,
            "SHOW" if self.takes("ALERTS") => Statement::ShowAlerts,
            "SHOW" if self.takes("CREATE") => Statement::ShowCreateTrigger(self.named("TRIGGER")?),
            "SHOW" => return Err(self.expected("TRIGGERS, STREAMS, ALERTS, GAPS or CREATE TRIGGER")),
            "DESC" | "DESCRIBE" => Statement::DescribeStream(self.named("STREAM")?),
            "EXPLAIN" => Statement::ExplainStream(self.named("STREAM")?),
            "SELECT" => Statement::Select(self.select(text)?),
            _ => {
                return Err(SqlError::new(
                    at,
                    format!("unknown statement{}", suggest(&verb, VERBS.into_iter())),
                ));
            }
        })
    }

    /// Takes the keyword `kind`, and returns the name after it.
    fn named(&mut self, kind: &str) -> Parsed<String> {
        self.require(kind)?;
        self.name()
    }

    /// Takes an optional `IF EXISTS`, with the words `between` in the middle, and returns whether it was
    /// there.
    fn condition(&mut self, between: &[&str]) -> Parsed<bool> {
        if !self.takes("IF") {
            return Ok(false);
        }
        for word in between {
            self.require(word)?;
        }
        self.require("EXISTS")?;
        Ok(true)
    }

    fn create_trigger(&mut self) -> Parsed<CreateTrigger> {
        let or_replace = self.takes("OR");
        if or_replace {
            self.require("REPLACE")?;
        }
        // STATELESS and STATEFUL are accepted, and make no difference.
        if !self.takes("STATELESS") {
            self.takes("STATEFUL");
        }
        if !self.takes("TRIGGER") {
            return Err(self.expected(if or_replace { "TRIGGER" } else { "TRIGGER or STREAM" }));
        }
        let at = self.at();
        let if_not_exists = self.condition(&["NOT"])?;
        if or_replace && if_not_exists {
            return Err(SqlError::new(at, "OR REPLACE and IF NOT EXISTS contradict each other"));
        }
        let name = self.name()?;
        let (is_before, path, keyword) = match self.takes_one_of(&[("BEFORE", true), ("AFTER", false)]) {
            Some(is_before) => {
                self.require("INSERT")?;
                self.require("ON")?;
                let included = self.path(parse_patterns)?;
                let excluded = if self.takes("EXCLUDE") { self.path(parse_patterns)? } else { Vec::new() };
                (is_before, PathSet { included, excluded }, "AS")
            }
            None if self.takes("ON") => (false, self.table()?.into(), "USING"),
            None => return Err(self.expected(
                "AFTER INSERT ON; a name with other characters than letters, digits and _ takes backquotes",
            )),
        };
        let executor = if self.takes(keyword) {
            let at = self.at();
            Some((at, self.text("a script's name in quotes")?))
        } else {
            None
        };
        if self.takes("USING") {
            return Err(
                self.expected("WITH; there is no jar to fetch, since scripts lie in trigger_root_dir")
            );
        }
        let attributes = if self.takes("WITH") { self.attributes()? } else { Vec::new() };
        Ok(CreateTrigger {
            name,
            if_not_exists,
            or_replace,
            is_before,
            is_on_table: keyword == "USING",
            path,
            executor,
            attributes,
        })
    }

    fn path<T>(&mut self, parse: fn(&str) -> Result<T, path::PathError>) -> Parsed<T> {
        let at = self.at();
        let text = self.next("a path that starts with root", |kind| {
            if let TokenKind::Path(text) = kind { Some(text) } else { None }
        })?;
        parse(text).map_err(|cause| SqlError::new(at, format!("{:.300}", cause.to_string())))
    }

    /// Parses Cassandra's `keyspace.table`, and returns the pattern of the table's series.
    fn table(&mut self) -> Parsed<Pattern> {
        let error = self.expected("keyspace.table, or AFTER INSERT before ON");
        let names = self.separated(".", Self::name).unwrap_or_default();
        let [keyspace, table] = names.as_slice() else { return Err(error) };
        super::cql::table_path(keyspace, table).parse().map_err(|_| error)
    }

    /// Parses the bracketed list after `WITH`. Commas are optional, as in Kuiper.
    fn attributes(&mut self) -> Parsed<Vec<WithEntry>> {
        self.require("(")?;
        let mut attributes = Vec::new();
        while !self.takes(")") {
            let at = self.at();
            let key = self.next("a key or `)`", |kind| match kind {
                TokenKind::Word(word) => Some(word.into()),
                TokenKind::Text(key) | TokenKind::Backquoted(key) => Some(key),
                _ => None,
            })?;
            self.require("=")?;
            let value = self.next("a value in quotes", |kind| match kind {
                TokenKind::Text(text) => Some(text),
                TokenKind::Number(digits) => Some(digits.into()),
                TokenKind::Word(word) if kind.is("true") || kind.is("false") => {
                    Some(word.to_ascii_lowercase())
                }
                _ => None,
            })?;
            attributes.push(WithEntry { at, key, value });
            self.takes(",");
        }
        Ok(attributes)
    }

    fn create_stream(&mut self) -> Parsed<CreateStream> {
        let if_not_exists = self.condition(&["NOT"])?;
        let name = self.name()?;
        let body = |parser: &mut Parser<'_>| {
            let fields = parser.bracketed_fields()?;
            parser.require("WITH")?;
            Ok((fields, parser.attributes()?))
        };
        // Kuiper's command line has the rest in the shell's quotes.
        let (fields, options) = match self.tokens.next_if(|token| matches!(token.kind, TokenKind::Text(_))) {
            Some(Token { at, kind: TokenKind::Text(quoted), .. }) => {
                let moved = |inside: usize| inside + at + 1;
                let parsed = Parser::whole(&quoted, Dialect::Stream, "the closing quote", body);
                let (fields, options) = parsed.map_err(|error| SqlError { at: moved(error.at), ..error })?;
                (
                    fields,
                    options.into_iter().map(|option| WithEntry { at: moved(option.at), ..option }).collect(),
                )
            }
            _ => body(self)?,
        };
        Ok(CreateStream { name, if_not_exists, fields, options })
    }

    /// Takes the `a.` of `SELECT a.*`, if it is there, and returns the `a`.
    fn qualifier_of_star(&mut self) -> Parsed<Option<String>> {
        let mut after_name = self.tokens.clone().skip(1);
        if ![".", "*"].iter().all(|symbol| after_name.next().is_some_and(|token| token.kind.is(symbol))) {
            return Ok(None);
        }
        let qualifier = self.name()?;
        self.require(".")?;
        Ok(Some(qualifier))
    }

    /// Parses the columns of a `SELECT`, each with its heading: its alias, or else its text as written.
    fn columns(&mut self, text: &str) -> Parsed<Vec<(String, Expression)>> {
        let mut columns = Vec::new();
        while columns.is_empty() || self.takes(",") {
            let start = self.at();
            let expression = self.expression()?;
            let written = text.get(start..self.at()).unwrap_or_default().trim().to_owned();
            let heading = if self.takes("AS") {
                self.name()?
            } else if let Form::Name(steps) = &expression.form
                && steps.len() == 1
                && written.starts_with('`')
            {
                steps.concat()
            } else {
                written
            };
            if columns.len() == MAX_COLUMNS {
                return Err(SqlError::new(start, format!("a query has at most {MAX_COLUMNS} columns")));
            }
            if columns.iter().any(|(earlier, _)| *earlier == heading) {
                return Err(SqlError::new(start, "an earlier column has this name; give it another with AS"));
            }
            columns.push((heading, expression));
        }
        Ok(columns)
    }

    /// Whether `TRIGGER` and a name come next. Alone, that word is the name of a stream.
    fn names_a_trigger(&self) -> bool {
        let mut ahead = self.tokens.clone().map(|token| token.kind);
        ahead.next().is_some_and(|word| word.is("TRIGGER"))
            && ahead
                .next()
                .is_some_and(|next| !["AS", "WHERE", "LIMIT", ";"].iter().any(|word| next.is(word)))
    }

    /// Parses the rest of a statement after `SELECT`. `text` is the whole statement.
    fn select(&mut self, text: &str) -> Parsed<Select> {
        let qualifier_at = self.at();
        let qualifier = self.qualifier_of_star()?;
        let columns = if self.takes("*") { Vec::new() } else { self.columns(text)? };
        self.require("FROM")?;
        let names_a_trigger = self.names_a_trigger();
        let from = match self.tokens.peek().map(|token| &token.kind) {
            _ if names_a_trigger => FromClause::Trigger(self.named("TRIGGER")?),
            Some(TokenKind::Path(_)) => FromClause::Path(self.path(str::parse)?),
            _ => FromClause::Stream {
                name: self.name()?,
                alias: if self.takes("AS") { Some(self.name()?) } else { None },
            },
        };
        if let Some(qualifier) = qualifier
            && !matches!(&from, FromClause::Stream { name, alias } if *name == qualifier || alias.as_ref() == Some(&qualifier))
        {
            return Err(SqlError::new(qualifier_at, "expected the stream's name or alias before `.*`"));
        }
        let filter = if self.takes("WHERE") { Some(self.expression()?) } else { None };
        let at = self.at();
        if ["GROUP", "ORDER", "JOIN", "HAVING"].into_iter().any(|word| self.takes(word)) {
            return Err(SqlError::new(
                at,
                "a query only filters rows as they come; a trigger's `window` aggregates",
            ));
        }
        let limit = if self.takes("LIMIT") { Some(self.whole_number()?) } else { None };
        Ok(Select { columns, from, filter, limit })
    }

    pub(super) fn whole_number(&mut self) -> Parsed<u64> {
        self.next("a whole number", |kind| {
            if let TokenKind::Number(digits) = kind { digits.parse().ok() } else { None }
        })
    }
}
