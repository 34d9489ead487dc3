//! What a prompt needs to know of text that may not parse.

use super::lexer::{Dialect, Kind, Token, tokens};
use super::{Statement, parse_statement};
use crate::setting::is_secret;

/// The statements that a semicolon has ended, and the rest if it is more than comments.
pub fn split_statements(mut text: &str) -> (Vec<&str>, &str) {
    let mut ended = Vec::new();
    let all = |text| tokens(text, Dialect::Statement);
    // Each statement is read anew, since its first words choose its dialect.
    while let Some(end) = all(text).map_while(Result::ok).find(|token| token.kind.is(";")) {
        let (statement, rest) = text.split_at(end.at + 1);
        ended.extend(all(statement).nth(1).map(|_| statement.trim()));
        text = rest;
    }
    (ended, if all(text).next().is_some() { text } else { "" })
}

/// The same text, and of the same length, with stars for the values of attributes that may be secret.
pub fn masked(text: &str) -> String {
    let (mut shown, mut is_next_secret, mut secret_from) = (text.to_owned(), false, None);
    let mut hide = |from: Option<usize>, to: usize| {
        if let Some((from, secret)) = from.and_then(|from| Some((from, text.get(from..to)?.trim_end()))) {
            shown.replace_range(from..from + secret.len(), &"*".repeat(secret.len()));
        }
    };
    for token in tokens(text, Dialect::Statement) {
        let Token { at, kind } = match token {
            Ok(token) => token,
            // Nothing can be told of what follows.
            Err(error) => {
                secret_from.get_or_insert(
                    error.at
                        + text
                            .get(error.at..)
                            .and_then(|rest| rest.find([' ', '=']))
                            .filter(|_| !is_next_secret)
                            .unwrap_or(0),
                );
                break;
            }
        };
        hide(secret_from.take(), at);
        match &kind {
            Kind::Symbol(_) => continue,
            Kind::Text(text) if text.contains("://") => secret_from = Some(at),
            _ if is_next_secret => secret_from = Some(at),
            _ => {}
        }
        is_next_secret = secret_from.is_none()
            && match &kind {
                Kind::Word(key) => is_secret(key),
                Kind::Text(key) | Kind::Backquoted(key) => is_secret(key),
                _ => false,
            };
    }
    hide(secret_from, text.len());
    shown
}

/// Whether typing can end here, though there is no semicolon. After a blank line, it can wherever the text parses.
pub fn is_finished(text: &str, after_blank_line: bool) -> bool {
    match parse_statement(text) {
        Ok(Statement::Select(select)) => after_blank_line || select.limit.is_some(),
        Ok(Statement::CreateTrigger(trigger)) => after_blank_line || !trigger.attributes.is_empty(),
        Ok(_) => true,
        Err(error) => error.at < text.trim_end().len() && !error.problem.contains("is never closed"),
    }
}
