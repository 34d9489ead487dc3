//! The `into` setting, which names the series that a trigger's output goes to.

use std::borrow::Cow;

use crate::codec::placeholders::{self, Piece, node_number};
use crate::matching::Pattern;
use crate::model::path;
use crate::setting::suggest;

/// Replaces the `{{.` of a placeholder while the path is split at its dots.
const HIDDEN_DOT: &str = "{{\0";

/// A parsed `into`: a template for the path of the output series.
#[derive(Debug, Clone, PartialEq)]
pub struct Destination {
    /// The nodes below `root`. The last is the measurement.
    nodes: Vec<DestinationNode>,
}

/// One dot-separated part of a [`Destination`].
#[derive(Debug, Clone, PartialEq)]
enum DestinationNode {
    /// `{{.device}}`, which stands for all of the device's nodes below `root`.
    Device,
    /// One node's text, without backquotes and with its placeholders still in it.
    Text(String),
}

impl Destination {
    pub fn parse(text: &str) -> Result<Self, String> {
        let known = ["device", "measurement", "series", "node1, node2…"];
        if let Some(name) =
            placeholders::names(text).find(|name| !known.contains(name) && node_number(name).is_none())
        {
            if name == "name" {
                return Err("{{.name}} needs `select` as a table, such as { avg = \"avg(value)\" }".into());
            }
            return Err(format!("unknown placeholder `{name}`{}", suggest(name, known.into_iter())));
        }
        let hidden = placeholders::fill(text.trim(), |name| match name {
            "series" => Some(format!("{HIDDEN_DOT}device}}}}.{HIDDEN_DOT}measurement}}}}")),
            _ => Some(format!("{HIDDEN_DOT}{name}}}}}")),
        });
        let mut nodes = path::split(&hidden).map(|node| node.replace(HIDDEN_DOT, "{{.")).peekable();
        let has_root = nodes.next_if(|first| first.eq_ignore_ascii_case("root")).is_some();
        let nodes: Vec<_> = nodes.map(|node| DestinationNode::parse(&node)).collect::<Result<_, _>>()?;
        match nodes.as_slice() {
            [first, ..] if !has_root && *first != DestinationNode::Device => {
                Err("must start with `root` or {{.device}}".into())
            }
            [_, .., DestinationNode::Text(_)] => Ok(Self { nodes }),
            _ => Err("must name a series: a device, then a measurement".into()),
        }
    }

    /// Parses a template for the result of this name, which `{{.name}}` stands for.
    pub fn of_result(text: &str, name: &str) -> Result<Self, String> {
        let named = placeholders::fill(text, |placeholder| {
            Some(if placeholder == "name" { name.into() } else { format!("{{{{.{placeholder}}}}}") })
        });
        Self::parse(&named)
    }

    /// Returns a destination on the input's own device. Its measurement is the input's with `_` and `suffix`,
    /// or only `suffix` if the input has none.
    pub fn beside(has_measurement: bool, suffix: &str) -> Self {
        let start = if has_measurement { "{{.measurement}}_" } else { "" };
        Self { nodes: vec![DestinationNode::Device, DestinationNode::Text(format!("{start}{suffix}"))] }
    }

    /// Whether the template contains `{{.measurement}}`.
    pub fn names_measurement(&self) -> bool {
        self.nodes
            .iter()
            .any(|node| matches!(node, DestinationNode::Text(text) if text.contains("{{.measurement}}")))
    }

    /// Whether each input series is sure to get an output series of its own, whatever the path matches.
    pub fn keeps_series_apart(&self) -> bool {
        self.nodes.contains(&DestinationNode::Device) && self.names_measurement()
    }

    /// Names a wildcard of the `input` path that the template leaves out. Series that differ only there share
    /// an output.
    ///
    /// A longer path without a wildcard may be one series or many, which shows only at run time.
    pub fn lost_wildcard(&self, input: &Pattern) -> Option<String> {
        let mut wildcards = Vec::from_iter(input.wildcards());
        // A series has at least three nodes, so a shorter path stands for all below it.
        if input.depth() < 2 && input.is_prefix() {
            wildcards.push((input.depth() + 1, true));
        }
        let named = self.nodes.iter().flat_map(|node| match node {
            DestinationNode::Device => Vec::new(),
            DestinationNode::Text(text) => placeholders::names(text).filter_map(node_number).collect(),
        });
        let named = Vec::from_iter(named);
        let has_device = self.nodes.contains(&DestinationNode::Device);
        let is_kept = |(number, is_any_depth): (usize, bool)| {
            let is_last = number >= input.depth();
            if is_any_depth {
                has_device && (!is_last || self.names_measurement())
            } else if named.contains(&(number as i64)) {
                true
            } else if is_last {
                self.names_measurement()
            } else {
                has_device
            }
        };
        let (number, is_any_depth) = wildcards.into_iter().find(|wildcard| !is_kept(*wildcard))?;
        Some(format!("`{}` at node {number}", if is_any_depth { "**" } else { "*" }))
    }

    /// Returns the output's device and measurement for an input series. A filled-in value stays within its
    /// node.
    pub fn of(&self, device: &str, measurement: &str) -> (String, String) {
        let value_of = |name: &str| match node_number(name) {
            Some(number) => path::node(device, measurement, number).map(path::unquote),
            None => Some(path::unquote(measurement)),
        };
        let mut nodes = self.nodes.iter().map(|node| match node {
            DestinationNode::Device => device.strip_prefix("root.").unwrap_or(device).into(),
            DestinationNode::Text(text) => path::quote(&placeholders::fill(text, value_of)).into_owned(),
        });
        let measurement = nodes.next_back().unwrap_or_default();
        (path_below_root(nodes), measurement)
    }

    /// Returns patterns that cover every output for the series that `input` matches.
    pub fn patterns(&self, input: &Pattern) -> Vec<Pattern> {
        let pattern = |(device, measurement): (String, Option<String>)| {
            let nodes = self.nodes.iter().map(|node| match node {
                DestinationNode::Device => device.strip_prefix("root.").unwrap_or("**").into(),
                DestinationNode::Text(text) => node_pattern(text, measurement.as_deref()),
            });
            path_below_root(nodes).parse().unwrap_or_else(|_| Pattern::everything())
        };
        input.devices_and_measurements().into_iter().map(pattern).collect()
    }
}

impl DestinationNode {
    fn parse(node: &str) -> Result<Self, String> {
        if node == "{{.device}}" {
            return Ok(Self::Device);
        }
        if node.contains("{{.device}}") {
            return Err("{{.device}} stands between dots, since it can be several nodes; {{.node1}}, {{.node2}}… can be part of a node".into());
        }
        path::canonical_node(node).map_err(|cause| cause.to_string())?;
        if placeholders::fill(node, |_| Some("")).contains("{{") && !node.starts_with('`') {
            return Err("a placeholder is written like {{.measurement}}".into());
        }
        Ok(Self::Text(path::unquote(node).into()))
    }
}

/// Joins `root` and the nodes with dots.
fn path_below_root(nodes: impl Iterator<Item = String>) -> String {
    let mut path = String::from("root");
    for node in nodes {
        path.push('.');
        path.push_str(&node);
    }
    path
}

/// Returns a pattern for one node of the template, with `*` for the parts that are not known.
fn node_pattern(text: &str, measurement: Option<&str>) -> String {
    let known: Vec<_> = placeholders::pieces(text)
        .map(|piece| match piece {
            Piece::Text(text) => Some(text),
            Piece::Name("measurement") => measurement,
            Piece::Name(_) => None,
        })
        .collect();
    match (known.iter().copied().collect::<Option<String>>(), known.as_slice()) {
        (Some(text), _) => Cow::into_owned(path::quote(&text)),
        (None, [Some(start), ..]) if path::is_bare(start) => format!("{start}*"),
        (None, [.., Some(end)]) if path::is_bare(end) => format!("*{end}"),
        (None, _) => "*".into(),
    }
}
