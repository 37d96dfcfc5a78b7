//! Divides what is left of one bucket's quota among the nodes.

use headrace_proto::{CHUNK_BYTES, Partition, placement::Map};

use super::{Limit, Usage};
use crate::rules::Rule;

/// A bucket is full once a write does not fit, and stays so while less than one part in this many of its quota is free.
/// Meanwhile each node makes room by itself, and no write waits for the others.
const FULL_PARTS: i64 = 16;
/// The same for a bucket that keeps, in which a node then refuses although others may have a little room.
const KEPT_FULL_PARTS: i64 = 256;
/// A chunk with its key and checksums.
const LARGEST_RECORD_BYTES: i64 = CHUNK_BYTES as i64 + (16 << 10);

/// How often a byte that member `me` holds of a partition counts against its bucket's quota.
///
/// A partition's weights add up to its replicas. So a copy that is arriving, or that is yet to be dropped, takes no
/// quota, and the room of a replica that is away stays reserved.
pub fn quota_weight(map: &Map, me: Option<u16>, partition: Partition) -> f64 {
    let placement = map.placement(partition);
    if !placement.owner(me).is_some_and(|owner| owner.complete) {
        return 0.0;
    }
    placement.homes.len() as f64 / placement.owners.iter().filter(|owner| owner.complete).count() as f64
}

/// The part of all writes that each member takes.
pub fn shares(map: &Map) -> Vec<f64> {
    let mut shares = vec![0.0; map.members.len()];
    for placement in &map.placements {
        for owner in &placement.owners {
            shares[usize::from(owner.member)] += 1.0 / (placement.owners.len() * map.placements.len()) as f64;
        }
    }
    shares
}

/// A limit for each of `parts`, which are nodes' reports with their shares. `bucket` has the settings to go by.
/// Without `may_trim`, nothing is taken from a bucket that is over its quota. `is_full` is kept between rounds.
pub(super) fn divide(bucket: &Usage, may_trim: bool, is_full: &mut bool, parts: &[(Usage, f64)]) -> Vec<Limit> {
    let quota = bucket.quota_bytes.min(i64::MAX as u64 / 2) as i64;
    let mut free = quota - parts.iter().map(|(usage, _)| usage.counted_bytes as i64).sum::<i64>();
    let is_nearly_full = match bucket.keeps {
        true => free < LARGEST_RECORD_BYTES.min(quota / KEPT_FULL_PARTS),
        false => free < quota / FULL_PARTS,
    };
    *is_full = is_nearly_full && (*is_full || free <= 0 || parts.iter().any(|(it, _)| it.wanted_bytes as i64 > free));

    // Waiting writers come first, and get half of the rest, so that an uneven load needs few rounds.
    let mut is_served = Vec::new();
    for (usage, _) in parts {
        let fits = (1..=free).contains(&(usage.wanted_bytes as i64));
        free -= if fits { usage.wanted_bytes as i64 } else { 0 };
        is_served.push(fits);
    }
    let served = is_served.iter().filter(|is_served| **is_served).count() as i64;
    let bonus = (free / 2).checked_div(served).unwrap_or(0);
    free -= bonus * served;

    let over_share = |(usage, share): &(Usage, f64)| usage.counted_bytes as i64 - (quota as f64 * share) as i64;
    let total_over_share: i64 = parts.iter().map(|part| over_share(part).max(0)).sum();
    let limit = |(part @ (usage, share), is_served): (&(Usage, f64), bool)| {
        let (wanted, counted) = (usage.wanted_bytes as i64, usage.counted_bytes as i64);
        let mut room = match free {
            0.. => (free as f64 * share) as i64 + if is_served { wanted + bonus } else { 0 },
            _ if may_trim => (free as f64 * over_share(part).max(0) as f64 / total_over_share.max(1) as f64) as i64,
            _ => 0,
        };
        let is_final = *is_full || (wanted > 0 && !is_served);
        if is_final && !bucket.keeps {
            // A node below its share grows in steps, for which the next round trims the nodes that are above theirs.
            let step = ((quota as f64 * share) as i64 / FULL_PARTS).max(wanted).min(-over_share(part));
            room = room.max(step).max(LARGEST_RECORD_BYTES.min(quota) - counted);
        }
        if !Rule::LowerSharesLate.holds() {
            return Limit { level_bytes: usage.level_bytes - over_share(part), is_final: true };
        }
        Limit { level_bytes: usage.level_bytes + room, is_final }
    };
    parts.iter().zip(is_served).map(limit).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: i64 = 1 << 30;

    /// Two equal nodes with a quota of 160 GiB. All figures are in GiB.
    fn rooms(keeps: bool, may_trim: bool, counted_and_wanted: [(i64, i64); 2]) -> Vec<(i64, bool)> {
        rooms_after(false, keeps, may_trim, counted_and_wanted)
    }

    fn rooms_after(
        mut was_full: bool,
        keeps: bool,
        may_trim: bool,
        counted_and_wanted: [(i64, i64); 2],
    ) -> Vec<(i64, bool)> {
        let bucket = Usage { quota_bytes: 160 * GIB as u64, keeps, ..Usage::default() };
        let parts = counted_and_wanted.map(|(counted, wanted)| {
            (Usage { counted_bytes: (counted * GIB) as u64, wanted_bytes: (wanted * GIB) as u64, ..bucket }, 0.5)
        });
        divide(&bucket, may_trim, &mut was_full, &parts)
            .into_iter()
            .map(|limit| (limit.level_bytes / GIB, limit.is_final))
            .collect()
    }

    #[test]
    fn a_node_over_its_share_keeps_all_and_grows_while_the_cluster_has_room() {
        assert_eq!(rooms(false, true, [(140, 0), (0, 0)]), [(10, false), (10, false)]);
        assert_eq!(rooms(false, true, [(140, 4), (0, 0)]), [(16, false), (4, false)]);
    }

    #[test]
    fn a_bucket_is_full_from_when_a_write_does_not_fit_until_it_has_room_to_spare() {
        assert_eq!(rooms(false, true, [(78, 0), (78, 0)]), [(2, false), (2, false)]);
        assert_eq!(rooms_after(true, false, true, [(78, 0), (78, 0)]), [(2, true), (2, true)]);
        assert_eq!(rooms_after(true, false, true, [(70, 0), (70, 0)]), [(10, false), (10, false)]);
    }

    #[test]
    fn in_a_full_bucket_the_nodes_move_towards_their_shares() {
        assert_eq!(rooms(false, true, [(160, 1), (0, 0)]), [(0, true), (5, true)]);
        assert_eq!(rooms(false, true, [(160, 0), (5, 0)]), [(-5, true), (5, true)]);
    }

    #[test]
    fn a_bucket_that_keeps_fills_to_the_end_and_is_trimmed_only_on_purpose() {
        assert_eq!(rooms(true, false, [(100, 2), (58, 1)]), [(2, false), (0, true)]);
        assert_eq!(rooms(true, false, [(100, 0), (70, 0)]), [(0, true), (0, true)]);
        assert_eq!(rooms(true, true, [(100, 0), (70, 0)]), [(-10, true), (0, true)]);
    }
}
