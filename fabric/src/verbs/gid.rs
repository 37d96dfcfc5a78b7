//! Chooses among a port's addresses (GIDs), and which local NIC talks to which remote one. Free of I/O.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv6Addr};

use sideway::ibverbs::address::GidType;

/// A NIC's address. On RoCE it is an IP address of the NIC's interface, with IPv4 mapped into IPv6.
pub type Gid = Ipv6Addr;

/// One used slot of a port's GID table. Indexes have gaps, and move when addresses or links change.
#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    pub index: u8,
    pub gid: Gid,
    pub kind: GidType,
}

/// The entry most likely to reach `near`, which is an address of this host or of the peer.
pub(super) fn choose(table: &[Entry], near: IpAddr) -> Option<Entry> {
    let near = match near {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    };
    let rank = |entry: &Entry| {
        let is_routable = entry.kind != GidType::RoceV1;
        let is_global = !entry.gid.is_unicast_link_local();
        let in_scope = is_global || near.is_unicast_link_local();
        (is_routable, entry.gid == near, in_scope, closeness(entry.gid, near), is_global, Reverse(entry.index))
    };
    table.iter().copied().filter(|entry| !entry.gid.is_unspecified()).max_by_key(rank)
}

/// Whether two addresses are of one family, then how many leading bits of their subnets they share.
fn closeness(a: Gid, b: Gid) -> (bool, u32) {
    let same_family = a.to_ipv4_mapped().is_some() == b.to_ipv4_mapped().is_some();
    (same_family, (a.to_bits() ^ b.to_bits()).leading_zeros().min(subnet_bits(a)))
}

/// A GID has no netmask, so this goes by the usual ones, /24 and /64.
fn subnet_bits(gid: Gid) -> u32 {
    if gid.to_ipv4_mapped().is_some() { 96 + 24 } else { 64 }
}

/// Whether two addresses probably reach each other without a router.
pub fn share_subnet(a: Gid, b: Gid) -> bool {
    closeness(a, b) == (true, subnet_bits(a))
}

/// Pairs of (local, remote) positions that use every NIC of both sides. Each NIC of the side that has more goes with
/// the closest of the other's, and equally close ones take turns.
pub fn pair_up(local: &[Gid], remote: &[Gid]) -> Vec<(usize, usize)> {
    if local.len() < remote.len() {
        return pair_up(remote, local).into_iter().map(|(remote, local)| (local, remote)).collect();
    }
    let mut uses = vec![0; remote.len()];
    let pair = |(position, &gid)| {
        let best = (0..remote.len()).min_by_key(|&other| (Reverse(closeness(gid, remote[other])), uses[other]))?;
        uses[best] += 1;
        Some((position, best))
    };
    local.iter().enumerate().filter_map(pair).collect()
}

#[cfg(test)]
mod tests {
    use GidType::{InfiniBand, RoceV1, RoceV2};

    use super::*;

    fn chosen(table: &[(u8, &str, GidType)], near: &str) -> Option<u8> {
        let table: Vec<_> =
            table.iter().map(|&(index, gid, kind)| Entry { index, gid: gid.parse().unwrap(), kind }).collect();
        choose(&table, near.parse().unwrap()).map(|entry| entry.index)
    }

    #[test]
    fn roce_v2_on_the_address_wins_over_earlier_entries_and_across_gaps() {
        let table = [
            (0, "fe80::1", RoceV1),
            (1, "fe80::1", RoceV2),
            (4, "::ffff:192.0.2.7", RoceV2),
            (8, "::ffff:192.0.2.1", RoceV1),
            (9, "::ffff:192.0.2.1", RoceV2),
            (12, "::ffff:198.51.100.1", RoceV2),
            (13, "2001:db8::1", RoceV2),
        ];
        assert_eq!(chosen(&table, "192.0.2.1"), Some(9));
        assert_eq!(chosen(&table, "198.51.100.200"), Some(12));
        assert_eq!(chosen(&table, "2001:db8::2"), Some(13));
        assert_eq!(chosen(&table, "::"), Some(13));
        assert_eq!(chosen(&table, "fe80::2"), Some(1));
    }

    #[test]
    fn a_global_address_of_the_other_family_wins_over_a_link_local_one() {
        let ipv6_only = [(0, "fe80::1", RoceV2), (3, "2001:db8::1", RoceV2)];
        assert_eq!(chosen(&ipv6_only, "192.0.2.1"), Some(3));
        let ipv4_only = [(0, "fe80::1", RoceV2), (1, "::ffff:192.0.2.1", RoceV2)];
        assert_eq!(chosen(&ipv4_only, "2001:db8::2"), Some(1));
    }

    #[test]
    fn lesser_entries_serve_when_there_is_nothing_else() {
        assert_eq!(chosen(&[(0, "fe80::2:c903:1", InfiniBand)], "192.0.2.1"), Some(0));
        assert_eq!(chosen(&[(0, "::", RoceV2), (2, "::ffff:192.0.2.1", RoceV1)], "192.0.2.1"), Some(2));
        assert_eq!(chosen(&[(0, "::", RoceV2)], "192.0.2.1"), None);
    }

    #[test]
    fn pairs_follow_subnets_and_spread_within_one() {
        let gids =
            |tails: &[&str]| tails.iter().map(|tail| format!("::ffff:{tail}").parse().unwrap()).collect::<Vec<_>>();
        let rails = gids(&["192.0.2.1", "198.51.100.1"]);
        assert_eq!(pair_up(&rails, &gids(&["198.51.100.2", "192.0.2.2"])), [(0, 1), (1, 0)]);
        let flat = gids(&["192.0.2.1", "192.0.2.2", "192.0.2.3", "192.0.2.4"]);
        assert_eq!(pair_up(&gids(&["192.0.2.5", "192.0.2.200"]), &flat), [(0, 0), (1, 1), (0, 2), (1, 3)]);
        assert_eq!(pair_up(&rails, &[]), []);
    }
}
