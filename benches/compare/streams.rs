//! A stream in each format, from MQTT to HTTP. The same readings are sent in each.

use std::collections::HashSet;
use std::io::Write;

use prost::encoding::{bytes, double, string, uint32, uint64};

use crate::mqtt::{BATCH_SIZE, FILTER, LIKE_THE_PEERS, measure, servers};
use crate::peers::{Job, Peer};
use crate::report::{Report, Row, Run, Target};
use crate::support::{Point, Sidecar};

const NAMES: [&str; 5] = ["temperature", "humidity", "pressure", "voltage", "power"];
const BY_TOPIC: &str = "key = 'topic(2)'";
const SCRIPT: &str = "const NAMES = ['temperature', 'humidity', 'pressure', 'voltage', 'power'];
function decode(bytes) {
  const view = new DataView(bytes.buffer);
  return Object.fromEntries(NAMES.map((name, number) => [name, view.getFloat64(8 * number, true)]));
}";

type Reading = [f64; NAMES.len()];
type Messages = Vec<(String, Vec<u8>)>;

/// Rows that some devices send in turn.
struct Readings {
    devices: usize,
    rows: Vec<Reading>,
}

impl Readings {
    fn new(count: usize, devices: usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        // Never whole, since Telegraf writes those without a point.
        let rows = (0..count).map(|_| NAMES.map(|_| f64::from(rng.u16(..) | 1) / 100.0));
        Self { devices, rows: rows.collect() }
    }
}

/// The readings in one format.
struct Load {
    name: &'static str,
    /// The keys of the stream that reads them.
    keys: String,
    messages: Messages,
    /// The points that the format adds to the readings.
    further_points: usize,
}

pub fn run(report: &mut Report) {
    let rows = Readings::new(50_000, 1000);
    let [json, line, others @ ..] = loads(&rows);
    if let Some(telegraf) = Peer::telegraf_with_parser() {
        for (load, parser, target) in [(&json, "json", Target::AtMost(0.2)), (&line, "influx", Target::None)]
        {
            let case = format!("Stream of {}, beside Telegraf", load.name);
            report.rounds(|| {
                [Row::cpu(
                    &case,
                    [load.through_afterwrite(&rows), load.through(&telegraf, parser, &rows)],
                    target,
                )]
            });
        }
    }
    report.rounds(|| {
        let baseline = json.through_afterwrite(&rows);
        let row = |load: &Load| {
            Row::cpu(
                &format!("Stream of {}, beside JSON", load.name),
                [load.through_afterwrite(&rows), baseline],
                Target::None,
            )
        };
        Vec::from_iter([&line].into_iter().chain(&others).map(row))
    });
    for (number, format) in [&json, &line].into_iter().chain(&others).enumerate() {
        report.growth(&format!("Stream of {}", format.name), ["messages", "devices"], |[count, devices]| {
            let readings = Readings::new(4000 * count, 200 * devices);
            loads(&readings)[number].through_afterwrite(&readings)
        });
    }
}

/// Writes a row as text, with `pair` for each name and value.
fn joined(row: &Reading, pair: impl Fn(&str, f64) -> String) -> String {
    Vec::from_iter(NAMES.iter().zip(row).map(|(name, value)| pair(name, *value))).join(",")
}

fn loads(readings: &Readings) -> [Load; 9] {
    let Readings { devices, rows } = readings;
    let load = |name, keys: &str, payload: &dyn Fn(&Reading) -> Vec<u8>| Load {
        name,
        keys: format!("{BY_TOPIC}\n{keys}"),
        messages: rows
            .iter()
            .enumerate()
            .map(|(number, row)| (format!("iot/d{}", number % devices), payload(row)))
            .collect(),
        further_points: 0,
    };
    let json = |row: &Reading| {
        format!("{{{}}}", joined(row, |name, value| format!("\"{name}\":{value}"))).into_bytes()
    };
    let list = |row: &Reading| {
        format!("{{\"tags\":[{}]}}", joined(row, |name, value| format!(r#"{{"id":"{name}","v":{value}}}"#)))
    };
    let doubles = |row: &Reading| row.map(f64::to_le_bytes).concat();
    let gzip = |row: &Reading| {
        let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        packer.write_all(&json(row)).and_then(|()| packer.finish()).unwrap()
    };
    let fields = format!("fields = '{}'", NAMES.map(|name| format!("{name} float")).join(","));
    let bare = rows.iter().enumerate().flat_map(|(number, row)| {
        NAMES
            .iter()
            .zip(row)
            .map(move |(name, value)| (format!("iot/d{}/{name}", number % devices), value.to_string().into()))
    });
    [
        load("JSON with topic keys", "", &json),
        load("line protocol", "format = 'line'", &|row| {
            format!("air {}", joined(row, |name, value| format!("{name}={value}"))).into()
        }),
        load("JSON with `UNNEST`", "unnest = 'tags'\nmeasurement = 'id'\nvalue = 'v'", &|row| {
            list(row).into()
        }),
        load("JSON in gzip", "decompression = 'gzip'", &gzip),
        load("JSON in zstd", "decompression = 'zstd'", &|row| zstd::bulk::compress(&json(row), 1).unwrap()),
        load("framed Avro", &format!("format = 'avro'\nframing = 'confluent'\n{fields}"), &|row| {
            [vec![0, 0, 0, 0, 1], doubles(row)].concat()
        }),
        Load {
            name: "Sparkplug B",
            keys: "format = 'sparkplug'".into(),
            messages: sparkplug(readings),
            further_points: *devices,
        },
        Load {
            messages: bare.collect(),
            ..load("bare values", "format = 'value'\nmeasurement = 'topic(3)'", &|_| Vec::new())
        },
        load("bytes for a `DECODER`", "decoder = 'doubles.js'", &doubles),
    ]
}

/// Makes each device an edge node, whose first row is its birth. Data has only aliases.
fn sparkplug(Readings { devices, rows }: &Readings) -> Messages {
    let message = |(number, row): (usize, &Reading)| {
        let seq = (number / devices) as u64;
        let mut payload = Vec::new();
        uint64::encode(1, &seq.saturating_add(1), &mut payload);
        for (alias, (name, value)) in (0..).zip(NAMES.iter().zip(row)) {
            let mut metric = Vec::new();
            if seq == 0 {
                string::encode(1, &(*name).into(), &mut metric);
                uint32::encode(4, &10, &mut metric);
            }
            uint64::encode(2, &alias, &mut metric);
            double::encode(13, value, &mut metric);
            bytes::encode(2, &metric, &mut payload);
        }
        uint64::encode(3, &(seq % 256), &mut payload);
        (
            format!("iot/spBv1.0/g/{}/d{}", if seq == 0 { "NBIRTH" } else { "NDATA" }, number % devices),
            payload,
        )
    };
    rows.iter().enumerate().map(message).collect()
}

impl Load {
    fn points(&self, readings: &Readings) -> usize {
        readings.rows.len() * NAMES.len() + self.further_points
    }

    fn through_afterwrite(&self, rows: &Readings) -> Run {
        let (broker, counter) = servers();
        let stream = format!("[streams.s]\n{}datasource = '{FILTER}'\n{}\n", broker.url(), self.keys);
        let sidecar = Sidecar::new(&Sidecar::route(&stream, &counter.receiver.sink(), LIKE_THE_PEERS));
        sidecar.add_script("doubles.js", SCRIPT);
        let (run, sample) =
            measure(&broker, &counter, sidecar.started().process(), &self.messages, self.points(rows));
        assert_were_sent(&sample, rows);
        run
    }

    fn through(&self, peer: &Peer, format: &'static str, rows: &Readings) -> Run {
        let ((broker, counter), dir) = (servers(), tempfile::tempdir().unwrap());
        let job = Job {
            broker: broker.port,
            receiver: counter.receiver.port,
            batch_messages: BATCH_SIZE / NAMES.len(),
            format,
        };
        let (run, sample) =
            measure(&broker, &counter, &mut peer.start(dir.path(), job), &self.messages, self.points(rows));
        assert_were_sent(&sample, rows);
        run
    }
}

/// Checks that each point has a value which its device has sent for that measurement.
fn assert_were_sent(sample: &[Point], Readings { devices, rows }: &Readings) {
    let readings = rows.iter().enumerate().flat_map(|(number, row)| {
        NAMES.iter().zip(row).map(move |(name, value)| format!("d{} {name} {value}", number % devices))
    });
    let sent: HashSet<String> = readings.collect();
    for Point { device, measurement, value, .. } in
        sample.iter().filter(|point| point.measurement != "online")
    {
        let node = device.split('.').find(|node| node.starts_with('d')).unwrap();
        assert!(sent.contains(&format!("{node} {measurement} {value}")), "{device}.{measurement} = {value}");
    }
}
