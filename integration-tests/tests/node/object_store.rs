//! The `object_store` adapter, under that crate's own conformance suite.
//!
//! Left out are the cases for `MultipartStore` and `PaginatedListStore`, optional traits that the adapter lacks.

use headrace::{BucketInfo, store::HeadraceStore};
use headrace_integration_tests::{Node, create_bucket, create_bucket_with};
use object_store::{ObjectStore, ObjectStoreExt, integration};

#[tokio::test]
async fn the_conformance_suite_passes() {
    let node = Node::spec().flag("--capacity", "512MiB").start();
    let fresh = async |name| HeadraceStore::new(create_bucket(&node.client(), name).await);
    let store = &fresh("basics").await;
    integration::put_get_delete_list(store).await;
    integration::put_get_attributes(store).await;
    integration::get_opts(store).await;
    integration::put_opts(store, false).await;
    integration::list_uses_directories_correctly(store).await;
    integration::list_with_delimiter(store).await;
    integration::rename_and_copy(store).await;
    integration::copy_if_not_exists(store).await;
    integration::copy_rename_nonexistent_object(store).await;
    integration::list_with_offset_exclusivity(store).await;
    let missing = integration::get_nonexistent_object(store, None).await;
    assert!(matches!(missing, Err(object_store::Error::NotFound { .. })));

    let store = &fresh("uploads").await;
    integration::stream_get(store).await;
    integration::multipart_race_condition(store, true).await;
    integration::multipart_out_of_order(store).await;
}

#[tokio::test]
async fn an_upload_may_have_any_number_of_parts_pending() {
    let node = Node::start();
    let bucket = create_bucket(&node.client(), "parts").await;
    let mut upload = HeadraceStore::new(bucket.clone()).put_multipart(&"a".into()).await.unwrap();
    let bytes: Vec<u8> = (0..50_000).map(|number| number as u8).collect();
    let parts: Vec<_> = bytes.iter().map(|&byte| upload.put_part(vec![byte].into())).collect();
    futures::future::try_join_all(parts.into_iter().rev()).await.unwrap();
    upload.complete().await.unwrap();
    assert_eq!(bucket.get("a").await, Ok(Some(bytes.into())));
}

#[tokio::test]
async fn keys_that_are_no_paths_do_not_break_a_listing() {
    let node = Node::start();
    let bucket = create_bucket(&node.client(), "odd").await;
    for key in ["/rooted", "a//b", "a/../b", "a/folder/", "a/fine", "line\nbreak"] {
        bucket.put(key, "x").await.unwrap();
    }
    let listed = futures::TryStreamExt::try_collect::<Vec<_>>(HeadraceStore::new(bucket).list(None)).await.unwrap();
    assert_eq!(listed.iter().map(|meta| meta.location.as_ref()).collect::<Vec<_>>(), ["a/fine"]);
}

#[tokio::test]
async fn a_rename_never_deletes_the_only_copy() {
    let node = Node::start();
    for immutable in [false, true] {
        let settings = BucketInfo { name: format!("immutable-{immutable}"), immutable, ..Default::default() };
        let bucket = create_bucket_with(&node.client(), settings).await;
        let (store, [a, b]) = (HeadraceStore::new(bucket.clone()), ["a".into(), "b".into()]);
        bucket.put("a", "first").await.unwrap();
        bucket.put("b", "second").await.unwrap();
        store.rename(&a, &a).await.unwrap();
        assert_eq!(store.rename(&a, &b).await.is_err(), immutable);
        assert_eq!(bucket.get(if immutable { "a" } else { "b" }).await, Ok(Some("first".into())));
    }
}
