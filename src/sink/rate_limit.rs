//! Spreads the requests of all of a sink's queues evenly over time.

use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::{Instant, sleep_until};

use crate::setting::Period;

/// How late a timer can wake. Short intervals make up for that, or a high limit could not be reached.
const TIMER_SLACK: Duration = Duration::from_millis(2);
/// The interval from which lateness is not made up for, so that no two requests come too close.
const SHORT_INTERVAL: Duration = Duration::from_millis(10);

/// The setting `rate_limit`, such as `10/s`, as the time from one request to the next.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct Rate(Duration);

impl TryFrom<String> for Rate {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parse = || {
            // In upper case, `M` would be a month.
            let text = text.to_lowercase();
            let (count, period) = text.split_once('/')?;
            let period = period.trim();
            let one = if period.starts_with(|c: char| c.is_ascii_digit()) { "" } else { "1" };
            let period = Period::try_from(format!("{one}{period}")).ok()?.0;
            period.checked_div(count.trim().parse().ok()?).filter(|_| !period.is_zero())
        };
        parse()
            .map(Self)
            .ok_or(r#"expected a whole number of requests in a time, such as "10/s" or "100/5m""#)
    }
}

/// Gives turns at a [`Rate`], in the order in which they are asked for. Clones share the limit.
#[derive(Clone)]
pub struct RateLimiter {
    pub rate: Rate,
    /// The time from which the next request may begin.
    next: Arc<Mutex<Instant>>,
}

/// The right to make the next request. No other turn is given until this one is used or dropped, so requests
/// that wait for something else cannot bunch up.
#[derive(Debug)]
pub struct Turn {
    next: OwnedMutexGuard<Instant>,
    interval: Duration,
}

impl RateLimiter {
    pub fn new(rate: Rate) -> Self {
        Self { rate, next: Arc::new(Mutex::new(Instant::now())) }
    }

    pub async fn turn(&self) -> Turn {
        let next = self.next.clone().lock_owned().await;
        if *next > Instant::now() {
            sleep_until(*next).await;
        }
        Turn { next, interval: self.rate.0 }
    }
}

impl Turn {
    /// Records that the request begins now.
    pub fn spend(mut self) {
        let now = Instant::now();
        let is_on_time = self.interval < SHORT_INTERVAL && now < *self.next + TIMER_SLACK;
        *self.next = if is_on_time { *self.next } else { now } + self.interval;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_a_count_in_a_unit_or_in_a_duration() {
        let millis = |text: &str| Rate::try_from(text.to_owned()).ok().map(|rate| rate.0.as_millis());
        for (text, expected) in [("10/s", 100), ("600 / MIN", 100), ("60/M", 1000), ("100/5m", 3000)] {
            assert_eq!(millis(text), Some(expected), "{text}");
        }
        for text in ["10", "0/s", "0.5/s", "1/0s", "-1/s", "10/", "ten/s"] {
            assert_eq!(millis(text), None, "{text}");
        }
    }
}
