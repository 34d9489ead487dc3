//! `afterwrite sql` and `afterwrite query`

use std::io::{self, IsTerminal, Write};

use anyhow::anyhow;

use super::client::{Answer, Client, Connection, Refused};
use super::{print, prompt};
use crate::control::wire::{Line, Problem, Reply, SqlRequest};
use crate::sql::{SqlError, is_finished, masked, split_statements};

/// Above what one statement may have.
const MAX_PENDING_LEN: usize = 300 << 10;

#[derive(clap::Args)]
pub struct Arguments {
    /// What to run. Without it, statements come from stdin, or from a prompt on a terminal
    statement: Vec<String>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn sql(arguments: Arguments) -> anyhow::Result<()> {
    let client = arguments.connection.client()?;
    let text = match arguments.statement.as_slice() {
        [] if io::stdin().is_terminal() => return prompt::run(&client).await,
        [] => io::read_to_string(io::stdin())?,
        words => words.join(" "),
    };
    let mut input = Input::default();
    let statements = Vec::from_iter(text.lines().flat_map(|line| input.add(line)));
    for statement in statements.into_iter().chain(input.take_rest()) {
        run(&client, &statement).await?;
    }
    Ok(())
}

/// Gathers lines into statements.
#[derive(Default)]
pub(super) struct Input {
    pending: String,
}

impl Input {
    /// Returns the statements that this line ends.
    pub fn add(&mut self, line: &str) -> Vec<String> {
        let text = format!("{}{line}\n", self.pending);
        let (ended, rest) = split_statements(&text);
        let mut ended = Vec::from_iter(ended.into_iter().map(String::from));
        self.pending = rest.trim_start().into();
        if self.pending.len() > MAX_PENDING_LEN || is_finished(rest, line.trim().is_empty()) {
            ended.extend(self.take_rest());
        }
        ended
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    pub fn take_rest(&mut self) -> Option<String> {
        Some(std::mem::take(&mut self.pending).trim().to_owned()).filter(|rest| !rest.is_empty())
    }
}

pub(super) async fn ask(client: &Client, statement: &str) -> anyhow::Result<Answer> {
    client.post("sql", &SqlRequest { sql: statement.into() }).await
}

pub(super) async fn run(client: &Client, statement: &str) -> anyhow::Result<()> {
    let answer = ask(client, statement).await.map_err(|error| match error.downcast_ref() {
        Some(Refused(Problem { error, at: Some(at) }, _)) => {
            anyhow!(SqlError::new(*at, error).show_in(&masked(statement)))
        }
        _ => error,
    })?;
    if answer.has_lines() {
        return follow(client, answer).await;
    }
    let reply: Reply = answer.whole().await?;
    if client.prints_json {
        return print::json(&reply);
    }
    reply.warnings.iter().try_for_each(|warning| print::warning(warning))?;
    match reply.message {
        Some(message) => writeln!(io::stdout(), "{}", print::harmless(&message))?,
        None => print::table(&reply.columns, &reply.rows)?,
    }
    Ok(())
}

async fn follow(client: &Client, mut answer: Answer) -> anyhow::Result<()> {
    loop {
        let line = answer.line().await?;
        match &line {
            _ if client.prints_json => print::json(&line)?,
            Line::Columns(_) => writeln!(io::stderr(), "Watching. Ctrl-C ends the query.")?,
            Line::Row(row) => writeln!(io::stdout(), "{}", row.get())?,
            Line::Missed(count) => print::warning(&format!(
                "the query is too slow, and has missed {count} points or messages here"
            ))?,
            _ => {}
        }
        if matches!(line, Line::Done(_)) {
            return Ok(());
        }
    }
}
