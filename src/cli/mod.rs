//! The commands. Results go to stdout and logs to stderr.

mod check;
mod demo;
mod init;
mod logging;
mod reload;
mod remote;
mod run;
mod sample;
mod signals;
mod suggest;
mod tail;
mod test;
mod user;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::config::{Config, ConfigError, schema};
use crate::setting::FileRecorder;
use crate::store::VERIFYING_THREAD;
use crate::trigger::{SCRIPT_PROCESS_COMMAND, serve_scripts};

/// The configuration that `init` writes and the other commands read, unless they are given another.
const DEFAULT_CONFIG: &str = "afterwrite.toml";

/// Triggers that run after the write, outside the database.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Run a simulated plant, with no server: live points, a window, an alert and the status page
    Demo(demo::Arguments),
    /// Write a first configuration for an IoTDB
    Init(init::Arguments),
    /// Forward points as the configuration says, until SIGTERM or Ctrl-C
    Run(run::Arguments),
    /// Check a configuration without running it
    Check(check::Arguments),
    /// Run test cases against the streams and triggers, on a simulated clock. Nothing is contacted
    Test(test::Arguments),
    /// Listen to a topic filter, or read samples, and print a CREATE STREAM that fits the messages
    Suggest(suggest::Arguments),
    /// Print the points in an IoTDB WAL folder, one JSON object a line
    Tail(tail::Arguments),
    /// Say whether all is well with a running afterwrite, and exit with 1 if not
    Status(remote::status::Arguments),
    /// Follow the points of a path through a running afterwrite, one line for each step
    Trace(remote::trace::Arguments),
    /// Run statements on a running afterwrite, or open a prompt
    #[command(visible_alias = "query")]
    Sql(remote::sql::Arguments),
    /// List, show, resend or drop the records that were refused
    DeadLetters(remote::dead_letters::Arguments),
    /// Send a trigger's past from the journal again
    Replay(remote::replay::Arguments),
    /// Send a trigger the past that the database holds
    Backfill(remote::backfill::Arguments),
    /// Print a user's table for the configuration, with a hashed password or a new token
    User(user::Arguments),
    /// Exit with 0 if afterwrite answers on this machine, for a container's health check
    Health(remote::health::Arguments),
    /// Print the JSON Schema of the configuration, for an editor
    Schema,
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    #[command(name = SCRIPT_PROCESS_COMMAND, hide = true)]
    ScriptProcess,
}

#[derive(clap::Args)]
struct ConfigFile {
    /// The TOML file with sources, triggers and sinks
    #[arg(short, long, value_name = "FILE", env = "AFTERWRITE_CONFIG", default_value = DEFAULT_CONFIG)]
    config: PathBuf,
}

impl ConfigFile {
    fn load(&self) -> anyhow::Result<Config> {
        if self.config.as_os_str() == DEFAULT_CONFIG && !self.config.exists() {
            let advice = "name the file with --config, or write one with `afterwrite init`";
            return Err(BadUsage(format!("there is no {DEFAULT_CONFIG} in this folder; {advice}")).into());
        }
        Ok(Config::load(&self.config, &FileRecorder::default())?)
    }
}

/// An error for a command line that asks for something that cannot be done. The exit code is 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct BadUsage(String);

/// Runs the command line. The code is 0 for success, 1 for a failure, and 2 for bad usage or configuration.
pub fn main() -> ExitCode {
    exit_on_panic();
    allow_many_open_files();
    let result = match Command::parse() {
        Command::Demo(arguments) => on_one_thread(demo::demo(arguments)),
        Command::Init(arguments) => init::init(arguments),
        Command::Run(arguments) => on_one_thread(run::run(arguments)),
        Command::Check(arguments) => on_one_thread(check::check(arguments)),
        Command::Test(arguments) => test::test(arguments),
        Command::Suggest(arguments) => on_one_thread(suggest::suggest(arguments)),
        Command::Tail(arguments) => tail::tail(arguments),
        Command::Status(arguments) => on_one_thread(remote::status::status(arguments)),
        Command::Trace(arguments) => on_one_thread(remote::trace::trace(arguments)),
        Command::Sql(arguments) => on_one_thread(remote::sql::sql(arguments)),
        Command::DeadLetters(arguments) => on_one_thread(remote::dead_letters::dead_letters(arguments)),
        Command::Replay(arguments) => on_one_thread(remote::replay::replay(arguments)),
        Command::Backfill(arguments) => on_one_thread(remote::backfill::backfill(arguments)),
        Command::User(arguments) => user::user(arguments),
        Command::Health(arguments) => on_one_thread(remote::health::health(arguments)),
        Command::Schema => writeln!(io::stdout(), "{:#}", schema()).map_err(Into::into),
        Command::Completions { shell } => print_completions(shell),
        Command::ScriptProcess => serve_scripts().map_err(Into::into),
    };
    let Err(error) = result else {
        logging::flush();
        return ExitCode::SUCCESS;
    };
    let has_no_reader =
        error.downcast_ref::<io::Error>().is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe);
    if !has_no_reader && !error.is::<remote::status::NeedsAttention>() {
        logging::fatal(&error);
    }
    logging::flush();
    ExitCode::from(if error.is::<ConfigError>() || error.is::<BadUsage>() { 2 } else { 1 })
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    // The script is buffered, because the generator panics when it writes to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "afterwrite", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

/// Runs a command on a single-threaded runtime. That thread serves only the network, since reading, syncing,
/// matching and sending have threads of their own.
fn on_one_thread(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(command);
    // The runtime is leaked: dropping it would wait forever for a write to a blocked stdout, and a source's
    // thread may still be using one of its timers.
    std::mem::forget(runtime);
    result
}

/// Makes a panic end the process, which must not go on looking healthy after it has lost a thread. The thread
/// that verifies the state file is exempt.
fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if std::thread::current().name() != Some(VERIFYING_THREAD) {
            report(panic);
            std::process::exit(101);
        }
    }));
}

/// Raises the limit on open files to its maximum. Each file of a WAL backlog is held open, and there can be
/// thousands of those and of connections.
fn allow_many_open_files() {
    let limit = getrlimit(Resource::Nofile).maximum;
    // If this fails, the limit stays as it was.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit });
}
