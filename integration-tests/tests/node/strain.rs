//! The strain checks on each transport. `HEADRACE_TEST_FULL_SIZE=1` runs them at sizes that are too slow for CI.

use std::time::Duration;

use headrace::Transport;
use headrace_integration_tests::{
    Certificate, Content, KIB, Network, Node, NodeSpec, create_bucket, quick_or_full, runtime,
    strain::{Rig, load, outages, stalls},
};

fn rig(spec: NodeSpec, transport: Transport) -> Rig {
    Rig {
        spec,
        transport,
        batch_keys: quick_or_full(5_000, 50_000),
        small_gets: quick_or_full(20_000, 1_000_000),
        stalled_clients: quick_or_full(30, 1000),
    }
}

macro_rules! on_each_transport {
    ($($module:ident::$check:ident $(after $prepare:ident)?,)*) => {
        on_each_transport!(@ tcp, rig(Node::spec(), Transport::Tcp), $($module $check $($prepare)?,)*);
        on_each_transport!(@ local, rig(Node::spec(), Transport::Local), $($module $check $($prepare)?,)*);
        on_each_transport!(
            @ tls, rig(Node::spec().tls(&Certificate::authority().issue(&["cache.test"], 1)), Transport::Tcp),
            $($module $check $($prepare)?,)*
        );
    };
    (@ $name:ident, $rig:expr, $($module:ident $check:ident $($prepare:ident)?,)*) => {
        mod $name {
            use super::*;
            $(
                #[test]
                fn $check() {
                    Network::isolated(|_network| {
                        $(_network.$prepare();)?
                        $module::$check(&$rig);
                    });
                }
            )*
        }
    };
}

on_each_transport! {
    stalls::a_client_stopped_in_a_get_while_the_cache_turns_over_gets_right_bytes_or_an_error,
    stalls::clients_that_stall_shut_nobody_out_and_leave_nothing_behind,
    outages::a_node_killed_under_load_ends_calls_in_time_frees_their_memory_and_is_found_elsewhere,
    load::a_large_batch_on_a_slow_link_finishes_during_eviction after slow_down_loopback,
    load::many_small_gets_leave_sockets_and_memory_flat,
    load::ten_times_too_much_load_slows_calls_or_times_them_out_in_bounded_memory,
}

mod long {
    use super::*;

    #[test]
    fn a_batch_whose_window_takes_longer_than_the_timeout_has_every_key() {
        Network::isolated(|network| {
            let (node, keys) = (Node::start(), (0..600).map(|number| number.to_string()).collect::<Vec<_>>());
            let bytes = Content::new(1, 256 * KIB).bytes();
            runtime().block_on(async {
                let bucket = create_bucket(&node.client(), "slow").await;
                let items = keys.iter().map(|key| (key, bytes.clone())).collect();
                assert!(bucket.put_many(items, Default::default()).await.iter().all(Result::is_ok));
                // 256 of them take 13 s.
                network.slow_down_loopback();
                for keys in [&keys[..200], &keys] {
                    for found in bucket.with_timeout(Duration::from_secs(5)).get_many(keys).await {
                        assert!(found.unwrap().is_some_and(|found| found == bytes));
                    }
                }
            });
        });
    }
}
