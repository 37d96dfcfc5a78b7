//! Each kind of origin lists as a bucket with the same keys does.

use std::fs;

use futures::TryStreamExt;
use headrace::{Bucket, Kind, ListOptions};
use headrace_integration_tests::{
    Output, assert_fails, command, create_bucket, create_bucket_with,
    origins::{ACCESS_KEY, Fault, Minio, SECRET_KEY, WebDav, node_spec},
};
use tempfile::TempDir;

use crate::{Site, files};

const KEYS: [&str; 9] = ["a b", "a.txt", "a/1", "a/2/x", "a/2/y", "a/é&<", "a0", "b/c/d", "z"];

async fn list(bucket: &Bucket, options: ListOptions) -> Vec<(String, Option<u64>)> {
    bucket.list(options).map_ok(|it| (it.name, it.head.map(|head| head.size))).try_collect().await.unwrap()
}

#[tokio::test]
async fn s3_file_and_webdav_origins_list_in_key_order() {
    let (root, minio) = (TempDir::new().unwrap(), Minio::start());
    let node = node_spec().flag("--origin-root", root.path().display()).start();
    let (client, data) = (node.client(), root.path().join("data"));
    let model = create_bucket(&client, "model").await;
    for key in KEYS {
        fs::create_dir_all(data.join(key).parent().unwrap()).unwrap();
        fs::write(data.join(key), key).unwrap();
        model.put(key, key).await.unwrap();
    }
    minio.put(KEYS.map(|key| (format!("pre/{key}"), key.into()))).await;
    minio.put([("prefix", "beside the prefix".into())]).await;
    let webdav = WebDav::start(root.path(), None);

    for settings in [Minio::settings("s3", &minio.url(), "pre"), files::settings(&data), webdav.settings("data")] {
        let bucket = create_bucket_with(&client, settings).await;
        for (prefix, after) in [("", ""), ("a", ""), ("a/", ""), ("a/2", ""), ("q/", ""), ("", "a/2/x"), ("a", "a.u")] {
            for (delimiter, page_size) in [("", 2), ("/", 1), ("/", 1000)] {
                let options =
                    ListOptions::default().prefix(prefix).start_after(after).delimiter(delimiter).page_size(page_size);
                assert_eq!(
                    list(&bucket, options.clone()).await,
                    list(&model, options.clone()).await,
                    "{} {options:?}",
                    bucket.name()
                );
            }
        }
        assert_eq!(bucket.get("a/é&<").await, Ok(Some("a/é&<".into())));
        assert_fails(bucket.list_page(&ListOptions::default().prefix("../")).await, Kind::Invalid, &[]);
    }
}

#[tokio::test]
async fn a_folder_made_in_a_console_is_no_key_but_an_empty_file_is() {
    let (minio, node) = (Minio::start(), node_spec().start());
    minio.put([("pre/a/1", "x".into()), ("pre/empty", "".into())]).await;
    for folder in ["pre/", "pre/a/", "pre/b/"] {
        let mut curl = command("curl -fsS -X PUT -H Content-Length:0 --aws-sigv4 aws:amz:us-east-1:s3".split(' '));
        curl.args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--user", &format!("{ACCESS_KEY}:{SECRET_KEY}")]);
        Output::of(curl.args(["--noproxy", "*", &format!("{}/data/{folder}", minio.url())])).exited(0);
    }
    let bucket = create_bucket_with(&node.client(), Minio::settings("s3", &minio.url(), "pre")).await;
    for page_size in [1, 1000] {
        let listed = list(&bucket, ListOptions::default().page_size(page_size)).await;
        assert_eq!(listed, [("a/1".into(), Some(1)), ("empty".into(), Some(0))]);
    }
}

#[tokio::test]
async fn a_plain_web_server_cannot_be_listed() {
    let site = Site::start().await;
    site.web.misbehave(|_| Some(Fault::Status(405)));
    assert_fails(site.bucket.list_page(&ListOptions::default()).await, Kind::Invalid, &["WebDAV", "manifest"]);
}
