//! Decides what needs attention, and sums that up in the verdict of the status page and of `afterwrite status`.

use jiff::Timestamp;

use super::losses::{Loss, LossKind};
use super::wire::{Finding, Level, Part, Verdict};
use crate::metrics::Totals;

/// A part whose oldest undelivered point is older than this is lagging.
const LAGGING_SECONDS: f64 = 60.0;
/// A sink that keeps a send waiting for longer than this is not answering.
pub(super) const UNANSWERED_SECONDS: f64 = 5.0;
/// A warning that has not come again for so long stays with its part, and is no finding.
const RECENT_SECONDS: f64 = 3600.0;
/// How many findings the verdict names.
const MAX_NAMED: usize = 2;

/// Puts a number before a noun, which gets an s unless the number is one.
pub(super) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Spells a duration in whole seconds.
fn rounded(seconds: f64) -> String {
    humantime::format_duration(std::time::Duration::from_secs(seconds as u64)).to_string()
}

impl Finding {
    /// Makes a finding from a clause that names the trouble, and a sentence with the next step.
    pub(super) fn new(level: Level, summary: String, advice: &str) -> Self {
        let mut text = format!("{summary}. {advice}").trim_end().to_owned();
        if let Some(first) = text.get_mut(..1) {
            first.make_ascii_uppercase();
        }
        Self { level, key: summary.clone(), summary, text, time: None, is_loss: false, part: None }
    }

    /// Adds a cause and its time, if those are known.
    pub(super) fn because(mut self, error: Option<(Timestamp, &str)>) -> Self {
        if let Some((time, cause)) = error {
            self.text += &format!(" The cause: {}.", cause.trim_end_matches('.'));
            self.time = Some(time);
        }
        self
    }

    /// Names the source, trigger or sink that the finding is about, and what about it.
    fn about(self, kind: &'static str, name: &str, what: &str) -> Self {
        Self { key: format!("{kind}/{name}/{what}"), part: Some((kind, name.into())), ..self }
    }

    /// Makes the finding for a loss. `may_name` says whether the caller may know a trigger's name.
    pub(super) fn of_loss(key: String, loss: &Loss, may_name: impl Fn(&str) -> bool) -> Self {
        let count = loss.count - loss.acknowledged;
        let named = |trigger: &str| subject("trigger", trigger, may_name(trigger));
        let finding = match &loss.kind {
            LossKind::Gaps { source, reason } => {
                let summary = format!("the source {source} has had {}", counted(count, "gap"));
                Self::new(Level::Bad, summary, advice_for_gaps(reason)).about("source", source, "")
            }
            LossKind::Dropped { trigger } => Self::new(
                Level::Bad,
                format!("{} has lost {} to a full journal", named(trigger), counted(count, "point")),
                "Fix the sink that lags, or raise journal.max_size. `afterwrite backfill` sends what a database still has.",
            )
            .about("trigger", trigger, ""),
            LossKind::ScriptErrors { trigger } => Self::new(
                Level::Bad,
                format!("the script of {} has failed {}", named(trigger), counted(count, "time")),
                "Its results may be missing. The log gives the line and the error.",
            )
            .about("trigger", trigger, ""),
            LossKind::Damage => Self::new(
                Level::Bad,
                "a part of the journal is damaged".into(),
                "Its points were passed over. Check the disk. `afterwrite backfill` sends what a database still has.",
            ),
        };
        Self { key, time: Some(loss.time), is_loss: true, ..finding }
    }
}

/// Returns the next step after a source's gaps, by the reason that their counter has.
fn advice_for_gaps(reason: &str) -> &'static str {
    match reason {
        "session_lost" => {
            "The broker no longer had its session, so messages from while it was away are missing. Turn on the broker's persistence."
        }
        "sequence" => {
            "Sparkplug's sequence numbers show that messages are missing. The log names the edge node."
        }
        _ => "Points may be missing. The log says where.",
    }
}

/// Returns the words by which a finding refers to a part.
fn subject(kind: &str, name: &str, may_name: bool) -> String {
    if may_name { format!("the {kind} {name}") } else { format!("a {kind} that you may not see") }
}

/// Returns the findings about one source, trigger or sink.
pub(super) fn of_part(kind: &'static str, part: &Part, totals: &Totals, may_name: bool) -> Vec<Finding> {
    let subject = subject(kind, &part.name, may_name);
    let error = part.error.as_ref().filter(|_| may_name).map(|error| (error.time, error.cause.as_str()));
    let mut findings = Vec::new();
    let mut add = |what: &str, finding: Finding| findings.push(finding.about(kind, &part.name, what));
    let of_state = |level, advice| Finding::new(level, format!("{subject} is {}", part.state), advice);
    let lag = part.lag_seconds.unwrap_or_default();
    match part.state.as_str() {
        "down" if kind == "source" => {
            add("down", of_state(Level::Bad, "It reads nothing, and keeps trying.").because(error));
        }
        "down" => {
            add(
                "down",
                of_state(
                    Level::Bad,
                    &format!(
                        "Its points are kept, and sent once it takes them. The oldest has waited for {}.",
                        rounded(lag)
                    ),
                )
                .because(error),
            );
        }
        "stopped" => add(
            "stopped",
            of_state(Level::Warn, "The points that come meanwhile are passed over. START TRIGGER starts it."),
        ),
        "halted" => add(
            "halted",
            of_state(Level::Bad, "Its points are kept. Fix its sink, and run START TRIGGER.").because(error),
        ),
        "set aside" | "invalid" => add("broken", of_state(Level::Bad, "It does not run.").because(error)),
        "removed" => {
            add(
                "removed",
                of_state(Level::Warn, "It still has points to deliver, which DROP TRIGGER discards."),
            );
        }
        _ if kind == "sink" && totals.unanswered_seconds > UNANSWERED_SECONDS => {
            let advice = format!(
                "A send has waited for {}. Its points are kept; check the receiver.",
                rounded(totals.unanswered_seconds)
            );
            add("unanswered", Finding::new(Level::Bad, format!("{subject} does not answer"), &advice));
        }
        _ if lag > LAGGING_SECONDS => {
            let advice = format!("Its oldest undelivered point has waited for {}.", rounded(lag));
            add("lagging", Finding::new(Level::Warn, format!("{subject} is lagging"), &advice));
        }
        _ => {}
    }
    if totals.read > 0 && totals.journalled == 0 {
        let advice = format!(
            "It has read {}. `afterwrite trace root` shows their paths.",
            counted(totals.read, "point")
        );
        add(
            "unmatched",
            Finding::new(Level::Warn, format!("no trigger has taken a point of {subject}"), &advice),
        );
    }
    if let Some(open) = totals.open_gaps.filter(|open| *open > 0) {
        let summary = format!("{subject} has {}", counted(open, "open gap"));
        add(
            "gaps",
            Finding::new(
                Level::Bad,
                summary,
                "`afterwrite sql \"SHOW GAPS\"` gives the times and devices, and says what the healing waits for.",
            ),
        );
    }
    for warning in part.warnings.iter().filter(|warning| warning.age_seconds < RECENT_SECONDS) {
        let example = warning
            .example
            .as_ref()
            .filter(|_| may_name)
            .map(|example| format!(" An example: {}.", example.trim_end_matches('.')))
            .unwrap_or_default();
        let advice = format!(
            "This has happened {}: {}.{example} To fix it, {}.",
            counted(warning.count, "time"),
            warning.message,
            warning.advice
        );
        let finding = Finding::new(
            Level::Warn,
            format!("{subject} warns about its data ({})", warning.reason),
            &advice,
        );
        let time = Timestamp::now()
            .checked_sub(std::time::Duration::from_secs(warning.age_seconds.max(0.0) as u64))
            .ok();
        add(warning.reason, Finding { time, ..finding });
    }
    if kind == "trigger" && totals.alerts_firing > 0 {
        let summary = format!("{subject} has {} firing", counted(totals.alerts_firing, "alert"));
        add("alerts", Finding::new(Level::Warn, summary, "`afterwrite sql \"SHOW ALERTS\"` lists them."));
    }
    findings
}

/// Sorts the findings with the worst first, and sums them up.
pub(super) fn verdict(findings: &mut [Finding]) -> Verdict {
    findings.sort_by_key(|finding| std::cmp::Reverse(finding.level));
    let Some(worst) = findings.first() else {
        return Verdict { level: Level::Good, text: "All is well".into() };
    };
    let mut named = Vec::from_iter(findings.iter().take(MAX_NAMED).map(|finding| finding.summary.clone()));
    if findings.len() > MAX_NAMED {
        named.push(format!("and {} more", findings.len() - MAX_NAMED));
    }
    Verdict { level: worst.level, text: format!("Needs attention: {}", named.join("; ")) }
}
