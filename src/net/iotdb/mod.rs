//! A client for IoTDB's native port.
//!
//! `thrift` is the wire format, and `session` makes the calls. Query results come as blocks, which `tsblock`
//! decodes and `result` names. Writes go as a `tablet`.

#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzz;
mod result;
mod session;
mod tablet;
mod thrift;
mod tsblock;

use std::fmt;
use std::time::Duration;

pub use result::{QueryResult, ResultBlock};
pub use session::{Model, Session, TableColumns};
pub use tablet::{Tablet, TabletColumn};

use super::{Address, TlsSettings};
use crate::model::{Short, path};
use crate::setting::{Invalid, Secret};

pub type NativeAddress = Address<6667>;

/// IoTDB's status codes that callers act on.
pub mod code {
    pub const SUCCESS: i32 = 200;
    /// Several things failed, each with a status of its own.
    pub const MULTIPLE_ERRORS: i32 = 302;
    /// The request succeeded, and another node would have been nearer.
    pub const REDIRECT: i32 = 400;
    pub const NO_SUCH_DATABASE: i32 = 500;
    pub const TYPE_CLASH: i32 = 507;
    pub const NO_SUCH_PATH: i32 = 508;
    pub const NO_SUCH_TABLE: i32 = 550;
    /// A write is aligned where its device is not, or the reverse.
    pub const WRONG_ALIGNMENT: i32 = 609;
    pub const WRONG_PASSWORD: i32 = 801;
    /// The server has forgotten the session.
    pub const NOT_LOGGED_IN: i32 = 802;
    pub const NO_SUCH_USER: i32 = 804;
}

/// All that is needed to open a session.
#[derive(Clone)]
pub struct Server {
    pub address: NativeAddress,
    pub username: String,
    password: Secret,
    tls: Option<super::TlsConnector>,
    /// The longest wait for the reply to one call.
    timeout: Duration,
}

impl Server {
    pub fn new(
        address: NativeAddress,
        (username, password): (&str, &Secret),
        tls: Option<&TlsSettings>,
        timeout: Duration,
    ) -> Result<Self, Invalid> {
        let tls = tls.map(TlsSettings::connector).transpose()?;
        Ok(Self { address, username: username.into(), password: password.clone(), tls, timeout })
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.address)
    }
}

/// Why a call has failed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum IotdbError {
    /// The server cannot be reached, has hung up, or has not answered in time.
    #[error("{0}")]
    Network(String),
    /// The server has answered with failures. There is at least one.
    #[error("{}", .0.first().map(Status::to_string).unwrap_or_default())]
    Failed(Vec<Status>),
    #[error("the request is longer than the server's limit of {0} bytes, which is dn_thrift_max_frame_size")]
    RequestTooLong(usize),
    #[error("the reply is longer than {} bytes", session::MAX_REPLY_LEN)]
    ReplyTooLong,
    /// The reply is not as the protocol has it.
    #[error("{0}")]
    Protocol(String),
}

/// One failure, in IoTDB's own words. Those can quote data.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("IoTDB's code {code}: {message:.1000}{}", self.advice())]
pub struct Status {
    pub code: i32,
    pub message: String,
}

impl Status {
    /// Returns the next step, for the failures whose own words give none.
    fn advice(&self) -> &'static str {
        match self.code {
            code::WRONG_PASSWORD => " (check `username` and `password`)",
            code::NO_SUCH_USER => " (check `username`, or run CREATE USER in IoTDB)",
            _ => "",
        }
    }

    /// Whether the login is wrong or lacks a privilege.
    pub fn is_about_the_login(&self) -> bool {
        (800..900).contains(&self.code) && self.code != code::NOT_LOGGED_IN
    }
}

impl IotdbError {
    /// Whether the server has answered with one of these codes.
    pub fn has_code(&self, codes: &[i32]) -> bool {
        matches!(self, Self::Failed(all) if all.iter().any(|status| codes.contains(&status.code)))
    }

    pub fn malformed(what: &str) -> Self {
        Self::Protocol(format!("the reply is not as IoTDB sends it: {what}"))
    }
}

impl From<Short> for IotdbError {
    fn from(_: Short) -> Self {
        Self::malformed("it ends too early")
    }
}

/// Spells a node for a statement of the tree model. It is always backquoted, so that it is not read as a keyword.
pub fn sql_node(node: &str) -> String {
    format!("`{}`", path::unquote(node).replace('`', "``"))
}

/// Spells a path for a statement of the tree model. Wildcards stay as they are.
pub fn sql_path(path: &str) -> String {
    let mut spelt = String::from("root");
    for node in path::split(path).skip(1) {
        spelt.push('.');
        if path::is_wildcard(node) {
            spelt.push_str(node);
        } else {
            spelt.push_str(&sql_node(node));
        }
    }
    spelt
}

/// Spells the name of a database, table or column for a statement of the table model.
pub fn sql_name(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Spells the condition that a tag has a value, or is null.
pub fn sql_tag_is(tag: &str, value: Option<&str>) -> String {
    match value {
        Some(text) => format!("{} = '{}'", sql_name(tag), text.replace('\'', "''")),
        None => format!("{} IS NULL", sql_name(tag)),
    }
}
