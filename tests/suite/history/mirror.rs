//! The `iotdb` sink on the native port.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use super::*;
use crate::live_iotdb::Workload;
use crate::support::*;

const MIRRORS: &str = "on = ['insert', 'delete']\nbatch_size = 1000";

fn sink_at(port: u16) -> String {
    DataNode::native_sink_at(port) + "feeds = []\n"
}

/// Returns the types, the alignment and the tables' columns. Attributes are not mirrored.
fn schema(node: &DataNode) -> Vec<Value> {
    let series = node.select("show timeseries").rows.into_iter().map(|row| json!([row[0], row[3]]));
    let devices = node.select("show devices").rows.into_iter().map(|row| json!([row[0], row[1]]));
    let mut schema =
        Vec::from_iter(series.chain(devices).filter(|row| !row[0].as_str().unwrap().starts_with("root.__")));
    for table in node.tables() {
        let columns = node.table_select(&format!("describe {table}")).rows;
        let tags = Vec::from_iter(columns.iter().filter(|column| column[2] == "TAG"));
        schema.push(json!([table, tags]));
        schema.extend(
            columns.iter().filter(|column| column[2] == "FIELD").map(|column| json!([table, column])),
        );
    }
    schema.sort_by_key(Value::to_string);
    schema
}

#[test]
fn a_database_with_history_is_mirrored_over_a_link_that_is_cut_while_it_takes_writes_and_deletes() {
    let (plant, central) = (Iotdb::start(1, ""), Iotdb::start(1, ""));
    let (plant, central) = (&plant.nodes[0], &central.nodes[0]);
    Workload::create_schema(plant);
    let mut workload = Workload::new(1_767_225_600_000);
    for _ in 0..4 {
        workload.round(plant);
    }
    plant.table_sql(
        "site",
        "insert into meters(time, region, unit, volts) values (1, 'null', 'it''s', 1), (1, null, 'it''s', 2)",
    );
    plant.sql("flush");

    let gate = Gate::to(central.rpc_port);
    let source = plant.healing_source() + "start = 'history'\nmax_query_rate = 5000";
    let mut sidecar = Sidecar::new(&Sidecar::route(&source, &sink_at(gate.port), MIRRORS)).started();
    let mut rng = fastrand::Rng::with_seed(setting("SEED", 1) as u64);
    for round in 0..setting("ROUNDS", 12) {
        workload.round(plant);
        let before = 1_767_225_600_000 + rng.i64(0..1500 * (round as i64 + 4));
        let after = before + 200;
        match round % 6 {
            0 => plant.sql(&format!("delete from root.plant.** where time >= {before} and time < {after}")),
            1 => plant
                .table_sql("site", &format!("delete from meters where region = 'north' and time < {before}")),
            2 => {
                plant
                    .table_sql("site", &format!("delete from meters where unit is null and time > {before}"));
            }
            3 => plant.table_sql("site", "delete from meters where region is null and unit = 'it''s'"),
            4 => plant.sql(&format!("delete from root.fleet.`truck-7`.* where time < {before}")),
            _ => plant.table_sql(
                "site",
                &format!("delete from meters where time >= {before} and time <= {}", after + 1400),
            ),
        }
        plant.sql(&format!("insert into root.plant.line(time, level) values ({before}, {round}.5)"));
        if rng.bool() {
            gate.go_down();
        } else {
            gate.come_up();
        }
        if round == 5 {
            sidecar.kill();
            sidecar.start();
        }
        // The pause lets the next cut hit a request.
        std::thread::sleep(Duration::from_millis(rng.u64(..700)));
    }
    gate.come_up();
    sidecar.wait_for_metric("backfills", 0);
    sidecar.wait_for_metric("lag_bytes", 0);
    wait_for_same_points(|| central.stored_points(), &plant.stored_points());
    assert_eq!(schema(central), schema(plant));
    let literal_null = "select volts from site.meters where region = 'null'";
    assert_eq!(central.table_select(literal_null).rows, [[1.0]]);
    assert_eq!(sidecar.metric("dead_letters"), 0.0);
}

#[test]
fn only_a_refused_point_is_dead_lettered_and_a_server_in_trouble_costs_none() {
    let iotdb = Iotdb::start(1, "");
    let (node, broker) = (&iotdb.nodes[0], Mosquitto::start());
    node.sql("create timeseries root.ks.d.count with datatype=INT32");
    node.sql("create aligned timeseries root.ks.aligned(a DOUBLE)");
    node.sql("insert into root.other.d(time, s) values (1, 1)");
    node.table_sql("", "create database site");
    node.table_sql("site", "create table meters (region string tag, volts double field)");
    let source = broker.source("in", "") + "store = 'db'\n";
    let mut sidecar =
        Sidecar::new(&format!("{source}[sinks.db]\n{}", DataNode::native_sink_at(node.rpc_port))).started();
    let publish = |points: Value| {
        Publisher::connect(broker.port).unwrap().publish(&[("in".to_owned(), points.to_string())]).unwrap();
    };
    let at = |device: &str, measurement: &str, timestamp: i64, value: Value| json!({ "device": device, "measurement": measurement, "timestamp": timestamp, "value": value });

    node.sql("set system to readonly");
    publish(json!([
        at("root.ks.d", "count", 2, json!(20)),
        at("root.ks.d", "count", 3, json!("many")),
        at("root.ks.d", "count", 1, json!(10)),
        at("root.ks.d", "count", 1, json!(11)),
        at("root.ks.aligned", "b", 1, json!(0.5)),
        at("root.site.meters.north", "volts", 1, json!(230)),
        at("root.site.fresh.a.b", "v", 1, json!(true)),
    ]));
    sidecar.wait_for_log("is read-only");
    assert_eq!(sidecar.metric("dead_letters"), 0.0);
    node.sql("set system to running");
    sidecar.wait_for_metric("points_delivered_total", 6);
    let mut expected = vec![
        point("root.ks.aligned", "b", 1, 0.5),
        point("root.ks.d", "count", 1, 11),
        point("root.ks.d", "count", 2, 20),
        point("root.other.d", "s", 1, 1.0),
        point("root.site.fresh.a.b", "v", 1, true),
        point("root.site.meters.north", "volts", 1, 230.0),
    ];
    assert_eq!(node.stored_points(), expected);
    assert_eq!(node.tables(), ["site.fresh", "site.meters"]);
    assert_eq!(sidecar.metric("dead_letters"), 1.0);
    assert!(sidecar.fails(&["dead-letters", "resend", "--all"]).contains("507"));

    let delete = |device: &str, measurement: &str| {
        json!({
            "device": device, "measurement": measurement, "timestamp": 1, "value": null, "op": "delete", "precision": "ms",
            "range": { "from": 1, "to": 1 },
        })
    };
    publish(json!([
        delete("root.ks.d", "count"),
        delete("root.site.meters.north", "*"),
        delete("root.none.d", "s")
    ]));
    expected.retain(|point| point.value != "11" && point.measurement != "volts");
    wait_for_same_points(|| node.stored_points(), &expected);
    sidecar.wait_for_metric("points_delivered_total", 9);
}

#[test]
fn a_delete_that_is_wider_than_its_trigger_leaves_the_rest_of_the_mirror_alone() {
    let (plant, central) = (Iotdb::start(1, ""), Iotdb::start(1, "timestamp_precision=us"));
    let (plant, central) = (&plant.nodes[0], &central.nodes[0]);
    for node in [plant, central] {
        node.table_sql("", "create database site");
        node.table_sql("site", "create table t (line string tag, v int32 field)");
    }
    write(central, "root.ks.theirs", 1000..1001);
    central.table_sql("site", "insert into t(time, line, v) values (1000, 'theirs', 1)");
    // With a namesake in the tree model, only a point's layout says that it is a table's.
    central.sql("create database root.site");
    let theirs = central.stored_points();
    let of_tables = format!(
        "{MIRRORS}\n[triggers.tables]\npath = 'root.site.t.ours'\nwhere = 'value > 0'\nsinks = ['out']\n{MIRRORS}"
    );
    let config = Sidecar::route(&plant.source(), &sink_at(central.rpc_port), &of_tables);
    let _sidecar = Sidecar::new(&config.replace("path = 'root'", "path = 'root.ks.ours'")).started();
    write(plant, "root.ks.ours", 1..2);
    plant.table_sql("site", "insert into t(time, line, v) values (1, 'ours', 1)");
    let ours = [point("root.ks.ours", "s", 1000, 1), point("root.site.t.ours", "v", 1000, 1)];
    wait_until("our points", || ours.iter().all(|point| central.stored_points().contains(point)));
    plant.sql("delete from root.ks.** where time <= 1");
    plant.table_sql("site", "delete from t where time <= 1");
    wait_for_same_points(|| central.stored_points(), &theirs);
}

/// Relays one call after another from clients with TLS to a port without it. Returns its own port.
fn relay_with_tls(certificates: &Certificates, server: u16) -> u16 {
    fn relay_frame(from: &mut impl Read, to: &mut impl Write) -> std::io::Result<()> {
        let mut len = [0; 4];
        from.read_exact(&mut len)?;
        let mut message = vec![0; u32::from_be_bytes(len) as usize];
        from.read_exact(&mut message)?;
        to.write_all(&[&len, &message[..]].concat())
    }
    let (listener, acceptor) = (TcpListener::bind("127.0.0.1:0").unwrap(), certificates.acceptor());
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten().filter_map(|stream| acceptor.accept(stream).ok()) {
            let mut server = TcpStream::connect(("127.0.0.1", server)).unwrap();
            while relay_frame(&mut client, &mut server)
                .and_then(|()| relay_frame(&mut server, &mut client))
                .is_ok()
            {}
        }
    });
    port
}

#[test]
fn a_wrong_port_login_or_tls_setting_is_named_and_a_loop_is_refused() {
    let iotdb = Iotdb::start(1, "");
    let (node, certificates, web) = (&iotdb.nodes[0], Certificates::make(), Receiver::start());
    let secure = relay_with_tls(&certificates, node.rpc_port);
    let check = |sink: &str| {
        said(&Sidecar::new(&Sidecar::route(&node.source(), sink, "")).output(&["check", "--connect"]))
    };
    for (sink, expected) in [
        (sink_at(secure) + &certificates.client_settings(), "sink out: reached"),
        (sink_at(secure) + "tls = true", "certificate verify failed"),
        (sink_at(secure), "`tls` agrees with enable_thrift_ssl"),
        (sink_at(web.port) + "timeout = '1s'", "check that this is IoTDB's dn_rpc_port"),
        (
            sink_at(node.rpc_port).replace("password = 'root'", "password = 'wrong'"),
            "(check `username` and `password`)",
        ),
        (sink_at(node.rpc_port).replace("address", "adress"), "not `adress`"),
        (DataNode::native_sink_at(node.rpc_port), "feeds"),
    ] {
        let said = check(&sink);
        assert!(said.contains(expected), "{sink}: {said}");
    }
}

#[test]
fn a_wrong_password_of_the_source_is_reported_before_a_gap_needs_it() {
    let iotdb = Iotdb::start(1, "");
    let source = iotdb.nodes[0].source() + "username = 'root'\npassword = 'wrong'\n";
    let mut sidecar = Sidecar::new(&Sidecar::route(&source, "type = 'stdout'", "")).started();
    sidecar.wait_for_log("the source's login does not work");
    assert!(sidecar.fails(&["status"]).contains("code 801"));
}

#[test]
fn single_rows_of_several_devices_keep_every_type() {
    let (iotdb, broker) = (Iotdb::start(1, ""), Mosquitto::start());
    let node = &iotdb.nodes[0];
    let source = broker.source("in", "") + "store = 'db'\n";
    let sink = DataNode::native_sink_at(node.rpc_port);
    let sidecar = Sidecar::new(&format!("forward.queue_number = 1\n{source}[sinks.db]\n{sink}")).started();
    let types =
        ["BOOLEAN", "INT32", "INT64", "FLOAT", "DOUBLE", "TEXT", "STRING", "BLOB", "TIMESTAMP", "DATE"];
    let values = json!([true, -1, i64::MIN, 0.5, 0.1, "温", "", "0xcafe", 7, "2026-01-31"]);
    let row = |device: &str| {
        let names = types.map(|name| format!("of_{name}"));
        json!({ "device": device, "timestamp": 1, "measurements": names, "datatypes": types, "values": values })
    };
    // A lone row goes as a tablet, and two go as records.
    broker.publish("in", &row("root.ks.lone").to_string());
    sidecar.wait_for_metric("points_delivered_total", types.len());
    broker.publish("in", &json!([row("root.ks.a"), row("root.ks.b")]).to_string());
    sidecar.wait_for_metric("points_delivered_total", 3 * types.len());
    let stored = node.stored_points();
    let of = |device: &str| {
        Vec::from_iter(
            stored
                .iter()
                .filter(|point| point.device == device)
                .map(|point| (&point.measurement, &point.value)),
        )
    };
    assert_eq!(of("root.ks.lone").len(), types.len());
    assert_eq!([of("root.ks.a"), of("root.ks.b")], [of("root.ks.lone"), of("root.ks.lone")]);
}
