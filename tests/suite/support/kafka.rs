//! Runs real Kafka brokers, with clients that produce and consume.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use rustix::process::Signal;
use tempfile::TempDir;

use super::{Certificates, Gate, Process, Received, block_on, free_port, jvm, wait_until};

/// A broker tells its clients where to connect, so each gate needs a listener of its own.
const GATES: usize = 12;
const TIMEOUT: Duration = Duration::from_secs(30);
const STARTED: &str = "Kafka Server started";

/// One broker, or a cluster. The first broker's secure listener demands TLS with a client's certificate, and the
/// login `app`, `app-secret`. That login may do anything to a resource that has no ACL.
pub struct Kafka {
    pub port: u16,
    pub secure_port: u16,
    pub certificates: Certificates,
    gates: Mutex<Vec<Gate>>,
    brokers: Vec<Broker>,
}

struct Broker {
    port: u16,
    process: Process,
    dir: TempDir,
}

impl Kafka {
    pub fn shared() -> Arc<Self> {
        static SHARED: Mutex<Weak<Kafka>> = Mutex::new(Weak::new());
        jvm::shared(&SHARED, Self::start)
    }

    pub fn start() -> Self {
        Self::cluster(1)
    }

    /// Every broker has a replica of every partition, and a majority of them must take each write.
    pub fn cluster(size: usize) -> Self {
        let (certificates, secure_port) = (Certificates::make(), free_port());
        let ports = Vec::from_iter((0..size).map(|_| (free_port(), free_port())));
        let voters = (1..).zip(&ports).map(|(id, (_, controller))| format!("{id}@127.0.0.1:{controller}"));
        let (voters, majority) = (Vec::from_iter(voters).join(","), size / 2 + 1);
        let gated = Vec::from_iter((0..GATES).map(|_| free_port()).map(|port| (port, Gate::to(port))));
        let each = |entry: &dyn Fn(&(u16, Gate)) -> String| {
            String::from_iter(
                gated.iter().enumerate().map(|(number, one)| format!(",G{number}:{}", entry(one))),
            )
        };
        let keys = ["server.key", "server.pem"]
            .map(|name| std::fs::read_to_string(certificates.path(name)).unwrap());
        let launch_broker = |(id, &(port, controller)): (usize, &(u16, u16))| {
            let open = format!("PLAINTEXT://127.0.0.1:{port}");
            let (mut listeners, mut advertised) = (open.clone(), open);
            if id == 1 {
                let secure = format!(",SECURE://127.0.0.1:{secure_port}");
                listeners.extend([secure.clone(), each(&|(port, _)| format!("//127.0.0.1:{port}"))]);
                advertised.extend([secure, each(&|(_, gate)| format!("//127.0.0.1:{}", gate.port))]);
            }
            let properties = format!(
                "process.roles=broker,controller\nnode.id={id}\ncontroller.quorum.voters={voters}
controller.listener.names=CONTROLLER\nlog.dirs=data
listeners={listeners},CONTROLLER://127.0.0.1:{controller}\nadvertised.listeners={advertised}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SECURE:SASL_SSL{}
num.network.threads=1\nnum.io.threads=2\noffsets.topic.replication.factor={size}\noffsets.topic.num.partitions=1
default.replication.factor={size}\nmin.insync.replicas={majority}\ntransaction.state.log.replication.factor={size}
transaction.state.log.min.isr={majority}\ntransaction.state.log.num.partitions=1
transaction.abort.timed.out.transaction.cleanup.interval.ms=1000
group.initial.rebalance.delay.ms=0\ngroup.min.session.timeout.ms=1000\nlog.cleaner.dedupe.buffer.size=2097152
broker.session.timeout.ms=3000\nbroker.heartbeat.interval.ms=500
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
allow.everyone.if.no.acl.found=true\nsuper.users=User:ANONYMOUS
ssl.keystore.type=PEM\nssl.keystore.location=keys.pem\nssl.truststore.type=PEM\nssl.truststore.location={}
listener.name.secure.ssl.client.auth=required\nsasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256
listener.name.secure.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required user_app=\"app-secret\";
listener.name.secure.scram-sha-256.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;\n",
                each(&|_| "PLAINTEXT".into()),
                certificates.path("ca.pem"),
            );
            let dir = tempfile::tempdir().unwrap();
            std::fs::write(dir.path().join("keys.pem"), keys.concat()).unwrap();
            std::fs::write(dir.path().join("server.properties"), properties).unwrap();
            let format = "kafka.tools.StorageTool format -t MkU3OEVBNTcwNTJENDM2Qk -c server.properties \
                          --add-scram SCRAM-SHA-256=[name=app,password=app-secret]";
            let formatted = java(&dir, format).output().unwrap();
            assert!(formatted.status.success(), "{formatted:?}");
            Broker { port, process: launch(&dir), dir }
        };
        // A broker is ready only once a majority runs, so all are launched first.
        let mut brokers = Vec::from_iter((1..).zip(&ports).map(launch_broker));
        for broker in &mut brokers {
            broker.process.wait_for_log(STARTED);
        }
        let gates = Mutex::new(gated.into_iter().map(|(_, gate)| gate).collect());
        Self { port: brokers[0].port, secure_port, certificates, gates, brokers }
    }

    pub fn restart(&mut self, signal: Signal) {
        self.restart_broker(0, signal);
    }

    pub fn restart_broker(&mut self, number: usize, signal: Signal) {
        let broker = &mut self.brokers[number];
        broker.process.end(signal);
        broker.process = launch(&broker.dir);
        broker.process.wait_for_log(STARTED);
    }

    fn addresses(&self) -> Vec<String> {
        self.brokers.iter().map(|broker| format!("127.0.0.1:{}", broker.port)).collect()
    }

    pub fn gate(&self) -> Gate {
        self.gates.lock().pop().expect("raise GATES")
    }

    pub fn config(&self) -> ClientConfig {
        ClientConfig::from_iter([("bootstrap.servers".into(), self.addresses().join(","))])
    }

    /// A name that no other test has.
    pub fn name() -> String {
        static TAKEN: AtomicUsize = AtomicUsize::new(0);
        format!("t{}", TAKEN.fetch_add(1, Relaxed))
    }

    pub fn topic(&self, partitions: i32) -> String {
        let name = Self::name();
        self.create(&name, partitions);
        name
    }

    pub fn create(&self, name: &str, partitions: i32) {
        self.create_with(name, partitions, &[]);
    }

    pub fn create_with(&self, name: &str, partitions: i32, settings: &[(&str, &str)]) {
        let (admin, mut topic) = (self.admin(), NewTopic::new(name, partitions, TopicReplication::Fixed(-1)));
        topic.config = settings.into();
        block_on(admin.create_topics([&topic], &AdminOptions::new())).unwrap().remove(0).unwrap();
        let has_leader = |partition| admin.inner().fetch_watermarks(name, partition, TIMEOUT).is_ok();
        wait_until("a topic's leaders", || (0..partitions).all(has_leader));
    }

    pub fn delete(&self, topics: &[&str]) {
        block_on(self.admin().delete_topics(topics, &AdminOptions::new())).unwrap();
    }

    #[allow(dead_code, reason = "for the benchmarks")]
    pub fn count(&self, topic: &str, partitions: i32) -> i64 {
        let admin = self.admin();
        (0..partitions)
            .map(|partition| admin.inner().fetch_watermarks(topic, partition, TIMEOUT).unwrap().1)
            .sum()
    }

    pub fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.config().create().unwrap()
    }

    /// The keys that a source's and a sink's table share.
    pub fn at(port: u16) -> String {
        format!("type = 'kafka'\nbrokers = ['127.0.0.1:{port}']\n")
    }

    /// The body of a sink's table.
    pub fn sink(&self, topic: &str) -> String {
        format!("{}topic = '{topic}'\n", Self::at(self.port))
    }

    /// The table of the source `hub`, whose group has the topic's name.
    pub fn source(&self, topic: &str, more: &str) -> String {
        let brokers = self.addresses();
        format!(
            "[sources.hub]\ntype = 'kafka'\nbrokers = {brokers:?}\ntopics = ['{topic}']\ngroup = '{topic}'\n{more}\n"
        )
    }

    pub fn kcat(&self, topic: &str, arguments: &str) -> Command {
        let mut command = Command::new("kcat");
        command
            .args(["-q", "-b", &format!("127.0.0.1:{}", self.port), "-t", topic])
            .args(arguments.split(' '));
        command
    }

    /// One record a line.
    pub fn produce(&self, topic: &str, partition: i32, lines: &str) {
        let mut kcat = self.kcat(topic, &format!("-P -p {partition}")).stdin(Stdio::piped()).spawn().unwrap();
        kcat.stdin.take().unwrap().write_all(lines.as_bytes()).unwrap();
        assert!(kcat.wait().unwrap().success());
    }

    /// All that the topic has, a line each in kcat's `format`.
    pub fn records(&self, topic: &str, format: &str) -> Vec<String> {
        let output = self.kcat(topic, "-C -e -f").arg(format!("{format}\n")).output().unwrap();
        String::from_utf8(output.stdout).unwrap().lines().map(String::from).collect()
    }

    pub fn follow(&self, topic: &str) -> (Received, Process) {
        let received = Received::default();
        let shared = received.clone();
        (
            received,
            Process::start_reading(&mut self.kcat(topic, "-C -u -o beginning"), move |line| {
                shared.push(line.as_bytes());
            }),
        )
    }

    /// Sets the offset of the first partition for the group that has the topic's name, which must have no members.
    pub fn reset_offset(&self, topic: &str, offset: i64) {
        let client: BaseConsumer = self.config().set("group.id", topic).create().unwrap();
        let mut offsets = TopicPartitionList::new();
        offsets.add_partition_offset(topic, 0, Offset::Offset(offset)).unwrap();
        client.commit(&offsets, rdkafka::consumer::CommitMode::Sync).unwrap();
    }

    /// Gives the committed offsets of the group that has the topic's name, with -1 for none.
    pub fn offsets(&self, topic: &str, partitions: i32) -> impl Fn() -> Vec<i64> + Send + use<> {
        let (client, topic): (BaseConsumer, _) =
            (self.config().set("group.id", topic).create().unwrap(), topic.to_owned());
        move || {
            let mut all = TopicPartitionList::new();
            all.add_partition_range(&topic, 0, partitions - 1);
            // The group's coordinator moves when a broker ends or returns.
            let mut committed = None;
            wait_until("the group's offsets", || {
                committed = client.committed_offsets(all.clone(), TIMEOUT).ok();
                committed.is_some()
            });
            let committed = committed.unwrap();
            let offsets = committed.elements().into_iter().map(|one| one.offset());
            offsets.map(|offset| if let Offset::Offset(offset) = offset { offset } else { -1 }).collect()
        }
    }
}

fn java(dir: &TempDir, arguments: &str) -> Command {
    let mut command = Command::new("java");
    command.current_dir(dir).arg("-cp").arg(super::installed("KAFKA_JARS", "kafka-4.4.0").join("*"));
    command.args(jvm::options(256)).args(arguments.split_whitespace());
    command
}

fn launch(dir: &TempDir) -> Process {
    Process::start(&mut java(dir, "kafka.Kafka server.properties"))
}
