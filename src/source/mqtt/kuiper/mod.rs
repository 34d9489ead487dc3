//! Reads Kuiper's `mqtt_source.yaml`, in its old spelling or its new, into the keys of an `mqtt` source. eKuiper's
//! environment variables and a stream's `EXTRA` override the file.

mod yaml;

use std::collections::BTreeMap;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value as Json;

use crate::codec::stream::Compression;
use crate::net::{self, InlineTls, SecretUrl, TlsVersion};
use crate::setting::table::Table;
use crate::setting::{self, Invalid, Secret, suggest};
use crate::source::StreamRequest;

/// The broker that is used if the file does not exist.
const DEFAULT_SERVER: &str = "tcp://127.0.0.1:1883";
/// The largest file that is read, in bytes.
const MAX_LEN: u64 = 64 << 10;
/// Kuiper's keys, each with its meaning here. A key with an empty meaning is ignored.
const KEYS: [(&str, &str); 26] = [
    ("server", "servers"),
    ("servers", "servers"),
    ("qos", "qos"),
    ("Share-subscription", "share"),
    ("sharedSubscription", "share"),
    ("username", "username"),
    ("password", "password"),
    ("clientid", "client_id"),
    ("rootCaPath", "ca_file"),
    ("certificationPath", "cert_file"),
    ("privateKeyPath", "key_file"),
    ("rootCARaw", "ca_text"),
    ("certificationRaw", "cert_text"),
    ("privateKeyRaw", "key_text"),
    ("tlsMinVersion", "min_version"),
    ("renegotiationSupport", ""),
    ("decompression", "decompression"),
    ("insecureSkipVerify", "unsupported"),
    ("connectionSelector", "unsupported"),
    ("protocolVersion", "protocol_version"),
    ("enableClientSession", ""),
    ("bufferLength", ""),
    ("useInt64ForWholeNumber", ""),
    ("concurrency", ""),
    ("kubeedgeVersion", ""),
    ("kubeedgeModelFile", ""),
];

/// The meanings that a stream's `EXTRA` may set. The others would let a statement send the file's login elsewhere.
const MEANINGS_OF_EXTRA: [&str; 6] = ["protocol_version", "qos", "share", "decompression", "unsupported", ""];

/// A key with its values. Scalars stay as they were written, so that the password `007` is not 7.
struct Entry {
    key: String,
    place: Place,
    values: Vec<String>,
}

/// Where a key was set.
enum Place {
    Line(usize),
    Variable(String),
    Extra,
}

/// The file's sections with their names. The first has no name, and holds the keys at the top.
type Sections = Vec<(String, Vec<Entry>)>;

/// The settings that the file gives one stream.
#[derive(Default)]
pub(super) struct BrokerKeys {
    /// The keys for an `mqtt` source.
    pub keys: Table,
    /// The group of a shared subscription.
    pub share: Option<String>,
    pub tls: InlineTls,
    pub compression: Option<Compression>,
    pub warnings: Vec<String>,
}

/// Reads a stream's settings: the keys at the top, then the section `default`, then the section `conf_key`, and then
/// its `EXTRA`.
pub(super) fn read(
    request: &StreamRequest<'_>,
    variables: &BTreeMap<String, Secret>,
) -> Result<BrokerKeys, Invalid> {
    let StreamRequest { kuiper_file: file, conf_key, name, .. } = *request;
    let invalid = |problem: String| Invalid::new("conf_key", problem);
    if file.metadata().is_ok_and(|file| file.len() > MAX_LEN) {
        return Err(invalid(format!("{} has more than {} KiB", file.display(), MAX_LEN >> 10)));
    }
    let text = match file.read_text() {
        Ok(text) => text,
        Err(problem) if file.exists() => return Err(invalid(problem)),
        Err(_) => String::new(),
    };
    let at = |place: &Place, problem: String| match place {
        Place::Line(line) => invalid(format!("{}:{line}: {problem}", file.display())),
        Place::Variable(variable) => invalid(format!("{variable}: {problem}")),
        Place::Extra => Invalid::new("extra", problem),
    };
    let mut sections = yaml::parse(&text).map_err(|(line, problem)| at(&Place::Line(line), problem))?;
    add_variables(&mut sections, variables);
    let extra = request.extra.map(extra_entries).transpose()?.unwrap_or_default();
    let named = |wanted: &str| sections.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
    let chosen = ["", "default"].into_iter().chain(conf_key).filter_map(named);
    let entries = chosen.flat_map(|(_, entries)| entries).chain(&extra);
    let mut broker = convert(entries, file.parent().unwrap_or(file), name)
        .map_err(|(place, problem)| at(place, problem))?;
    let is_near =
        |name: &&String| strsim::damerau_levenshtein(&format!("{name:.20}").to_lowercase(), "default") == 1;
    if named("default").is_none()
        && let Some(name) = sections.iter().map(|(name, _)| name).find(is_near)
    {
        return Err(invalid(format!("{} has a section {name}; did you mean `default`?", file.display())));
    }
    if !broker.keys.contains_key("url") {
        if file.exists() {
            return Err(invalid(format!(
                "{} names no server for this stream; set `server` there, or give the stream a `url`",
                file.display()
            )));
        }
        broker.keys.insert("url".into(), DEFAULT_SERVER.into());
        broker.warnings.push(format!("there is no {}, so the broker is {DEFAULT_SERVER}", file.display()));
    } else if let Some(key) = conf_key.filter(|key| named(key).is_none()) {
        let advice = suggest(key, sections.iter().skip(1).map(|(name, _)| name.as_str()));
        broker
            .warnings
            .push(format!("the defaults apply, since {} has no section {key}{advice}", file.display()));
    }
    Ok(broker)
}

/// Adds each variable `MQTT_SOURCE__<section>__<key>` to the end of its section. A value in brackets is a list.
fn add_variables(sections: &mut Sections, variables: &BTreeMap<String, Secret>) {
    for (variable, value) in variables {
        let path = variable.split_once("__").map_or("", |(_, path)| path);
        let (section, key) = path.split_once("__").unwrap_or(("", path));
        let value = value.expose().trim();
        let values = match value.strip_prefix('[').and_then(|list| list.strip_suffix(']')) {
            Some(list) => list.split(',').map(|item| item.trim().trim_matches('"').into()).collect(),
            None => vec![value.into()],
        };
        let entry = Entry { key: key.into(), place: Place::Variable(variable.clone()), values };
        match sections.iter_mut().find(|(name, _)| name.eq_ignore_ascii_case(section)) {
            Some((_, entries)) => entries.push(entry),
            None => sections.push((section.into(), vec![entry])),
        }
    }
}

/// Reads a stream's `EXTRA`.
fn extra_entries(json: &str) -> Result<Vec<Entry>, Invalid> {
    let members: BTreeMap<String, Json> =
        serde_json::from_str(json).map_err(|_| Invalid::new("extra", "expected a JSON object"))?;
    let entry = |(key, value): (String, Json)| {
        let value = value.as_str().map_or_else(|| value.to_string(), String::from);
        Entry { key, place: Place::Extra, values: vec![value] }
    };
    Ok(members.into_iter().map(entry).collect())
}

/// Returns a key in lower case and without `-` and `_`, so that its spellings compare equal.
fn folded(key: &str) -> String {
    key.to_lowercase().replace(['-', '_'], "")
}

/// Converts Kuiper's entries to the keys of an `mqtt` source. A later entry overrides an earlier one. An
/// error comes with its place.
fn convert<'a>(
    entries: impl Iterator<Item = &'a Entry>,
    folder: &Path,
    stream: &str,
) -> Result<BrokerKeys, (&'a Place, String)> {
    let mut keys = Table::new();
    let mut tls = Table::new();
    let mut share = None;
    let mut is_encrypted = false;
    let mut inline = InlineTls::default();
    let mut compression = None;
    for Entry { key, place, values } in entries {
        let fault =
            |problem: &str| (place, format!("{:.100}: {problem}", key.split(':').next().unwrap_or_default()));
        let Some((_, meaning)) = KEYS.iter().find(|(known, _)| folded(known) == folded(key)) else {
            return Err(fault(&format!("unknown key{}", suggest(key, KEYS.iter().map(|(known, _)| *known)))));
        };
        if matches!(place, Place::Extra) && !MEANINGS_OF_EXTRA.contains(meaning) {
            return Err(fault("belongs into a section of mqtt_source.yaml, which CONF_KEY names"));
        }
        let text = values.first().map(|value| value.trim()).filter(|value| !value.is_empty());
        let pem = || {
            let decoded =
                text.map(|text| STANDARD.decode(text).ok().and_then(|pem| String::from_utf8(pem).ok()));
            decoded
                .map(|pem| pem.map(Secret::from).ok_or_else(|| fault("expected a PEM file in base64")))
                .transpose()
        };
        let truth = values.first().map_or(Some(false), |value| match value.to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" | "" => Some(false),
            _ => None,
        });
        match (*meaning, values.as_slice()) {
            ("servers", [first, others @ ..]) => {
                let mut urls = values.iter().filter_map(|url| SecretUrl::try_from(url.clone()).ok());
                is_encrypted = urls.any(|url| net::Broker::is_encrypted(&url).unwrap_or(false));
                keys.extend([
                    ("url".into(), first.as_str().into()),
                    ("failover".into(), others.to_vec().into()),
                ]);
            }
            ("servers", []) => return Err(fault("needs a URL")),
            (_, [_, _, ..]) => return Err(fault("expected one value")),
            ("unsupported", _) if truth != Some(false) => return Err(fault("is not supported")),
            ("" | "unsupported", _) => {}
            ("protocol_version", _) => {
                // With `auto`, a session that was made with 3.1.1 is kept.
                let version = if text.is_some_and(|text| text.starts_with('5')) { "auto" } else { "3.1.1" };
                keys.insert("protocol_version".into(), version.into());
            }
            ("ca_text", _) => inline.authorities = pem()?,
            ("cert_text", _) => inline.certificate = pem()?,
            ("key_text", _) => inline.key = pem()?,
            ("min_version", _) => {
                inline.min_version = match text {
                    // The versions before 1.2 are refused in any case.
                    None | Some("tls1.0" | "tls1.1") => None,
                    Some("tls1.2") => Some(TlsVersion::V1_2),
                    Some("tls1.3") => Some(TlsVersion::V1_3),
                    Some(_) => return Err(fault("expected tls1.2 or tls1.3")),
                };
            }
            ("decompression", _) if truth == Some(false) => compression = None,
            ("decompression", _) => {
                let name = config::Value::from(text.unwrap_or_default());
                compression =
                    Some(setting::any_case(name).map_err(|_| fault("expected gzip, zlib, zstd or flate"))?);
            }
            ("share", _) => {
                share = match truth {
                    Some(true) => Some(format!("afterwrite-{stream}")),
                    Some(false) => None,
                    // Any other value is the name of the group.
                    None => values.first().cloned(),
                };
            }
            (name, [value]) if name.ends_with("_file") && !value.is_empty() => {
                let path =
                    std::path::absolute(folder.join(value)).map_err(|cause| fault(&cause.to_string()))?;
                tls.insert(name.into(), path.display().to_string().into());
            }
            // Each stream has a connection of its own.
            ("client_id", [id]) if !id.is_empty() => {
                keys.insert("client_id".into(), format!("{id}-{stream}").into());
            }
            (name, [value]) if !value.is_empty() => {
                keys.insert(name.into(), value.as_str().into());
            }
            // An empty value undoes an earlier entry.
            (name, _) => {
                keys.shift_remove(name);
                tls.shift_remove(name);
            }
        }
    }
    if is_encrypted {
        keys.insert("tls".into(), tls.into());
    } else {
        inline = InlineTls::default();
    }
    Ok(BrokerKeys { keys, share, tls: inline, compression, warnings: Vec::new() })
}
