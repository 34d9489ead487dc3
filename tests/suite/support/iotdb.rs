//! Runs a real IoTDB, and writes to it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::iotdb_client::IotdbSession;
use super::{Process, free_port, http_client, jvm, listed, wait_until};

/// Small files and buffers, so that a small workload rolls files and splits entries.
const SETTINGS: &str = "
cn_internal_address=127.0.0.1
dn_internal_address=127.0.0.1
dn_rpc_address=127.0.0.1
config_node_consensus_protocol_class=org.apache.iotdb.consensus.simple.SimpleConsensus
schema_region_consensus_protocol_class=org.apache.iotdb.consensus.simple.SimpleConsensus
dn_join_cluster_retry_interval_ms=500
data_region_group_extension_policy=CUSTOM
default_data_region_group_num_per_database=1
wal_mode=SYNC
wal_buffer_size_in_byte=196608
wal_file_size_threshold_in_byte=65536
";
const PORTS: [&str; 6] = [
    "dn_rpc_port",
    "dn_internal_port",
    "dn_mpp_data_exchange_port",
    "dn_schema_region_consensus_port",
    "dn_data_region_consensus_port",
    "rest_service_port",
];
const LOGBACK: &str = r#"<configuration>
<appender name="err" class="ch.qos.logback.core.ConsoleAppender"><target>System.err</target>
<encoder><pattern>%p %c{0} %m%n%ex{3}</pattern></encoder></appender>
<root level="warn"><appender-ref ref="err"/></root></configuration>"#;

/// A ConfigNode and its DataNodes.
pub struct Iotdb {
    pub nodes: Vec<DataNode>,
    pub config_node: Process,
    _dir: TempDir,
}

pub struct DataNode {
    pub home: PathBuf,
    pub rest_port: u16,
    pub rpc_port: u16,
    pub process: Process,
    class_path: String,
}

impl Iotdb {
    /// `settings` override those above. The first DataNode shares the ConfigNode's home.
    /// `IOTDB_JARS` points the same tests at another release.
    pub fn start(data_nodes: usize, settings: &str) -> Self {
        Self::launch(&class_path("IOTDB_JARS", "iotdb-2.0.12"), data_nodes, settings)
    }

    /// One DataNode of the release that has the REST and MQTT services among its jars.
    pub fn with_rest(settings: &str) -> Self {
        let iotdb =
            Self::launch(&Self::class_path_with_rest(), 1, &format!("enable_rest_service=true\n{settings}"));
        wait_until("the REST service", || iotdb.nodes[0].try_query("show version").is_ok());
        iotdb
    }

    pub fn class_path_with_rest() -> String {
        class_path("IOTDB_REST_JARS", "iotdb-2.0.1-beta")
    }

    fn launch(class_path: &str, data_nodes: usize, settings: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let (seed, consensus) = (free_port(), free_port());
        let homes = (0..data_nodes).map(|number| {
            let (home, ports) = (dir.path().join(number.to_string()), PORTS.map(|_| free_port()));
            let own: Vec<_> = PORTS.iter().zip(ports).map(|(key, port)| format!("{key}={port}\n")).collect();
            let properties = format!(
                "{SETTINGS}{}cn_internal_port={seed}\ncn_consensus_port={consensus}\n\
                 cn_seed_config_node=127.0.0.1:{seed}\ndn_seed_config_node=127.0.0.1:{seed}\n{settings}\n",
                own.concat()
            );
            fs::create_dir_all(home.join("conf")).unwrap();
            fs::write(home.join("conf/iotdb-system.properties"), properties).unwrap();
            fs::write(home.join("conf/logback.xml"), LOGBACK).unwrap();
            (home, ports)
        });
        let homes: Vec<_> = homes.collect();
        let config_node = java(class_path, &homes[0].0, "confignode.service.ConfigNode", 256);
        let nodes = homes.into_iter().map(|(home, [rpc_port, .., rest_port])| DataNode {
            process: DataNode::launch(class_path, &home),
            class_path: class_path.into(),
            home,
            rest_port,
            rpc_port,
        });
        let mut nodes: Vec<_> = nodes.collect();
        for node in &mut nodes {
            node.wait_until_running(data_nodes);
        }
        Self { nodes, config_node, _dir: dir }
    }
}

fn class_path(variable: &str, name: &str) -> String {
    let dir = super::installed(variable, name);
    let mut jars: Vec<_> = listed(&dir).iter().map(|jar| jar.display().to_string()).collect();
    jars.sort_by_key(|jar| !jar.contains("/iotdb-server-"));
    jars.join(":")
}

impl DataNode {
    fn launch(class_path: &str, home: &Path) -> Process {
        java(class_path, home, "db.service.DataNode", 768)
    }

    fn wait_until_running(&mut self, data_nodes: usize) {
        wait_until("IoTDB to start", || {
            self.process.assert_running();
            let page = self.session().and_then(|mut session| session.execute("show datanodes"));
            page.is_ok_and(|page| String::from_utf8_lossy(&page).matches("Running").count() == data_nodes)
        });
    }

    pub fn restart(&mut self, signal: Signal) {
        self.stop(signal);
        self.start_again();
    }

    pub fn stop(&mut self, signal: Signal) {
        self.process.end(signal);
    }

    pub fn start_again(&mut self) {
        self.start_again_among(1);
    }

    /// Starts the node, and waits until so many DataNodes run.
    pub fn start_again_among(&mut self, data_nodes: usize) {
        self.process = Self::launch(&self.class_path, &self.home);
        self.wait_until_running(data_nodes);
    }

    /// The table of a source that reads this node's home.
    pub fn source(&self) -> String {
        format!("[sources.db]\ntype = 'iotdb_wal'\nhome = '{}'\n", self.home.display())
    }

    /// The same with the administrator's login.
    pub fn healing_source(&self) -> String {
        self.source() + "username = 'root'\npassword = 'root'\n"
    }

    /// The body of a sink's table for the native port.
    pub fn native_sink_at(port: u16) -> String {
        format!("type = 'iotdb'\naddress = '127.0.0.1:{port}'\nusername = 'root'\npassword = 'root'\n")
    }

    /// Returns the paths of the files below the data folder whose names end so.
    pub fn data_files(&self, ending: &str) -> Vec<PathBuf> {
        let mut found = Vec::new();
        let mut folders = vec![self.home.join("data/datanode/data")];
        while let Some(folder) = folders.pop() {
            for path in fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
                if path.to_string_lossy().ends_with(ending) { found.push(path) } else { folders.push(path) }
            }
        }
        found.sort();
        found
    }

    /// Makes a TsFile to load, by running an insert into `root.<database>` and then dropping that database.
    pub fn make_tsfile(&self, database: &str, insert: &str, file: &Path) {
        self.sql(insert);
        let is_its_own = |path: &PathBuf| path.to_string_lossy().contains(&format!("/root.{database}/"));
        let mut own = None;
        wait_until("a sealed file", || {
            // A replica can get the insert after a first flush.
            self.sql("flush");
            own = self.data_files(".tsfile.resource").into_iter().find(is_its_own);
            own.is_some()
        });
        fs::copy(own.unwrap().with_extension(""), file).unwrap();
        self.sql(&format!("delete database root.{database}"));
        wait_until("its files to go", || !self.data_files(".tsfile").iter().any(is_its_own));
    }

    /// The body of a sink's table.
    pub fn sink(&self) -> String {
        Self::sink_at(self.rest_port)
    }

    pub fn sink_at(port: u16) -> String {
        format!(
            "type = 'iotdb'\nendpoint = 'http://127.0.0.1:{port}'\nusername = 'root'\npassword = 'root'\n"
        )
    }

    /// Asks the REST service. Returns each column by its name, with the times as `Time`.
    pub fn query(&self, sql: &str) -> Value {
        let reply = self.try_query(sql).unwrap();
        let list = |key: &str| reply[key].as_array().cloned().unwrap_or_default();
        let names = list("expressions").into_iter().chain(list("column_names"));
        let columns = names.map(|name| name.as_str().unwrap().to_owned()).zip(list("values"));
        columns
            .chain(reply["timestamps"].is_array().then(|| ("Time".into(), reply["timestamps"].clone())))
            .collect()
    }

    fn try_query(&self, sql: &str) -> Result<Value, ureq::Error> {
        let request = http_client().post(format!("http://127.0.0.1:{}/rest/v2/query", self.rest_port));
        let request = request.header("Authorization", "Basic cm9vdDpyb290").content_type("application/json");
        let reply = request.send(json!({ "sql": sql }).to_string())?.body_mut().read_to_string()?;
        Ok(serde_json::from_str(&reply).unwrap_or(reply.into()))
    }

    pub fn session(&self) -> io::Result<IotdbSession> {
        IotdbSession::open(self.rpc_port, None)
    }

    #[track_caller]
    pub fn insert(&self, tablet: &Value) {
        until_there_is_a_region(&tablet["device"].to_string(), || self.session()?.insert(tablet));
    }

    #[track_caller]
    pub fn sql(&self, sql: &str) {
        until_there_is_a_region(sql, || self.session()?.execute(sql).map(drop));
    }

    #[track_caller]
    pub fn table_sql(&self, database: &str, sql: &str) {
        until_there_is_a_region(sql, || {
            IotdbSession::open(self.rpc_port, Some(database))?.execute(sql).map(drop)
        });
    }
}

/// Tries again only while IoTDB says that it has no region for the write, which it then has not logged.
#[track_caller]
fn until_there_is_a_region(what: &str, write: impl Fn() -> io::Result<()>) {
    let mut outcome = Ok(());
    wait_until("a region", || {
        outcome = write().map_err(|error| error.to_string());
        !outcome.as_ref().is_err_and(|said| said.starts_with("906:") || said.contains("no available"))
    });
    assert_eq!(outcome, Ok(()), "{what:.300}");
}

fn java(class_path: &str, home: &Path, main_class: &str, mebibytes: u32) -> Process {
    let (mut command, home_text) = (Command::new("java"), home.display());
    command.current_dir(home).args(["-cp", class_path]).args(jvm::options(mebibytes));
    command.arg(format!("-XX:MaxDirectMemorySize={mebibytes}m"));
    let packages = ["util.concurrent", "lang", "util", "nio", "io", "net"];
    command.args(packages.map(|package| format!("--add-opens=java.base/java.{package}=ALL-UNNAMED")));
    for part in ["CONFIGNODE", "IOTDB", "TSFILE"] {
        command.args([format!("-D{part}_HOME={home_text}"), format!("-D{part}_CONF={home_text}/conf")]);
    }
    command.args([
        "-Dfile.encoding=UTF-8",
        "-Dsun.jnu.encoding=UTF-8",
        "-Dlogback.configurationFile=conf/logback.xml",
    ]);
    Process::start(command.arg(format!("org.apache.iotdb.{main_class}")).arg("-s"))
}
