//! What calls on a mutable bucket returned, and whether that keeps the promises. Free of I/O.

use std::collections::HashMap;

use crate::Content;

/// When a write that failed with an unknown outcome is sure to have ended.
const NEVER: u64 = u64::MAX;

/// One call. Times are ticks of one counter, from 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Call {
    pub key: usize,
    pub start: u64,
    pub end: u64,
    pub action: Action,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// A put of content that no other put has, or a delete.
    Write(Option<Content>, Outcome),
    /// A get that returned this, or missed.
    Read(Option<Content>),
    /// A get that returned bytes which are no content.
    ReadGarbage,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Acknowledged,
    /// It may take effect at any later time.
    Unknown,
    /// The error said that it had no effect.
    Refused,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Violation {
    /// No put to that key, begun by then and not refused, had these bytes.
    Wrong { get: Call },
    /// The get began after a write that replaced these bytes was acknowledged.
    Stale { get: Call, put: Call, replaced_by: Call },
    /// The get missed, although no delete can have come after this acknowledged put.
    Lost { get: Call, put: Call },
}

#[derive(Default)]
pub struct History {
    pub(crate) calls: Vec<Call>,
}

impl History {
    /// Panics at a wrong, stale or lost object.
    #[track_caller]
    pub fn check(&self) {
        self.check_but_for(|_| false);
    }

    /// For buckets that promise less.
    #[track_caller]
    pub fn check_but_for(&self, is_allowed: fn(&Violation) -> bool) {
        let (allowed, violations): (Vec<_>, Vec<_>) = self.violations().into_iter().partition(is_allowed);
        assert!(
            violations.is_empty(),
            "{} broken promises: {:#?}",
            violations.len(),
            &violations[..violations.len().min(3)]
        );
        let hits = self.calls.iter().filter(|call| matches!(call.action, Action::Read(Some(_)))).count();
        let failed = |call: &&Call| matches!(call.action, Action::Write(_, Outcome::Unknown | Outcome::Refused));
        println!(
            "checked {} calls: {hits} hits, {} failed writes, {} excused",
            self.calls.len(),
            self.calls.iter().filter(failed).count(),
            allowed.len()
        );
        assert!(hits > 0, "no get hit, so the history shows nothing");
    }

    pub fn violations(&self) -> Vec<Violation> {
        let mut by_key: HashMap<_, Vec<_>> = HashMap::new();
        self.calls.iter().for_each(|call| by_key.entry(call.key).or_default().push(*call));
        by_key.into_values().flat_map(violations_of_one_key).collect()
    }
}

fn violations_of_one_key(mut calls: Vec<Call>) -> Vec<Violation> {
    calls.sort_by_key(|call| call.end);
    // Each write that may have had an effect, with the time by which it surely had.
    let (mut puts, mut deletes) = (HashMap::new(), Vec::new());
    for call in &calls {
        let Action::Write(content, outcome @ (Outcome::Acknowledged | Outcome::Unknown)) = call.action else {
            continue;
        };
        let write = (*call, if outcome == Outcome::Acknowledged { call.end } else { NEVER });
        match content {
            Some(content) => drop(puts.insert(content, write)),
            None => deletes.push(write),
        }
    }

    // After each acknowledgement, the acknowledged write that began last. It replaced all that had taken effect by then.
    let mut latest: Vec<(u64, Call)> = Vec::new();
    let mut violations = Vec::new();
    for call in calls {
        let before = latest[..latest.partition_point(|(acknowledged, _)| *acknowledged < call.start)].last();
        let (get, newest) = (call, before.map(|(_, write)| *write));
        match call.action {
            Action::Write(_, Outcome::Acknowledged) => {
                if latest.last().is_none_or(|(_, write)| write.start < call.start) {
                    latest.push((call.end, call));
                }
            }
            Action::Write(..) => {}
            Action::ReadGarbage => violations.push(Violation::Wrong { get }),
            Action::Read(Some(content)) => match puts.get_mut(&content).filter(|(put, _)| put.start < get.end) {
                None => violations.push(Violation::Wrong { get }),
                Some((put, in_effect_by)) => {
                    *in_effect_by = get.end.min(*in_effect_by);
                    let replaced_by = newest.filter(|write| *in_effect_by < write.start);
                    violations.extend(replaced_by.map(|replaced_by| Violation::Stale { get, put: *put, replaced_by }));
                }
            },
            Action::Read(None) => {
                let explained =
                    |put: &Call| deletes.iter().any(|(delete, by)| delete.start < get.end && *by > put.start);
                violations.extend(newest.filter(|put| !explained(put)).map(|put| Violation::Lost { get, put }));
            }
        }
    }
    violations
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Judges calls such as `put1 1 2` and `get1 3 4`: what, with which content, from when to when. Content 0 is a
    /// delete or a miss. `try` is a write of unknown outcome, and `not` a refused one.
    fn verdict(calls: &str) -> Vec<&'static str> {
        let call = |text: &str| {
            let numbers: Vec<u64> = text[3..].split(' ').map(|number| number.parse().unwrap()).collect();
            let content = (numbers[0] > 0).then(|| Content::new(numbers[0], 16));
            let action = match &text[..3] {
                "put" => Action::Write(content, Outcome::Acknowledged),
                "try" => Action::Write(content, Outcome::Unknown),
                "not" => Action::Write(content, Outcome::Refused),
                "get" => Action::Read(content),
                _ => Action::ReadGarbage,
            };
            Call { key: 0, start: numbers[1], end: numbers[2], action }
        };
        let name = |violation| match violation {
            Violation::Wrong { .. } => "wrong",
            Violation::Stale { .. } => "stale",
            Violation::Lost { .. } => "lost",
        };
        History { calls: calls.split(", ").map(call).collect() }.violations().into_iter().map(name).collect()
    }

    #[test]
    fn each_broken_promise_is_found() {
        for (calls, expected) in [
            ("put1 1 2, bad0 3 4", "wrong"),
            ("put1 1 2, get2 3 4", "wrong"),
            ("get1 1 2, put1 3 4", "wrong"),
            ("not1 1 2, get1 3 4", "wrong"),
            ("put1 1 2, put2 3 4, get1 5 6", "stale"),
            ("put1 1 2, put0 3 4, get1 5 6", "stale"),
            ("try1 1 2, get1 3 4, put2 5 6, get1 7 8", "stale"),
            ("put3 1 7, put1 2 3, put2 4 5, get1 8 9", "stale"),
            ("put1 1 2, get0 3 4", "lost"),
            ("put0 1 2, put1 3 4, not0 5 6, get0 7 8, put0 9 10", "lost"),
        ] {
            assert_eq!(verdict(calls), [expected], "{calls}");
        }
    }

    #[test]
    fn races_and_late_effects_are_allowed() {
        for calls in [
            "get0 1 3, put1 2 4, get1 5 6",
            "put1 1 2, put2 3 5, get1 4 6",
            "put1 1 3, put2 2 4, get1 5 6",
            "try1 1 2, put2 3 4, get1 5 6",
            "try0 1 2, put1 3 4, get0 5 6",
            "put1 1 2, put0 3 4, get0 5 6",
        ] {
            assert_eq!(verdict(calls), [""; 0], "{calls}");
        }
    }
}
