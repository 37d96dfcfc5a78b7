//! Puts and deletes of one key that follow each other as closely as they can.

use futures::future::join_all;

use crate::{Content, KIB, Node, PATIENCE, create_bucket};

/// Puts and deletes keys of several sizes for so many `rounds`, puts each once more, and kills and restarts the node.
pub async fn expect_last_puts_after_tight_loops(node: &mut Node, rounds: u64) {
    let bucket = &create_bucket(&node.client(), "loops").await.with_timeout(PATIENCE);
    // The large key's writes queue up in front of the others'.
    let loops = [0, 100, 60 * KIB, 100 * KIB, 1024 * KIB].map(|len| async move {
        let key = len.to_string();
        for round in 0..rounds {
            Content::new(round, len).put(bucket, &key).await;
            assert_eq!(bucket.delete(&key).await, Ok(true));
        }
        (Content::new(rounds, len).put(bucket, &key).await, key)
    });
    let last = join_all(loops).await;
    bucket.put("deleted", "bytes").await.unwrap();
    bucket.delete("deleted").await.unwrap();
    node.restart();
    for (content, key) in last {
        content.expect_at(bucket, &key).await;
    }
    assert_eq!(bucket.get("deleted").await, Ok(None));
}
