//! Runs real engines on a fake clock, network, disk and etcd under seeded faults, and checks what clients saw.
//!
//! `HEADRACE_SIM_SEEDS=0..100000` chooses the seeds. A failure names its seed, and that seed replays it exactly.

mod clients;
mod driver;
mod etcd;
mod faults;
mod history;
mod machine;
mod moves;
mod objects;
mod store;
mod tasks;
mod world;

use std::{cell::Cell, ops::Range};

use self::{
    faults::Weather,
    history::{Tally, Violation},
    world::World,
};
use crate::rules::Rule;

thread_local! {
    /// The rule that engines on this thread ignore.
    pub(crate) static BROKEN_RULE: Cell<Option<Rule>> = const { Cell::new(None) };
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("HEADRACE_SIM_SEEDS") else { return 0..1000 };
    let range = text.split_once("..").and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
    range.expect("HEADRACE_SIM_SEEDS is a range, such as 0..100000")
}

fn run_all(seeds: Range<u64>, weather: Weather) -> Tally {
    let mut tally = Tally::default();
    let failures = seeds.filter_map(|seed| Some((seed, World::new(seed, weather).run(&mut tally).err()?)));
    let failures: Vec<_> = failures.take(10).collect();
    assert!(failures.is_empty(), "these seeds fail: {failures:?}");
    println!("{tally:?}");
    tally
}

#[test]
fn promises_hold_under_faults() {
    let tally = run_all(seeds(), Weather::Stormy);
    // A cluster that answered nothing would keep every promise.
    let per_seed = |count: u64| count / seeds().count() as u64;
    assert!(per_seed(tally.hits) > 50 && per_seed(tally.acknowledged) > 50, "{tally:?}");
    assert!(per_seed(tally.objects_found) > 20 && per_seed(tally.objects_kept) > 4, "{tally:?}");
}

#[test]
fn joins_drains_and_rolling_restarts_fail_no_write_and_fence_nobody() {
    let tally = run_all(0..200, Weather::Calm);
    assert_eq!(tally.unknown, 0);
    assert!(tally.longest_gap < world::TIMING.fence / 2, "{tally:?}");
    assert!(tally.maps > 200 * 8, "{tally:?}");
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(run_all(7..8, Weather::Stormy), run_all(7..8, Weather::Stormy));
}

fn fails_without(rule: Rule, is_expected: fn(&Violation) -> bool) {
    BROKEN_RULE.set(Some(rule));
    let mut violations =
        (0..1000).filter_map(|seed| World::new(seed, Weather::Stormy).run(&mut Tally::default()).err());
    let found = violations.any(|violation| is_expected(&violation));
    BROKEN_RULE.set(None);
    assert!(found, "no seed noticed that {rule:?} was taken out");
}

fn is_stale(violation: &Violation) -> bool {
    matches!(violation, Violation::Stale { .. })
}

#[test]
fn gets_are_stale_unless_the_orderer_waits_for_all_owners() {
    fails_without(Rule::WaitForFollowers, is_stale);
}

#[test]
fn gets_are_stale_unless_newcomers_start_empty() {
    fails_without(Rule::DropOldHeads, is_stale);
}

#[test]
fn puts_are_lost_unless_an_absent_owner_is_waited_for() {
    fails_without(Rule::WaitForGrace, |violation| matches!(violation, Violation::Lost { .. }));
}

#[test]
fn gets_are_stale_unless_a_node_stops_serving_an_unconfirmed_map() {
    fails_without(Rule::ServeUnderLease, is_stale);
}

#[test]
fn gets_are_stale_unless_a_new_orderer_waits_for_the_old_one() {
    fails_without(Rule::WaitForOldOrderer, is_stale);
}

#[test]
fn misses_are_false_unless_a_node_with_a_newer_map_says_so() {
    fails_without(Rule::MissUnderNewestMap, |violation| matches!(violation, Violation::FalseMiss(..)));
}

#[test]
fn evictions_miss_copies_unless_a_node_with_a_newer_map_says_so() {
    fails_without(Rule::MissUnderNewestMap, |violation| matches!(violation, Violation::NotEvicted(..)));
}

#[test]
fn objects_are_lost_if_a_node_is_held_to_its_share_of_a_quota_at_once() {
    fails_without(Rule::LowerSharesLate, |violation| matches!(violation, Violation::ObjectLost(..)));
}

#[test]
fn pins_are_lost_unless_a_write_by_an_old_map_is_refused() {
    fails_without(Rule::WriteToEveryOwner, |violation| matches!(violation, Violation::PinLost(..)));
}
