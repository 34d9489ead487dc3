//! The lexer and the parser. Nothing here does I/O, or knows what a name means.

pub mod cql;
mod expression;
mod fields;
mod lexer;
mod parser;
mod statement;
#[cfg(test)]
mod tests;
mod typing;

pub use expression::{Arithmetic, Comparison, Expression, Form, parse_expression};
pub use fields::{FieldType, Fields, parse_fields};
pub use statement::{Attribute, CreateStream, CreateTrigger, Select, Statement, Watched, parse_statement};
pub use typing::{is_finished, masked, split_statements};

/// A fault at a place in the text.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SqlError {
    /// In bytes.
    pub at: usize,
    pub problem: String,
}

impl SqlError {
    pub fn new(at: usize, problem: impl Into<String>) -> Self {
        Self { at, problem: problem.into() }
    }

    /// The problem with its column, then the line that has it, and a caret.
    pub fn show_in(&self, text: &str) -> String {
        const CONTEXT: usize = 60;
        let (before, after) = text.split_at_checked(self.at).unwrap_or((text, ""));
        let line = match before.matches('\n').count() {
            0 if !after.trim_end().contains('\n') => String::new(),
            earlier => format!("line {}, ", earlier + 1),
        };
        let before = before.rsplit('\n').next().unwrap_or_default().replace('\t', " ");
        let column = before.chars().count();
        let before: String = before.chars().skip(column.saturating_sub(CONTEXT)).collect();
        let after = after.lines().next().unwrap_or_default();
        let indent = " ".repeat(column.min(CONTEXT));
        format!("{line}column {}: {}\n    {before}{after:.CONTEXT$}\n    {indent}^", column + 1, self.problem)
    }
}
