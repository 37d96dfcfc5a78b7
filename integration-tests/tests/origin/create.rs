//! Making read-through buckets, and the credentials that they use.

use headrace::{BucketInfo, Client, Kind, Right};
use headrace_integration_tests::{
    Certificate, Content, MIB, Node, Ports, assert_fails, assert_mentions, create_bucket_with,
    origins::{ACCESS_KEY, Minio, SECRET_KEY, Web, WebDav, node_spec},
};

#[test]
fn mistakes_fail_at_once_with_their_cause_and_no_secret() {
    let (minio, unused) = (Minio::start(), Ports::reserve());
    let (url, closed) = (minio.url(), format!("http://127.0.0.1:{}", unused.first));
    let refusal = |node: &Node, origin: &str, endpoint: &str| {
        let mut words = vec!["bucket", "create", "b", "--origin", origin];
        words.extend(["--origin-endpoint", endpoint].iter().filter(|_| !endpoint.is_empty()));
        let message = node.cli().run(&words).exited(2).stderr;
        for secret in ["hunter2", SECRET_KEY, ACCESS_KEY] {
            assert!(!message.contains(secret) && !node.log().contains(secret), "{message}");
        }
        assert_eq!(node.cli().ok(&["bucket", "ls", "--json"]).text(), "[]\n");
        message
    };
    let node = node_spec().flag("--log", "debug").start();
    for (origin, endpoint, cause) in [
        ("data/a", "", "not a URL"),
        ("ftp://127.0.0.1/a", "", "unknown scheme"),
        ("s3://typo", &url, "no such bucket"),
        ("s3://data", &closed, "connection refused"),
        (&closed, "", "connection refused"),
        ("s3://me:hunter2@data", &url, "environment"),
        ("s3://data", &url.replace("//", "//me:hunter2@"), "environment"),
        (&format!("{url}/data?signature=hunter2"), "", "environment"),
    ] {
        assert_mentions(refusal(&node, origin, endpoint), &[cause]);
    }

    let wrong = node_spec().env("AWS_SECRET_ACCESS_KEY", "hunter2-hunter2").start();
    assert_mentions(refusal(&wrong, "s3://data", &url), &["SignatureDoesNotMatch", "AWS_SECRET_ACCESS_KEY"]);
    // Without credentials the node asks the metadata service, for which this server stands.
    let metadata = Web::start();
    let without = Node::spec().env("AWS_METADATA_ENDPOINT", metadata.url()).env("NO_PROXY", "127.0.0.1").start();
    assert_mentions(refusal(&without, "s3://data", &url), &["no credentials", "AWS_ACCESS_KEY_ID"]);
    assert!(!metadata.take_requests().is_empty());

    let create = |name, flags: &[&str]| {
        node.cli()
            .ok(&[&["bucket", "create", name, "--origin", "s3://data", "--origin-endpoint", &url], flags].concat())
            .stderr
    };
    assert_mentions(create("a", &[]), &["each open checks"]);
    assert_mentions(create("b", &["--revalidate", "5m"]), &["unnoticed for up to 5m"]);
    assert_mentions(create("c", &["--immutable"]), &["not checked again"]);
}

#[tokio::test]
async fn only_an_admin_of_the_whole_cluster_may_name_an_origin() {
    let (node, web) = (node_spec().start(), Web::start());
    let mut config = node.config();
    config.token = Some(node.client().create_token("team", &[("web", Right::Admin)]).await.unwrap());
    assert_fails(Client::new(config).unwrap().create_bucket(web.settings("web")).await, Kind::Denied, &[]);
    assert!(web.take_requests().is_empty());
}

/// The web server speaks just enough of both protocols, and checks no signature.
#[tokio::test]
async fn google_and_azure_origins_take_their_settings_from_the_environment() {
    let (web, content) = (Web::start(), Content::new(1, 5 * MIB));
    web.put("pre/a", content.bytes());
    let account = serde_json::json!({
        "gcs_base_url": web.url(), "disable_oauth": true, "client_email": "", "private_key": "", "private_key_id": "",
    });
    let node = node_spec()
        .env("GOOGLE_SERVICE_ACCOUNT_KEY", account)
        .env("AZURE_STORAGE_ENDPOINT", web.url())
        .env("AZURE_STORAGE_ACCOUNT_NAME", "account")
        .env("AZURE_STORAGE_ACCOUNT_KEY", "c2VjcmV0")
        .start();
    for scheme in ["gs", "az"] {
        let settings =
            BucketInfo { name: scheme.into(), origin: Some(format!("{scheme}://data/pre")), ..Default::default() };
        content.expect_at(&create_bucket_with(&node.client(), settings).await, "a").await;
    }
}

#[tokio::test]
async fn an_https_origin_is_read_only_with_a_certificate_that_the_node_trusts() {
    let (root, content) = (tempfile::tempdir().unwrap(), Content::new(1, 5 * MIB));
    std::fs::write(root.path().join("key"), content.bytes()).unwrap();
    let authority = Certificate::authority();
    let node = node_spec().env("SSL_CERT_FILE", authority.ca().display()).start();
    let refused = [
        Certificate::authority().issue(&["127.0.0.1"], 30),
        authority.issue(&["elsewhere.test"], 30),
        authority.issue(&["127.0.0.1"], 0),
    ];
    for certificate in refused {
        let server = WebDav::start(root.path(), Some(&certificate));
        let created = node.client().create_bucket(server.settings("")).await;
        assert_fails(created, Kind::Origin, &["invalid peer certificate", "SSL_CERT_FILE"]);
    }
    let server = WebDav::start(root.path(), Some(&authority.issue(&["127.0.0.1"], 30)));
    let bucket = create_bucket_with(&node.client(), server.settings("")).await;
    assert!(bucket.get("key").await.unwrap() == Some(content.bytes()));
    assert_eq!(bucket.get("absent").await, Ok(None));
}
