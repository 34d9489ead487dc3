//! A Kubernetes API server with no nodes, and the clients for it.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

pub fn tool(name: &str) -> Command {
    Command::new(installed("KUBERNETES_TOOLS", "kubernetes/bin").join(name))
}

pub struct Cluster {
    _servers: [Process; 2],
    dir: TempDir,
}

impl Cluster {
    /// Starts a cluster, which refuses a pod that is not `restricted`.
    pub fn start() -> Self {
        let (dir, [store, peer, port]) = (tempfile::tempdir().unwrap(), [0; 3].map(|_| free_port()));
        let [store, peer] = [store, peer].map(|port| format!("http://127.0.0.1:{port}"));
        let start = |name, options: String| {
            Process::start(tool(name).current_dir(&dir).args(options.split_whitespace()))
        };
        printed(Command::new("openssl").current_dir(&dir).args(["genrsa", "-out", "sa.key", "2048"]));
        fs::write(dir.path().join("tokens.csv"), "test,admin,1,system:masters").unwrap();
        let etcd = format!(
            "--listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls={peer}
            --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"
        );
        let server = format!(
            "--etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}
            --endpoint-reconciler-type=none --cert-dir=certs --token-auth-file=tokens.csv --authorization-mode=RBAC
            --service-account-issuer=test --service-account-key-file=sa.key --service-account-signing-key-file=sa.key
            --service-cluster-ip-range=10.96.0.0/24 --disable-admission-plugins=ServiceAccount"
        );
        let cluster = Self { _servers: [start("etcd", etcd), start("kube-apiserver", server)], dir };
        let server = json!({ "server": format!("https://127.0.0.1:{port}"), "certificate-authority": "certs/apiserver.crt" });
        let access = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{ "name": "test", "cluster": server }],
            "users": [{ "name": "test", "user": { "token": "test" } }],
            "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "test" } }],
        });
        cluster.write("kubeconfig", &access.to_string());
        let restrict = "kubectl get --raw /readyz && kubectl label namespace default pod-security.kubernetes.io/enforce=restricted";
        wait_until("the API server", || cluster.shell(restrict).output().unwrap().status.success());
        cluster
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.dir.path().join(name), text).unwrap();
    }

    /// With `helm` and `kubectl` for this cluster, and the chart at `$CHART`.
    fn shell(&self, script: &str) -> Command {
        let (mut bash, tools) = (Command::new("bash"), installed("KUBERNETES_TOOLS", "kubernetes/bin"));
        bash.args(["-ec", script]).current_dir(&self.dir).env_clear().env("HOME", self.dir.path());
        bash.env("PATH", format!("{}:/usr/bin:/bin", tools.display()))
            .env("CHART", project("charts/afterwrite"));
        bash.env("KUBECONFIG", self.dir.path().join("kubeconfig"));
        bash
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        printed(&mut self.shell(script))
    }

    #[track_caller]
    pub fn get(&self, object: &str) -> Value {
        serde_json::from_str(&self.run(&format!("kubectl get {object} --output json"))).unwrap()
    }

    #[track_caller]
    pub fn create(&self, object: &Value) {
        self.write("object.json", &object.to_string());
        self.run("kubectl create --filename object.json");
    }

    /// Adds a stand-in for one of an operator's kinds, which takes any `spec`.
    pub fn add_kind(&self, group: &str, version: &str, kind: &str) {
        let plural = format!("{}s", kind.to_lowercase());
        let name = format!("{plural}.{group}");
        let schema =
            json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
        self.create(&json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": { "name": name },
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": { "kind": kind, "plural": plural },
                "versions": [{ "name": version, "served": true, "storage": true, "schema": schema }],
            },
        }));
        wait_until(&name, || self.shell(&format!("kubectl get {name}")).output().unwrap().status.success());
    }
}
