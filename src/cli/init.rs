//! `afterwrite init`: writes a first configuration for an IoTDB.

use std::collections::BTreeMap;
use std::fs::OpenOptions;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, ensure};

use super::{BadUsage, DEFAULT_CONFIG};
use crate::config::Config;
use crate::model::path;
use crate::net::iotdb::{sql_name, sql_node};

#[derive(clap::Args)]
pub struct Arguments {
    /// IoTDB's folder, which has conf and data in it
    home: PathBuf,
    /// Post the points to this URL. Without it they are printed
    #[arg(long, value_name = "URL")]
    endpoint: Option<String>,
    /// Or mirror them, with deletes, into another IoTDB at this host and native port
    #[arg(long, value_name = "ADDRESS", conflicts_with = "endpoint")]
    mirror: Option<String>,
    /// The login at that IoTDB. Its password is read from MIRROR_PASSWORD
    #[arg(long, value_name = "NAME", default_value = "root", requires = "mirror")]
    mirror_username: String,
    /// A login at this IoTDB, with which gaps heal and its past can be sent. Its password is read from IOTDB_PASSWORD
    #[arg(long, value_name = "NAME")]
    username: Option<String>,
    /// The series to forward
    #[arg(long, default_value = "root.**")]
    path: String,
    /// For the journal and the state [default: afterwrite-data beside the file]
    #[arg(long, value_name = "FOLDER")]
    data_dir: Option<PathBuf>,
    /// The file to write, which must be new, or - for stdout
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_CONFIG)]
    output: PathBuf,
}

pub fn init(arguments: Arguments) -> anyhow::Result<()> {
    let text = arguments.configuration()?;
    let output = &arguments.output;
    let is_printed = output.as_os_str() == "-";
    ensure!(
        is_printed || !output.exists(),
        "{} exists already; edit it, or name another file with --output",
        output.display()
    );
    // The passwords are needed only once the file is run.
    let passwords =
        BTreeMap::from(["IOTDB_PASSWORD", "MIRROR_PASSWORD"].map(|name| (name.into(), "unset".into())));
    let config = Config::parse(output, &text, &passwords).map_err(|error| blame_option(error.to_string()))?;
    for (name, source) in &config.sources {
        let source = source.prepare_as(name).map_err(|invalid| {
            // The advice to set `dirs` is for a file, and `init` has no such option.
            BadUsage(invalid.problem.split(", or set `dirs`").next().unwrap_or_default().into())
        })?;
        for advice in source.advice() {
            writeln!(io::stderr(), "warning: {advice}")?;
        }
    }
    for note in arguments.notes(&config) {
        writeln!(io::stderr(), "{note}")?;
    }
    if is_printed {
        return Ok(io::stdout().write_all(text.as_bytes())?);
    }
    // An endpoint's query can hold a secret.
    let mode = if arguments.endpoint.is_some_and(|url| url.contains(['?', '@'])) { 0o600 } else { 0o666 };
    let file = OpenOptions::new().write(true).create_new(true).mode(mode).open(output);
    let name = output.display();
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .with_context(|| format!("cannot write {name}"))?;
    let option =
        if output.as_os_str() == DEFAULT_CONFIG { String::new() } else { format!(" --config {name}") };
    Ok(writeln!(
        io::stdout(),
        "{name} is written. Try it with `afterwrite check --connect{option}`. Start with: afterwrite run{option}"
    )?)
}

impl Arguments {
    /// Returns the text of the configuration file.
    fn configuration(&self) -> anyhow::Result<String> {
        let data_dir = self.data_dir.as_deref().map_or(Ok(quoted("afterwrite-data")), quoted_path)?;
        let home = quoted_path(&self.home)?;
        let path = quoted(&self.path);
        let mut source = String::new();
        if let Some(username) = &self.username {
            source = format!("username = {}\npassword = \"${{IOTDB_PASSWORD}}\"\n", quoted(username));
        }
        let mut trigger = "";
        let sink = match (&self.endpoint, &self.mirror) {
            (Some(url), _) => format!("type = \"http\"\nendpoint = {}", quoted(url)),
            (None, Some(address)) => {
                if self.username.is_some() {
                    source += "start = \"history\"\n";
                }
                trigger = "on = [\"insert\", \"delete\"]\n";
                format!(
                    "type = \"iotdb\"\naddress = {}\nusername = {}\npassword = \"${{MIRROR_PASSWORD}}\"
# This is another database, so its writes do not come back through the source.\nfeeds = []",
                    quoted(address),
                    quoted(&self.mirror_username)
                )
            }
            (None, None) => "type = \"stdout\"".into(),
        };
        Ok(format!(
            "# Changes to this file take effect within seconds. `afterwrite check` tries them first.
data_dir = {data_dir}

[forward]
# A queue that falls behind sends up to so many points at once.
max_batch_size = 10000


[sources.iotdb]
type = \"iotdb_wal\"
home = {home}
{source}
[triggers.forward]
path = {path}
sinks = [\"out\"]
{trigger}
[sinks.out]
{sink}
"
        ))
    }

    /// Says which variables the file needs, and which grants its logins do.
    fn notes(&self, config: &Config) -> Vec<String> {
        let first_node =
            config.triggers.values().find_map(|trigger| trigger.selector.path.fixed_nodes().first().copied());
        let top = first_node.map_or("root".into(), |node| format!("root.{}", sql_node(&path::quote(node))));
        let grants = |user: &str, variable: &str, of_tree: &str, of_tables: &str| {
            let mut note = format!("Set {variable} to the password of {user}.");
            if user != "root" {
                note += &format!(
                    " That user needs this grant:
  GRANT {of_tree} ON {top}.** TO USER {};
Only if you use tables, also run this after SET SQL_DIALECT=table:
  GRANT {of_tables} ON ANY TO USER {};",
                    sql_node(&path::quote(user)),
                    sql_name(user)
                );
            }
            note
        };
        let mut notes = vec![match &self.username {
            Some(user) => grants(user, "IOTDB_PASSWORD", "READ_DATA, READ_SCHEMA", "SELECT"),
            None => "Without --username, what IoTDB writes and flushes while afterwrite is stopped is not forwarded.".into(),
        }];
        if self.mirror.is_some() {
            let of_tree = "WRITE_DATA, WRITE_SCHEMA";
            notes.push(grants(
                &self.mirror_username,
                "MIRROR_PASSWORD",
                of_tree,
                "CREATE, ALTER, INSERT, DELETE, SELECT",
            ));
            if self.mirror_username != "root" {
                notes.push(
                    "Create the tree model's databases at the mirror, or grant that user SYSTEM (MANAGE_DATABASE in older releases)."
                        .into(),
                );
            }
        }
        notes
    }
}

/// Rewords an error to name the option that gave the bad value, since the file is not written yet.
fn blame_option(error: String) -> BadUsage {
    let options = [
        ("sinks.out.endpoint: ", "--endpoint"),
        ("sinks.out.address: ", "--mirror"),
        ("triggers.forward.path: ", "--path"),
    ];
    let blamed =
        options.iter().find_map(|(key, option)| Some(format!("{option}: {}", error.split_once(key)?.1)));
    BadUsage(blamed.unwrap_or(error))
}

/// Quotes a text for TOML, and escapes `${` so that it is not read back as a variable.
fn quoted(text: &str) -> String {
    toml::Value::from(text.replace("${", "$${")).to_string()
}

fn quoted_path(path: &Path) -> anyhow::Result<String> {
    Ok(quoted(absolute(path)?.to_str().with_context(|| format!("{} is not UTF-8", path.display()))?))
}
