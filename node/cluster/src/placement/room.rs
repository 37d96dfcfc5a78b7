//! Whether the rest of a cluster can take over from a node.

use bytesize::ByteSize;
use headrace_proto::{
    Error, Kind, NodeId, Result,
    placement::{Map, MemberState},
};

/// Refuses a drain of `node` that would cost replicas or evict data. With `force` it only needs some node to remain.
///
/// `used_bytes` is what all nodes hold together, this one included.
pub fn check_drain(map: &Map, node: NodeId, used_bytes: u64, force: bool) -> Result<()> {
    let others = || map.members.iter().filter(|member| member.id != node && member.state == MemberState::Up);
    let (count, room) = (others().count(), others().map(|member| member.capacity_bytes).sum());
    let problem = if count == 0 {
        "no other node is up to take its data; add a node first".to_owned()
    } else if force {
        return Ok(());
    } else if count < map.replicas.into() {
        format!(
            "{count} other node(s) cannot hold {} replicas; add a node, or force the drain to keep fewer",
            map.replicas
        )
    } else if used_bytes > room {
        let (used, room) = (ByteSize(used_bytes), ByteSize(room));
        format!(
            "the cluster holds {used} and the other nodes have room for {room}; add capacity, or force the drain to evict the rest"
        )
    } else {
        return Ok(());
    };
    Err(Error::new(Kind::Full, format!("the node was not drained: {problem}")))
}
