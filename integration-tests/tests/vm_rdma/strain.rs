//! The strain checks over RDMA. The emulated machine is slow, which also makes its link a slow one.

use headrace::Transport;
use headrace_integration_tests::{
    Node, Target, in_own_process,
    strain::{Rig, load, outages, stalls},
};

use crate::NIC_ADDRESS;

/// Each client of the SDK pins 32 MiB, so [`crate::access`] has a thousand links without it.
fn rig() -> Rig {
    let spec = Node::spec().trusted_ip(NIC_ADDRESS);
    Rig { spec, transport: Transport::Rdma, batch_keys: 50_000, small_gets: 100_000, stalled_clients: 6 }
}

mod long {
    use super::*;

    macro_rules! over_rdma {
        ($($module:ident::$check:ident,)*) => {$(
            #[test]
            fn $check() {
                Target::release();
                in_own_process(|| $module::$check(&rig()));
            }
        )*};
    }

    over_rdma! {
        stalls::a_client_stopped_in_a_get_while_the_cache_turns_over_gets_right_bytes_or_an_error,
        stalls::clients_that_stall_shut_nobody_out_and_leave_nothing_behind,
        outages::a_node_killed_under_load_ends_calls_in_time_frees_their_memory_and_is_found_elsewhere,
        load::a_large_batch_on_a_slow_link_finishes_during_eviction,
        load::many_small_gets_leave_sockets_and_memory_flat,
        load::ten_times_too_much_load_slows_calls_or_times_them_out_in_bounded_memory,
    }
}
