//! Fills the placeholders in an endpoint's path and query, and in headers.
//!
//! Every value is percent-encoded, so that it stays within its path segment, query value or header.

use std::borrow::Cow;

use hyper::Uri;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};

use super::Settings;
use crate::codec::placeholders::{self, Piece};
use crate::setting::{Invalid, MASK, Secret};
use crate::sink::MessageFormat;
use crate::sink::shape::{Item, is_known_name};

/// The characters that are encoded in a URL's value: all but those that RFC 3986 calls unreserved.
const IN_URL_VALUE: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// The characters that are encoded in the URL's own text, as they may not stand in a URL at all.
const IN_URL_TEXT: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`').add(b'{').add(b'}');
/// The characters that are encoded in a header's value: those that end it, or split it into a list.
const IN_HEADER_VALUE: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'%').add(b',').add(b';').add(b'\\');
/// The longest URL or header that is sent. Common servers refuse more.
const MAX_LEN: usize = 8000;

/// The path with the query, and the values of the headers that have placeholders, for one request.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Target {
    /// `None` where the endpoint has no placeholders.
    path: Option<String>,
    headers: Vec<String>,
}

/// Those of a sink's endpoint and headers that have placeholders.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct TargetTemplate {
    /// The endpoint from its path on, as it was written.
    path: Option<Secret>,
    headers: Vec<(HeaderName, Secret)>,
    format: MessageFormat,
    /// Names each key with braces that are no placeholder. Such a key is sent as it is written.
    pub warnings: Vec<String>,
}

/// Splits a URL as it was written into its host with the port, and its path with the query.
fn split_url(url: &str) -> (&str, &str) {
    let url = url.trim().split('#').next().unwrap_or_default();
    let after_scheme = url.split_once("://").map_or(url, |(_, rest)| rest);
    let (authority, path) =
        after_scheme.split_at(after_scheme.find(['/', '?']).unwrap_or(after_scheme.len()));
    (authority.rsplit('@').next().unwrap_or_default(), path)
}

/// Refuses a placeholder in an endpoint's host or port.
pub(super) fn check_host(endpoint: &str) -> Result<(), Invalid> {
    if split_url(endpoint).0.contains("{{") {
        let problem =
            "a placeholder can stand in the path or the query, but a device may not choose the host";
        return Err(Invalid::new("endpoint", problem));
    }
    Ok(())
}

impl TargetTemplate {
    /// Finds the placeholders in the `endpoint` as it was written, and in the server's headers.
    pub fn new(endpoint: &str, server: &Settings, format: MessageFormat) -> Self {
        let mut warnings = Vec::new();
        let mut has_placeholders = |key: &str, text: &str| {
            let is_known = |piece: Piece<'_>| match piece {
                Piece::Name(name) => is_known_name(name, format),
                Piece::Text(text) => !text.contains("{{"),
            };
            if text.contains("}}") && !placeholders::pieces(text).all(is_known) {
                warnings.push(format!(
                    "`{key}` has a {{{{…}}}} that is no placeholder such as {{{{.device}}}}, which is sent as it is written"
                ));
            }
            placeholders::names(text).any(|name| is_known_name(name, format))
        };
        let path = split_url(endpoint).1;
        let slash = if path.starts_with('/') { "" } else { "/" };
        let path = has_placeholders("endpoint", path).then(|| format!("{slash}{path}").into());
        let mut headers = Vec::new();
        for (name, value) in &server.headers {
            // The Host header chooses among the sites of a server, which no device may do.
            if name.eq_ignore_ascii_case("host") {
                continue;
            }
            if has_placeholders(&format!("headers.{name}"), value.expose()) {
                headers.extend(HeaderName::try_from(name).map(|name| (name, value.clone())));
            }
        }
        Self { path, headers, format, warnings }
    }

    pub fn has_placeholders(&self) -> bool {
        self.path.is_some() || !self.headers.is_empty()
    }

    pub fn placeholders(&self) -> impl Iterator<Item = &str> {
        let texts = self.path.iter().chain(self.headers.iter().map(|(_, text)| text));
        texts.flat_map(|text| placeholders::names(text.expose()))
    }

    pub fn fills_header(&self, name: &HeaderName) -> bool {
        self.headers.iter().any(|(filled, _)| filled == name)
    }

    /// Returns an item's target. The error says why the item cannot be sent.
    pub fn fill(&self, item: &Item<'_>) -> Result<Target, String> {
        let path = self.path.as_ref().map(|path| self.fill_path(path.expose(), item)).transpose()?;
        let fill = |text: &Secret| self.fill_text(text.expose(), item, None, IN_HEADER_VALUE);
        let headers = Vec::from_iter(self.headers.iter().map(|(_, text)| fill(text)));
        if path.iter().chain(&headers).any(|text| text.len() > MAX_LEN) {
            return Err(format!("its values would make the URL or a header longer than {MAX_LEN} bytes"));
        }
        Ok(Target { path, headers })
    }

    fn fill_path(&self, template: &str, item: &Item<'_>) -> Result<String, String> {
        let fill = |text| self.fill_text(text, item, Some(IN_URL_TEXT), IN_URL_VALUE);
        let (path, query) = template.split_at(template.find('?').unwrap_or(template.len()));
        let mut segments = Vec::new();
        for segment in path.split('/') {
            let filled = fill(segment);
            // Clients and servers drop such a segment or its parent, however it is encoded.
            if filled != segment && ["", ".", ".."].contains(&filled.as_str()) {
                return Err("its value would make a segment of the URL's path empty, `.` or `..`".into());
            }
            segments.push(filled);
        }
        Ok(segments.join("/") + &fill(query))
    }

    /// Fills a template, and encodes the characters `in_text` in its own text and `in_values` in the values.
    fn fill_text(
        &self,
        template: &str,
        item: &Item<'_>,
        in_text: Option<&'static AsciiSet>,
        in_values: &'static AsciiSet,
    ) -> String {
        let mut filled = String::new();
        for piece in placeholders::pieces(template) {
            let (text, encoded): (Cow<'_, str>, _) = match piece {
                Piece::Name(name) if is_known_name(name, self.format) => (item.text(name), Some(in_values)),
                Piece::Name(name) => (format!("{{{{.{name}}}}}").into(), in_text),
                Piece::Text(text) => (text.into(), in_text),
            };
            match encoded {
                Some(set) => filled.extend(utf8_percent_encode(&text, set)),
                None => filled.push_str(&text),
            }
        }
        filled
    }

    /// Returns the URI and the headers of a request to a target, on the server that `endpoint` names.
    pub fn resolve(&self, target: &Target, endpoint: &Uri) -> anyhow::Result<(Uri, HeaderMap)> {
        let mut parts = endpoint.clone().into_parts();
        if let Some(path) = &target.path {
            parts.path_and_query = Some(path.parse()?);
        }
        let mut headers = HeaderMap::new();
        for ((name, _), value) in self.headers.iter().zip(&target.headers) {
            headers.try_insert(name, HeaderValue::try_from(value)?)?;
        }
        Ok((Uri::from_parts(parts)?, headers))
    }

    /// Returns a request's path and query as they may be shown. Any part without a placeholder can be a secret.
    pub fn shown_path(&self, uri: &Uri) -> String {
        const SEPARATORS: [char; 3] = ['/', '?', '&'];
        let mut written = self.path.as_ref().map_or("", Secret::expose).split(SEPARATORS);
        let sent = uri.path_and_query().map_or("", |path| path.as_str());
        let show = |part: &str| {
            let text = part.trim_end_matches(SEPARATORS);
            let is_filled =
                written.next().is_some_and(|written| placeholders::names(written).next().is_some());
            if is_filled || text.is_empty() { part.into() } else { part.replacen(text, MASK, 1) }
        };
        sent.split_inclusive(SEPARATORS).map(show).collect()
    }
}

#[cfg(test)]
mod tests {
    use percent_encoding::percent_decode_str;
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::model::path;
    use crate::setting::table::Table;
    use crate::testing::seeded;

    const ENDPOINT: &str = "https://api.example:8443/v 1/{{.node1}}/values?v={{.value}}&of={{.series}}&k=1";

    fn request(node: &str, value: &str) -> Result<(Uri, HeaderMap), String> {
        let headers = Table::from_iter([("X-Value".to_owned(), "is {{.value}}, ok".into())]);
        let table =
            Table::from_iter([("endpoint".into(), ENDPOINT.into()), ("headers".into(), headers.into())]);
        let server = Settings::read(table).unwrap();
        let template = TargetTemplate::new(ENDPOINT, &server, MessageFormat::Points);
        let device = format!("root.{}", path::quote(node));
        let point =
            json!({ "device": device, "measurement": "s", "timestamp": 1, "value": value }).to_string();
        let target = template.fill(&Item::new(point.as_bytes()))?;
        Ok(template.resolve(&target, &server.uri().unwrap()).unwrap())
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn a_url_and_a_header_keep_their_structure_and_give_the_values_back(
            node in "(?s)(.|[./?#&=%@\\\\\r\n ]|%2e|\\{\\{\\.value\\}\\}){1,8}",
            value in "(?s)(.|[./?#&=%+,;\"\r\n\t\0 ]){0,12}",
        ) {
            prop_assume!(node != "." && node != "..");
            let (uri, headers) = request(&node, &value).unwrap();
            let decoded = |text: &str| percent_decode_str(text).decode_utf8().unwrap().into_owned();
            // This parser is another than hyper's, and resolves dots and backslashes as servers do.
            let url = url::Url::parse(&uri.to_string()).unwrap();
            prop_assert_eq!(url.origin().ascii_serialization(), "https://api.example:8443");
            prop_assert_eq!(url.fragment(), None);
            prop_assert_eq!(Vec::from_iter(url.path_segments().unwrap().map(decoded)), ["v 1", &node, "values"]);
            let series = format!("root.{}.s", path::quote(&node));
            let query = [("v", value.as_str()), ("of", &series), ("k", "1")].map(|(key, text)| (key.into(), text.into()));
            prop_assert_eq!(Vec::from_iter(url.query_pairs()), query);
            prop_assert_eq!(headers.len(), 1);
            let parts = Vec::from_iter(headers["x-value"].to_str().unwrap().split(',').map(decoded));
            prop_assert_eq!(parts, [format!("is {value}"), " ok".into()]);
        }
    }

    #[test]
    fn a_value_that_would_change_the_path_or_be_too_long_is_refused() {
        for node in [".", ".."] {
            assert!(request(node, "").unwrap_err().contains("segment"));
        }
        assert!(request("d", &"x".repeat(MAX_LEN)).unwrap_err().contains("longer"));
    }
}
