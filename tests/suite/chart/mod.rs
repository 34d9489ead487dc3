//! The Helm chart, with the values that the manual prints. No pod runs.

mod cluster;

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::manual::{blocks, page};
use crate::support::*;
use cluster::{Cluster, tool};

const EXTRAS: &str = "--set serviceMonitor.enabled=true,prometheusRule.enabled=true,dashboard.enabled=true";

#[test]
fn values_that_cannot_work_are_refused() {
    for (setting, expected) in [
        ("mode=sidecar", "statefulSet"),
        ("sidecar.writableFolder=cdc_raw", "sidecar.dataVolume"),
        ("standalone.replica=2", "replica"),
        ("mode=workers", "needs a Kafka source with a state_topic"),
        ("mode=workers,config=sources.hub.type = 'kafka'", "sources.hub needs a state_topic"),
        (
            "mode=workers,workers.scaler.enabled=true,config=sources.hub.state_topic = 's'",
            "set workers.scaler.metadata.bootstrapServers",
        ),
        ("config=[sinks", "config is not valid TOML"),
        ("terminationGracePeriodSeconds=8", "must be above shutdown_timeout"),
    ] {
        let output = tool("helm")
            .arg("template")
            .arg(project("charts/afterwrite"))
            .args(["--set", setting])
            .output()
            .unwrap();
        assert!(!output.status.success() && said(&output).contains(expected), "{}", said(&output));
    }
}

#[test]
fn the_pod_has_time_for_shutdown_timeout() {
    for (setting, seconds) in [
        ("config=", 30),
        ("config=shutdown_timeout = '1m 30s'", 112),
        ("config=shutdown_timeout = '2500ms'", 25),
        ("terminationGracePeriodSeconds=45", 45),
        ("mode=sidecar,sidecar.statefulSet=db,sidecar.podLabels.app=db", 128),
    ] {
        let mut helm = tool("helm");
        let objects =
            printed(helm.arg("template").arg(project("charts/afterwrite")).args(["--set", setting]));
        assert!(objects.contains(&format!("terminationGracePeriodSeconds: {seconds}\n")), "{setting}");
    }
}

#[test]
fn the_release_s_rules_notice_a_replica_that_is_no_target() {
    let mut helm = tool("helm");
    helm.args(["template", "workers"]).arg(project("charts/afterwrite")).args(EXTRAS.split(' '));
    let objects = printed(helm.args(["--set", "standalone.replicas=2", "--namespace", "plant"]));
    let object = objects.split("\n---").find(|object| object.contains("kind: PrometheusRule")).unwrap();
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("rules.yaml"), object.split_once("\nspec:").unwrap().1).unwrap();
    fs::write(dir.path().join("cases.yaml"), page("tests/monitoring/chart.test.yaml")).unwrap();
    printed(Command::new("promtool").args(["test", "rules"]).arg(dir.path().join("cases.yaml")));
}

#[test]
fn all_uses_are_accepted_and_their_configurations_are_valid() {
    let (cluster, manual) = (Cluster::start(), page("docs/guides/kubernetes.md"));
    for kind in ["ServiceMonitor", "PrometheusRule"] {
        cluster.add_kind("monitoring.coreos.com", "v1", kind);
    }
    cluster.add_kind("keda.sh", "v1alpha1", "ScaledObject");
    let [sidecar, standalone, workers] = Vec::from_iter(blocks(&manual, "yaml"))[..] else {
        panic!("three examples")
    };
    let install = |name: &str, values: &str| {
        cluster.write("values.yaml", values);
        cluster.run("helm lint --strict $CHART --values values.yaml");
        cluster.run(&format!("helm install {name} $CHART --values values.yaml {EXTRAS}"))
    };

    cluster.create(&database());
    let notes = install("cdc", sidecar);
    let patch = notes.lines().find(|line| line.contains("patch statefulset")).unwrap();
    // Twice, as after an upgrade.
    cluster.run(&[patch, patch].join("\n"));
    let pod = admitted_pod(&cluster, "iotdb");
    let [ours] = &pod["initContainers"].as_array().unwrap()[..] else { panic!("{pod}") };
    assert_eq!((&ours["restartPolicy"], &pod["containers"][0]["name"]), (&json!("Always"), &json!("iotdb")));
    assert_eq!(pod["terminationGracePeriodSeconds"], 300, "the database's longer period is kept");
    let log = json!({ "name": "data", "mountPath": "/iotdb/data", "readOnly": true });
    assert!(ours["volumeMounts"].as_array().unwrap().contains(&log));
    assert_checks(&cluster.get("configmap cdc-afterwrite"), ours);
    // The patch outlasts a change of the file, so it must fit any.
    assert_checks(&json!({ "data": { "afterwrite.toml": "" } }), ours);
    assert_eq!(cluster.get("service cdc-afterwrite")["spec"]["selector"], json!({ "app": "iotdb" }));

    install("workers", standalone);
    let ours = &admitted_pod(&cluster, "workers-afterwrite")["containers"][0];
    let instance = json!({ "name": "AFTERWRITE__INSTANCE_ID", "value": "$(POD_NAME).default" });
    assert!(ours["env"].as_array().unwrap().contains(&instance), "{ours}");
    assert_checks(&cluster.get("configmap workers-afterwrite"), ours);
    assert_eq!(cluster.get("prometheusrule workers-afterwrite")["spec"]["groups"][0]["name"], "afterwrite");
    assert_eq!(
        cluster.get("servicemonitor workers-afterwrite")["spec"]["endpoints"][0]["port"],
        cluster.get("service workers-afterwrite")["spec"]["ports"][0]["name"]
    );

    install("fleet", workers);
    let pod = cluster.get("deployment fleet-afterwrite")["spec"]["template"]["spec"].take();
    cluster
        .create(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "fleet" }, "spec": pod }));
    assert!(!pod.to_string().contains("INSTANCE_ID") && pod.to_string().contains("emptyDir"), "{pod}");
    assert_checks(&cluster.get("configmap fleet-afterwrite"), &pod["containers"][0]);
    assert_eq!(cluster.get("poddisruptionbudget fleet-afterwrite")["spec"]["maxUnavailable"], 1);
    assert_eq!(
        cluster.get("scaledobject fleet-afterwrite")["spec"]["triggers"][0]["metadata"],
        json!({
            "bootstrapServers": "kafka:9092",
            "consumerGroup": "afterwrite-hub",
            "lagThreshold": "100000",
            "excludePersistentLag": "true",
        })
    );
}

fn database() -> Value {
    let security = json!({
        "runAsNonRoot": true,
        "allowPrivilegeEscalation": false,
        "capabilities": { "drop": ["ALL"] },
        "seccompProfile": { "type": "RuntimeDefault" },
    });
    let container = json!({ "name": "iotdb", "image": "iotdb", "securityContext": security });
    let claim =
        json!({ "accessModes": ["ReadWriteOnce"], "resources": { "requests": { "storage": "1Gi" } } });
    let pod = json!({ "containers": [container], "terminationGracePeriodSeconds": 300 });
    json!({
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": { "name": "iotdb" },
        "spec": {
            "selector": { "matchLabels": { "app": "iotdb" } },
            "template": { "metadata": { "labels": { "app": "iotdb" } }, "spec": pod },
            "volumeClaimTemplates": [{ "metadata": { "name": "data" }, "spec": claim }],
        },
    })
}

/// Makes the first pod as a controller would, since a StatefulSet's own template is checked less.
fn admitted_pod(cluster: &Cluster, set: &str) -> Value {
    let mut spec = cluster.get(&format!("statefulset {set}"))["spec"]["template"]["spec"].take();
    let claim = json!({ "name": "data", "persistentVolumeClaim": { "claimName": "data" } });
    spec["volumes"].as_array_mut().unwrap().push(claim);
    cluster.create(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": format!("{set}-0") }, "spec": spec }));
    spec
}

/// With the container's variables, and its files in a folder of their own.
fn assert_checks(files: &Value, container: &Value) {
    let (dir, mut check) = (tempfile::tempdir().unwrap(), afterwrite());
    for (name, text) in files["data"].as_object().unwrap() {
        fs::write(dir.path().join(name), text.as_str().unwrap()).unwrap();
    }
    for variable in container["env"].as_array().unwrap() {
        let value =
            variable["value"].as_str().unwrap_or("0123456789abcdefghij").replace("$(POD_NAME)", "pod-0");
        check.env(
            variable["name"].as_str().unwrap(),
            value.replace("/etc/afterwrite", dir.path().to_str().unwrap()),
        );
    }
    assert!(printed(check.arg("check")).contains("is valid"));
}
