//! The interactive prompt of `afterwrite sql`, with history and completion.

use std::io::{self, Write};
use std::path::PathBuf;

use reqwest::StatusCode;
use rustyline::completion::Completer;
use rustyline::error::ReadlineError;
use rustyline::highlight::Highlighter;
use rustyline::hint::Hinter;
use rustyline::history::FileHistory;
use rustyline::validate::Validator;
use rustyline::{CompletionType, Config, Context, Editor, Helper};

use super::client::{ApiClient, Refused};
use super::{print, sql};
use crate::control::wire::Reply;
use crate::model::path;
use crate::sql::{is_finished, masked, split_statements};

const HELP: &str = "\
CREATE TRIGGER name AFTER INSERT ON root.path [AS 'script.js'] WITH ('sinks' = 'hook', 'where' = 'value > 1');
START TRIGGER name;  STOP TRIGGER name;  DROP TRIGGER name;  SHOW TRIGGERS;
CREATE OR REPLACE TRIGGER name ...;  SHOW CREATE TRIGGER name;
CREATE STREAM name (field type, ...) WITH (DATASOURCE = \"topic\");
DESCRIBE STREAM name;  EXPLAIN STREAM name;  DROP STREAM name;  SHOW STREAMS;
SELECT * FROM stream [WHERE ...] [LIMIT n];  SELECT * FROM root.path.**;
SELECT * FROM TRIGGER name;  SHOW ALERTS;  SHOW GAPS;
Tab completes, Ctrl-C ends a query, and `quit` or Ctrl-D leaves.";
/// The words that Tab completes, separated by whitespace.
const KEYWORDS: &str = "AFTER AND ARRAY AS BEFORE BETWEEN BIGINT BOOLEAN BYTEA CONF_KEY CREATE DATASOURCE DATETIME DELIMITER DESCRIBE DROP \
    EXCLUDE EXISTS EXPLAIN FLOAT FORMAT FROM IF INSERT KEY LIKE LIMIT NOT ON OR REPLACE SCHEMA_FILE SELECT SHOW START STOP STREAM \
    STRICT_VALIDATION STRING STRUCT TIMESTAMP TIMESTAMP_FORMAT TRIGGER WHERE WITH";

/// The names of triggers and of streams that Tab completes, quoted as they must be typed.
#[derive(Default)]
struct Names {
    triggers: Vec<String>,
    streams: Vec<String>,
}

impl Completer for Names {
    type Candidate = String;

    fn complete(&self, line: &str, at: usize, _: &Context<'_>) -> rustyline::Result<(usize, Vec<String>)> {
        let typed = line.get(..at).unwrap_or_default();
        let before =
            typed.trim_end_matches(|c: char| c.is_alphanumeric() || matches!(c, '_' | '-' | ':' | '`'));
        let word = typed.get(before.len()..).unwrap_or_default();
        let previous = before.split_whitespace().next_back().unwrap_or_default().to_uppercase();
        let names = |names: &[String]| {
            names
                .iter()
                .filter(|name| name.trim_start_matches('`').starts_with(word.trim_start_matches('`')))
                .cloned()
                .collect()
        };
        let fitting = match previous.as_str() {
            "TRIGGER" => names(&self.triggers),
            "STREAM" | "FROM" => names(&self.streams),
            _ => {
                let all = if previous == "SHOW" { "ALERTS GAPS STREAMS TRIGGERS" } else { KEYWORDS };
                let keywords =
                    all.split_whitespace().filter(|keyword| keyword.starts_with(&word.to_uppercase()));
                keywords.map(|keyword| format!("{keyword} ")).collect()
            }
        };
        Ok((before.len(), fitting))
    }
}

impl Hinter for Names {
    type Hint = String;
}

impl Highlighter for Names {}
impl Validator for Names {}
impl Helper for Names {}

/// Fetches the names to complete. Names that the caller may not see are not offered.
async fn names(client: &ApiClient) -> anyhow::Result<Names> {
    let triggers = listed_names(client, "SHOW TRIGGERS").await?;
    let streams = listed_names(client, "SHOW STREAMS").await?;
    Ok(Names { triggers, streams })
}

/// Runs a `SHOW` statement, and returns the names in its rows. Returns none if the caller may not see them.
async fn listed_names(client: &ApiClient, statement: &str) -> anyhow::Result<Vec<String>> {
    let answer = match sql::ask(client, statement).await {
        Ok(answer) => answer,
        Err(error) => {
            let is_forbidden = matches!(error.downcast_ref(), Some(Refused(_, StatusCode::FORBIDDEN)));
            return if is_forbidden { Ok(Vec::new()) } else { Err(error) };
        }
    };
    let Reply { rows, .. } = answer.whole().await?;
    let names = rows.iter().filter_map(|row| row.get("name")?.as_str());
    Ok(names.map(|name| path::quote(name).into_owned()).collect())
}

/// Adds typed or pasted text to `input`, and removes and returns the statements that are now complete.
fn take_statements(input: &mut String, typed: &str) -> Vec<String> {
    let text = std::mem::take(input) + typed;
    let (mut ended, rest) = split_statements(&text);
    if !rest.is_empty() && is_finished(rest, typed.trim().is_empty()) {
        ended.push(rest.trim());
    } else {
        input.push_str(rest.trim_start());
    }
    ended.into_iter().map(String::from).collect()
}

/// Returns the path of the history file, after creating its folder. `None` if that is not possible.
fn history_file() -> Option<PathBuf> {
    let home = || Some(std::env::home_dir()?.join(".local/state"));
    let folder = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).or_else(home)?.join("afterwrite");
    std::fs::create_dir_all(&folder).ok()?;
    Some(folder.join("history"))
}

/// Reads and runs statements until the user leaves.
pub(super) async fn run(client: &ApiClient) -> anyhow::Result<()> {
    let settings = Config::builder().completion_type(CompletionType::List).max_history_size(1000)?.build();
    let mut editor = Editor::<Names, FileHistory>::with_config(settings)?;
    let history = history_file();
    editor.set_helper(Some(names(client).await?));
    if let Some(file) = &history {
        // The file may not exist yet.
        let _ = editor.load_history(file);
    }
    writeln!(io::stdout(), "Connected to {}. Type `help`, or a statement that ends with `;`.", client.url)?;
    let mut input = String::new();
    loop {
        let typed = match editor.readline(if input.is_empty() { "afterwrite> " } else { "         -> " }) {
            Ok(typed) => typed + "\n",
            Err(ReadlineError::Eof) => return Ok(()),
            Err(ReadlineError::Interrupted) => {
                input.clear();
                continue;
            }
            Err(cause) => return Err(cause.into()),
        };
        match typed.trim().trim_end_matches(';').to_lowercase().as_str() {
            "quit" | "exit" if input.is_empty() => return Ok(()),
            "help" | "?" if input.is_empty() => writeln!(io::stdout(), "{HELP}")?,
            _ => {
                for statement in take_statements(&mut input, &typed) {
                    editor.add_history_entry(masked(&statement))?;
                    if let Some(file) = &history {
                        // The file may be read-only.
                        let _ = editor.append_history(file);
                    }
                    tokio::select! {
                        outcome = sql::run(client, &statement) => if let Err(error) = outcome {
                            writeln!(io::stderr(), "error: {}", print::harmless(&format!("{error:#}")))?;
                        },
                        _ = tokio::signal::ctrl_c() => writeln!(io::stdout())?,
                    }
                    editor.set_helper(Some(names(client).await.unwrap_or_default()));
                }
            }
        }
    }
}
