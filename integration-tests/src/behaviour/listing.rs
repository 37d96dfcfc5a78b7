//! Listing, against a model.

use std::collections::BTreeMap;

use futures::TryStreamExt;
use headrace::{ListOptions, MAX_KEY_BYTES, PutOptions};
use headrace_proto::grpc::MAX_LIST_ENTRIES;

use super::Scene;

pub async fn pages_hold_every_entry_once_in_order(scene: &Scene) {
    check(scene, &[], ListOptions::default()).await;

    // '.' and '0' are the bytes on either side of '/'.
    let tree = ["a", "a.", "a/", "a//b", "a/b", "a/b/c", "a/b/d", "a/c", "a0", "b/x::y::z", "b/x::z", "b/y", "é/é"];
    let mut keys = fill(scene, tree.map(String::from).into()).await;
    fill(scene, vec!["c/deleted".into()]).await;
    scene.bucket.delete("c/deleted").await.unwrap();
    for prefix in ["", "a", "a/", "b/x", "c"].into_iter().take(scene.full_or_modest(usize::MAX, 1)) {
        for delimiter in ["", "/", "::"] {
            for (start_after, page_size) in [("", 1), ("", 3), ("a/", 2), ("a/b", 100), ("b/x::", 1), ("ü", 5)] {
                let options = ListOptions::default().prefix(prefix).delimiter(delimiter);
                check(scene, &keys, options.start_after(start_after).page_size(page_size)).await;
            }
        }
    }

    keys.extend(fill(scene, (0..=MAX_LIST_ENTRIES).map(|number| format!("many/{number}")).collect()).await);
    check(scene, &keys, ListOptions::default().page_size(usize::MAX)).await;
    check(scene, &keys, ListOptions::default().delimiter("/").page_size(2)).await;
    let page = scene.bucket.list_page(&ListOptions::default().page_size(2)).await.unwrap();
    assert_eq!((page.entries.len(), page.next.as_deref()), (2, Some("a.")));
}

pub async fn odd_keys_stay_text(scene: &Scene) {
    let odd = [
        " ",
        "/",
        "//",
        ".",
        "..",
        "../../etc/passwd",
        "a\0",
        "a\0b",
        "a",
        "A",
        "a\nb",
        "a\r\n",
        "%2F",
        "\\",
        "\"'<&>",
        "\x1b[2J",
        "é",
        "e\u{301}",
        "🦀/🦀",
        "\u{10ffff}",
        "\u{10ffff}\u{10ffff}a",
    ];
    let longest = ["k".repeat(MAX_KEY_BYTES), "é".repeat(MAX_KEY_BYTES / 2)];
    let keys = fill(scene, odd.map(String::from).into_iter().chain(longest).collect()).await;
    for key in &keys {
        assert_eq!(scene.bucket.get(key).await.unwrap().unwrap(), *key);
    }
    for key in keys.iter().take(scene.full_or_modest(usize::MAX, 2)) {
        check(scene, &keys, ListOptions::default().prefix(key)).await;
    }
    for delimiter in ["", "/", "\0", "é", "\u{10ffff}"].into_iter().take(scene.full_or_modest(usize::MAX, 1)) {
        check(scene, &keys, ListOptions::default().delimiter(delimiter).page_size(2)).await;
    }
}

/// Stores each key with itself as its bytes.
async fn fill(scene: &Scene, keys: Vec<String>) -> Vec<String> {
    let items = keys.iter().map(|key| (key, key.clone())).collect();
    assert_eq!(scene.bucket.put_many(items, PutOptions::default()).await, vec![Ok(true); keys.len()]);
    keys
}

async fn check(scene: &Scene, keys: &[String], options: ListOptions) {
    let ListOptions { prefix, delimiter, start_after, .. } = &options;
    let entry = |key: &String| {
        let folder = key.strip_prefix(prefix)?.find(delimiter).filter(|_| !delimiter.is_empty());
        Some(match folder {
            Some(at) => (key[..prefix.len() + at + delimiter.len()].to_owned(), None),
            None => (key.clone(), Some(key.len() as u64)),
        })
    };
    let expected: BTreeMap<_, _> = keys.iter().filter_map(entry).filter(|(name, _)| name > start_after).collect();
    let listed = scene.bucket.list(options.clone()).map_ok(|entry| (entry.name, entry.head.map(|head| head.size)));
    assert_eq!(listed.try_collect::<Vec<_>>().await.unwrap(), Vec::from_iter(expected), "{options:?}");
}
