//! Classifies IoTDB's failures: a point is to blame for some, and the server for others.

use std::fmt::Display;

use crate::net::iotdb::{IotdbError, Status, code};
use crate::sink::Failure;

/// Says what becomes of the points of a failed call on the native port.
pub fn failure_of_call(error: &IotdbError, server: &dyn Display) -> Failure {
    let cause = format!("{server}: {error}");
    match error {
        IotdbError::Network(_) => Failure::retry(cause),
        IotdbError::RequestTooLong(_) => Failure::refused(cause, ""),
        IotdbError::ReplyTooLong | IotdbError::Protocol(_) => Failure::Hold { cause },
        IotdbError::Failed(all) => {
            // No point is blamed as long as any part of the failure is the server's.
            let failures = all.iter().map(|status| failure_of_status(status, server));
            failures.min_by_key(Failure::is_about_the_message).unwrap_or(Failure::Hold { cause })
        }
    }
}

/// Classifies one status. Only a code that is known to be about the data refuses a point. Any other is
/// waited out.
fn failure_of_status(status: &Status, server: &dyn Display) -> Failure {
    let Status { code, message } = status;
    if let Some(failure) = failure_of_the_server(message, server) {
        return failure;
    }
    let code = match wrapped_code(message) {
        Some(inner) if *code == code::TYPE_CLASH => inner as i32,
        _ => *code,
    };
    let cause = format!("{server} answered with IoTDB's code {code}");
    match code {
        _ if status.is_about_the_login() => Failure::Hold { cause: format!("{server}: {status}") },
        // The ConfigNode may have refused a path, or have been too busy to answer.
        _ if message.contains("An error occurred when executing get") => {
            Failure::refused(cause, message).unsure()
        }
        500..=523 | 550..=554 | 607 | 609 | 614..=616 | 620 | 700 | 701 => Failure::refused(cause, message),
        600 => Failure::retry(format!("{server} is read-only")),
        306 | 601..=603 | 606 | 611 | code::NOT_LOGGED_IN | 900..1000 => Failure::retry(cause),
        _ => Failure::Hold { cause: format!("{cause}; IoTDB's own log says more") },
    }
}

/// Recognises the failures that are the server's and no point's. IoTDB can give them the codes of a
/// point's faults, 305 and 507, so only their words tell them apart.
pub fn failure_of_the_server(message: &str, endpoint: &dyn Display) -> Option<Failure> {
    // A type clash quotes the point's own text, and any message can have a node in backquotes.
    let says = |phrases: &[&str]| {
        !message.starts_with("Fail to insert measurements")
            && message.split('`').step_by(2).any(|words| phrases.iter().any(|phrase| words.contains(phrase)))
    };
    if says(&["connect to any config node", "Failed to connect to config node"]) {
        Some(Failure::retry(format!("{endpoint} cannot reach its ConfigNode")))
    } else if says(&["No permissions for this operation"]) {
        Some(Failure::Hold { cause: missing_privilege(message, endpoint) })
    } else if says(&["DataNode is not enough"]) {
        Some(Failure::Hold {
            cause: format!(
                "{endpoint} has fewer DataNodes than its replication factor; start more DataNodes"
            ),
        })
    } else if says(&[
        "There are no available ",
        "Partition allocation result",
        "targetRegionList is empty",
        "Failed to get replicaSet",
    ]) {
        Some(Failure::retry(format!("{endpoint} has no region available")))
    } else {
        None
    }
}

/// Reads the code within a type clash's message. Any failure to create a series comes as a type clash, with
/// its own code in the message.
pub fn wrapped_code(message: &str) -> Option<u32> {
    let (code, _) = message.strip_prefix("TSStatus(code:")?.split_once(',')?;
    code.parse().ok().filter(|code| !matches!(code, 200 | 400))
}

/// Says which privilege a login lacks, and on which path if IoTDB's message has one.
fn missing_privilege(message: &str, endpoint: &dyn Display) -> String {
    let wanted = message.split_once("please add privilege ").map_or("", |(_, wanted)| wanted);
    let name = wanted.split_whitespace().next().unwrap_or("a privilege");
    let first_path = wanted.split_once(" on [").and_then(|(_, paths)| paths.split([',', ']']).next());
    let place = first_path.map(|path| format!(" on {path:.200}")).unwrap_or_default();
    let advice = if ["SYSTEM", "MANAGE_DATABASE"].contains(&name) {
        "the database is probably missing, so run CREATE DATABASE in IoTDB, or grant that privilege"
    } else {
        "GRANT it in IoTDB, with WRITE_SCHEMA for new series"
    };
    format!("{endpoint} refuses the write, as the sink's user lacks {name}{place}; {advice}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_privilege_is_named_as_the_server_names_it() {
        for (wanted, expected) in [
            ("SYSTEM", "lacks SYSTEM; the database is probably missing"),
            ("WRITE_DATA on [root.a.b, root.a.c]", "lacks WRITE_DATA on root.a.b; GRANT"),
        ] {
            let message = format!("No permissions for this operation, please add privilege {wanted}");
            let failure = failure_of_the_server(&message, &"db");
            assert!(matches!(failure, Some(Failure::Hold { cause }) if cause.contains(expected)), "{wanted}");
        }
    }

    #[test]
    fn a_node_cannot_pass_for_the_trouble_of_a_server() {
        assert!(failure_of_the_server("`a``b`: DataNode is not enough", &"db").is_some());
        assert!(failure_of_the_server("root.a.`DataNode is not enough` is not legal", &"db").is_none());
    }
}
