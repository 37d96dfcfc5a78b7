//! Folders as origins.

use std::{fs, os::unix::fs::symlink, path::Path};

use headrace::{BucketInfo, Kind, ListOptions};
use headrace_integration_tests::{Content, MIB, assert_fails, create_bucket_with, origins::node_spec};
use tempfile::TempDir;

pub fn settings(folder: &Path) -> BucketInfo {
    BucketInfo { name: "files".into(), origin: Some(format!("file://{}", folder.display())), ..Default::default() }
}

#[tokio::test]
async fn nothing_outside_the_root_or_the_origin_can_be_read() {
    let home = TempDir::new().unwrap();
    let (root, data) = (home.path().join("root"), home.path().join("root/data"));
    fs::create_dir_all(data.join("folder")).unwrap();
    fs::create_dir(home.path().join("root2")).unwrap();
    [home.path(), &root, &data].iter().for_each(|folder| fs::write(folder.join("a"), "text").unwrap());
    for (link, target) in [("inside", data.join("a")), ("up", "../a".into()), ("out", home.path().into())] {
        symlink(target, data.join(link)).unwrap();
    }
    rustix::fs::mkfifoat(rustix::fs::CWD, data.join("pipe"), 0o600.into()).unwrap();

    assert_fails(node_spec().start().client().create_bucket(settings(&data)).await, Kind::Origin, &["--origin-root"]);
    let node = node_spec().flag("--origin-root", root.display()).start();
    for outside in [home.path().join("root2"), root.join(".."), data.join("out")] {
        assert_fails(node.client().create_bucket(settings(&outside)).await, Kind::Origin, &["--origin-root"]);
    }
    assert_fails(node.client().create_bucket(settings(&root.join("typo"))).await, Kind::Origin, &["no such file"]);

    let bucket = create_bucket_with(&node.client(), settings(&data)).await;
    assert_eq!(bucket.get("inside").await, Ok(Some("text".into())));
    assert_fails(bucket.get("../a").await, Kind::Invalid, &[]);
    for key in ["up", "out/a"] {
        assert_fails(bucket.get(key).await, Kind::Origin, &["link"]);
    }
    for key in ["folder", "folder/", "pipe", "a/b", "absent", &"x".repeat(300)] {
        assert_eq!(bucket.get(key).await, Ok(None), "{key}");
    }
    let listed = bucket.list_page(&ListOptions::default()).await.unwrap().entries;
    assert_eq!(listed.iter().map(|entry| &entry.name).collect::<Vec<_>>(), ["a", "inside"]);
    assert_fails(bucket.list_page(&ListOptions::default().prefix("out/")).await, Kind::Origin, &["link"]);

    fs::remove_dir_all(&data).unwrap();
    assert_fails(bucket.get("a").await, Kind::Origin, &["no such file"]);
    symlink(home.path(), &data).unwrap();
    assert_fails(bucket.get("a").await, Kind::Origin, &["--origin-root"]);
}

#[tokio::test]
async fn a_file_rewritten_with_its_old_size_and_time_is_a_new_version() {
    let root = TempDir::new().unwrap();
    let node = node_spec().flag("--origin-root", root.path().display()).start();
    let (bucket, path) = (create_bucket_with(&node.client(), settings(root.path())).await, root.path().join("a"));
    let write = |seed| {
        let content = Content::new(seed, 9 * MIB);
        fs::write(&path, content.bytes()).unwrap();
        fs::File::open(&path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        content
    };
    write(1);
    let object = bucket.open("a").await.unwrap().unwrap();
    object.read(..100).await.unwrap();
    let new = write(2);
    assert_fails(object.read(..).await, Kind::Gone, &[]);
    new.expect_at(&bucket, "a").await;
}
