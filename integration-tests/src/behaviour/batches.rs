//! Calls on many keys.

use headrace::{CHUNK_BYTES, Kind, MAX_KEY_BYTES, PutOptions, Result};
use headrace_proto::grpc::MAX_LOOKUP_KEYS;

use super::{Scene, content_for};
use crate::{KIB, assert_fails};

pub async fn batches_have_a_result_per_key(scene: &Scene) {
    let bucket = &scene.bucket;
    let bad_key = "k".repeat(MAX_KEY_BYTES + 1);
    // The larger batch fills more than one window of requests and one lookup.
    for count in [6, MAX_LOOKUP_KEYS + 6] {
        // Odd positions are put, and position 2 is refused.
        let keys: Vec<_> =
            (0..count).map(|at| if at == 2 { bad_key.clone() } else { format!("{count}-{at}") }).collect();
        let content = |at: usize| content_for(&keys[at], at - 1);
        let expected: Vec<_> =
            (0..count).map(|at| if at == 2 { Err(Kind::Invalid) } else { Ok(at % 2 == 1) }).collect();

        let items = (1..count).step_by(2).map(|at| (&keys[at], content(at).bytes()));
        let items = [(&bad_key, "refused".into())].into_iter().chain(items).collect();
        let mut stored = bucket.put_many(items, PutOptions::default()).await;
        assert_fails(stored.remove(0), Kind::Invalid, &["1,024"]);
        assert_eq!(stored, vec![Ok(true); count / 2]);

        assert_eq!(outcomes(&bucket.exists_many(&keys).await, |exists| *exists), expected);
        let (objects, heads) = (bucket.get_many(&keys).await, bucket.stat_many(&keys).await);
        assert_eq!(outcomes(&objects, Option::is_some), expected);
        assert_eq!(outcomes(&heads, Option::is_some), expected);
        for at in (1..count).step_by(2) {
            content(at).check(&objects[at].clone().unwrap().unwrap());
            assert_eq!(heads[at].clone().unwrap().unwrap().size, content(at).len as u64);
        }

        assert_eq!(outcomes(&bucket.delete_many(&keys).await, |existed| *existed), expected);
        assert!(!bucket.exists_many(&keys).await.contains(&Ok(true)));
    }

    scene.put("taken", 10).await;
    let if_absent = PutOptions::default().if_absent(true);
    assert_eq!(bucket.put_many(vec![("taken", "a"), ("free", "b")], if_absent).await, [Ok(false), Ok(true)]);
    // The smaller value would overtake the larger one.
    let twice = || vec![("twice", vec![1; CHUNK_BYTES + 1]), ("other", vec![2]), ("twice", vec![3])];
    let keeps_first = bucket.info().await.unwrap().immutable;
    assert_eq!(bucket.put_many(twice(), PutOptions::default()).await, [Ok(true), Ok(true), Ok(!keeps_first)]);
    assert!(bucket.get("twice").await.unwrap().unwrap() == twice()[if keeps_first { 0 } else { 2 }].1);
    assert_eq!(bucket.get_many(&["free", "free"]).await, vec![Ok(Some("b".into())); 2]);
    assert_eq!((bucket.get_many::<&str>(&[]).await, bucket.exists_many::<&str>(&[]).await), (vec![], vec![]));
}

pub async fn batches_move_the_callers_buffers(scene: &Scene) {
    let lens = [0, 100, 128 * KIB, CHUNK_BYTES + 1, 128 * KIB, 5];
    let keys: Vec<_> = (0..lens.len()).map(|at| format!("key-{at}")).collect();
    let contents: Vec<_> = keys.iter().zip(lens).map(|(key, len)| content_for(key, len)).collect();
    let mut memory = scene.client.allocate(lens.iter().sum::<usize>() + 20).unwrap();

    let filled = contents.iter().map(|content| {
        let mut buffer = memory.split_to(content.len);
        buffer.copy_from_slice(&content.bytes());
        buffer
    });
    let items = keys.iter().zip(filled).collect();
    let (mut buffers, stored): (Vec<_>, Vec<_>) =
        scene.bucket.put_many_from(items, PutOptions::default()).await.into_iter().unzip();
    assert_eq!(stored, vec![Ok(true); lens.len()]);

    buffers.iter_mut().for_each(|buffer| buffer.fill(0));
    let odd_ones = [("absent", memory.split_to(10)), ("key-1", memory.split_to(10))];
    let items = odd_ones.into_iter().chain(keys.iter().map(String::as_str).zip(buffers)).collect();
    let mut results = scene.bucket.get_many_into(items).await;
    assert_eq!(results.remove(0).1, Ok(None));
    assert_fails(results.remove(0).1, Kind::BufferTooSmall, &["100"]);
    assert_eq!(results.len(), contents.len());
    for ((buffer, found), content) in results.into_iter().zip(contents) {
        assert_eq!(found, Ok(Some(content.len)));
        content.check(&buffer);
    }
}

fn outcomes<T>(results: &[Result<T>], is_hit: impl Fn(&T) -> bool) -> Vec<Result<bool, Kind>> {
    results.iter().map(|result| result.as_ref().map(&is_hit).map_err(|error| error.kind())).collect()
}
