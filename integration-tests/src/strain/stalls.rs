//! Clients that stop. Between calls of `block_on` a runtime does nothing, as if its process were stopped.

use std::{pin::Pin, time::Duration};

use futures::future::join_all;
use headrace::{CHUNK_BYTES, Transport};
use tokio::{runtime::Runtime, time::timeout};

use super::{Rig, SMALL_CAPACITY, expect_passing, put_numbered, turn_over};
use crate::{Content, KIB, MIB, Node, allow_many_files, block_on, create_bucket, runtime, wait_until};

pub fn a_client_stopped_in_a_get_while_the_cache_turns_over_gets_right_bytes_or_an_error(rig: &Rig) {
    let node = rig.spec.clone().flag("--capacity", SMALL_CAPACITY).start();
    let (stopped, client) = (runtime(), rig.client(node.config()));
    let lens = [4 * KIB, MIB, MIB, CHUNK_BYTES, CHUNK_BYTES, CHUNK_BYTES + 1];
    let old: Vec<_> = (0..).zip(lens).map(|(seed, len)| Content::new(seed, len)).collect();
    let (bucket, keys) = stopped.block_on(async {
        let bucket = create_bucket(&client, "turnover").await;
        let keys = put_numbered(&bucket, &old).await;
        // Some come from the memory tier, and some from the drive.
        for at in [1, 3] {
            old[at].expect_at(&bucket, &keys[at]).await;
        }
        (bucket, keys)
    });
    let items = keys.iter().zip(lens).map(|(key, len)| (key, client.allocate(len).unwrap())).collect();
    let mut gets = Box::pin(async { tokio::join!(bucket.get_many_into(items), bucket.get_many(&keys)) });
    send_and_stop(&stopped, &node, gets.as_mut());

    let new = |old: &Content| Content::new(old.seed + 100, old.len);
    block_on(async {
        let bucket = rig.client(node.config()).bucket("turnover");
        turn_over(&node, "turnover").await;
        for (key, old) in keys.iter().zip(&old) {
            new(old).put(&bucket, key).await;
        }
    });

    let (filled, fresh) = stopped.block_on(gets);
    let filled = filled.into_iter().map(|(buffer, found)| Ok(found?.map(|len| buffer.freeze().slice(..len))));
    for (found, old) in filled.chain(fresh).zip(old.iter().cycle()) {
        match found {
            Ok(Some(bytes)) if bytes == old.bytes() => {}
            Ok(Some(bytes)) => new(old).check(&bytes),
            Ok(None) => {}
            Err(error) => expect_passing(&error),
        }
    }
    stopped.block_on(new(&old[5]).expect_at(&bucket, &keys[5]));
}

pub fn clients_that_stall_shut_nobody_out_and_leave_nothing_behind(rig: &Rig) {
    allow_many_files();
    let node = rig.spec.clone().start();
    let sockets_before = node.open_sockets();
    let (large, small) = (Content::new(1, CHUNK_BYTES), Content::new(2, 100));
    block_on(async {
        let bucket = create_bucket(&rig.client(node.config()), "stalled").await;
        large.put(&bucket, "large").await;
        small.put(&bucket, "small").await;
    });

    let stopped = runtime();
    let buckets: Vec<_> = (0..rig.stalled_clients).map(|_| rig.client(node.config()).bucket("stalled")).collect();
    for some in buckets.chunks(20) {
        stopped.block_on(join_all(some.iter().map(|bucket| small.expect_at(bucket, "small"))));
    }
    let bytes = &large.bytes();
    let mut calls = Box::pin(join_all(buckets.iter().enumerate().map(async |(number, bucket)| match number % 3 {
        0 => small.expect_at(bucket, "small").await,
        // More than a socket holds. Reads of different parts share no memory on the node.
        1 => drop(join_all((1..4).map(|at| bucket.get_range("large", ((number % 64 + at) * 8 * KIB) as u64..))).await),
        _ => drop(bucket.put_many(vec![("half", bytes.clone()); 3], Default::default()).await),
    })));
    send_and_stop(&stopped, &node, calls.as_mut());

    block_on(async {
        let bucket = rig.client(node.config()).bucket("stalled");
        small.expect_at(&bucket, "small").await;
        Content::new(3, CHUNK_BYTES).put(&bucket, "new").await.expect_at(&bucket, "new").await;
    });
    // On RDMA a transfer needs nothing from the client's process, so none is left waiting.
    if rig.transport != Transport::Rdma {
        wait_until("a stalled session is reset", || node.log().contains("reset a session").then_some(()));
    }
    node.expect_memory_within_bound(rig.stalled_clients);

    drop(calls);
    drop((buckets, stopped));
    wait_until("their sockets are closed", || (node.open_sockets() <= sockets_before).then_some(()));
}

/// Lets `calls` send their requests, and no more: the node answers once their runtime has stopped.
fn send_and_stop(runtime: &Runtime, node: &Node, mut calls: Pin<&mut impl Future>) {
    node.pause();
    for _ in 0..10 {
        let ended = runtime.block_on(async { timeout(Duration::from_millis(20), &mut calls).await });
        assert!(ended.is_err(), "calls ended without the node");
    }
    node.resume();
}
