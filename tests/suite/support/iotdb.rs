use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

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
enable_rest_service=true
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
    _config_node: Process,
    _dir: TempDir,
}

pub struct DataNode {
    pub home: PathBuf,
    pub rest_port: u16,
    #[allow(dead_code, reason = "for the benchmarks")]
    pub rpc_port: u16,
    pub process: Process,
}

impl Iotdb {
    /// `settings` override those above. The first DataNode shares the ConfigNode's home.
    pub fn start(data_nodes: usize, settings: &str) -> Self {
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
        let config_node = java(&homes[0].0, "confignode.service.ConfigNode", 256);
        let nodes = homes.into_iter().map(|(home, [rpc_port, .., rest_port])| DataNode {
            process: DataNode::launch(&home),
            home,
            rest_port,
            rpc_port,
        });
        let mut nodes: Vec<_> = nodes.collect();
        nodes.iter_mut().for_each(|node| node.wait_until_running(data_nodes));
        Self { nodes, _config_node: config_node, _dir: dir }
    }

    /// `IOTDB_JARS` points the same tests at another release.
    pub fn class_path() -> String {
        let dir = super::installed("IOTDB_JARS", "iotdb-2.0.1-beta");
        let mut jars: Vec<_> = listed(&dir).iter().map(|jar| jar.display().to_string()).collect();
        jars.sort_by_key(|jar| !jar.contains("/iotdb-server-"));
        jars.join(":")
    }
}

impl DataNode {
    fn launch(home: &Path) -> Process {
        java(home, "db.service.DataNode", 768)
    }

    fn wait_until_running(&mut self, data_nodes: usize) {
        wait_until("IoTDB to start", || {
            self.process.assert_running();
            let reply = self.try_post("v2/query", &json!({ "sql": "show datanodes" }));
            reply.is_ok_and(|reply| reply.to_string().matches("Running").count() == data_nodes)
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
        self.process = Self::launch(&self.home);
        self.wait_until_running(1);
    }

    /// The table of a source that reads this node's home.
    pub fn source(&self) -> String {
        format!("[sources.db]\ntype = 'iotdb_wal'\nhome = '{}'\n", self.home.display())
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

    /// Each column by its name, with the times as `Time`.
    pub fn query(&self, sql: &str) -> Value {
        let reply = self.try_post("v2/query", &json!({ "sql": sql })).unwrap();
        let list = |key: &str| reply[key].as_array().cloned().unwrap_or_default();
        let names = list("expressions").into_iter().chain(list("column_names"));
        let columns = names.map(|name| name.as_str().unwrap().to_owned()).zip(list("values"));
        columns
            .chain(reply["timestamps"].is_array().then(|| ("Time".into(), reply["timestamps"].clone())))
            .collect()
    }

    pub fn try_post(&self, route: &str, body: &Value) -> Result<Value, ureq::Error> {
        let request = http_client().post(format!("http://127.0.0.1:{}/rest/{route}", self.rest_port));
        let request = request.header("Authorization", "Basic cm9vdDpyb290").content_type("application/json");
        let reply = request.send(body.to_string())?.body_mut().read_to_string()?;
        Ok(serde_json::from_str(&reply).unwrap_or(reply.into()))
    }

    /// Tries again only while IoTDB says that it has no region for the write, which it then has not logged.
    #[track_caller]
    pub fn post(&self, route: &str, body: &Value) {
        let mut reply = Value::Null;
        wait_until("a region", || {
            reply = self.try_post(route, body).unwrap();
            reply["code"] != 906 && !reply.to_string().contains("no available")
        });
        assert_eq!(reply["code"], 200, "{reply} for {:.300}", body.to_string());
    }

    #[track_caller]
    pub fn sql(&self, sql: &str) {
        self.post("v2/nonQuery", &json!({ "sql": sql }));
    }

    #[track_caller]
    pub fn table_sql(&self, database: &str, sql: &str) {
        self.post("table/v1/nonQuery", &json!({ "database": database, "sql": sql }));
    }
}

fn java(home: &Path, main_class: &str, mebibytes: u32) -> Process {
    let (mut command, home_text) = (Command::new("java"), home.display());
    command.current_dir(home).args(["-cp", &Iotdb::class_path()]).args(jvm::options(mebibytes));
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
