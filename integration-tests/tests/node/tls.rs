//! TLS on both planes: what works, what is refused and why, and what an observer sees.

use std::{net::SocketAddr, sync::Arc};

use headrace::{Client, Config, Kind, Result, Transport, peer::tls};
use headrace_integration_tests::{
    Certificate, Content, Etcd, MIB, Node, NodeSpec, PATIENCE, assert_fails, assert_mentions, create_bucket, eventually,
};
use headrace_proto::{
    PROTOCOL_VERSION,
    grpc::{ListNicsRequest, cache_client::CacheClient},
    unix_ms,
};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        pki_types::{PrivateKeyDer, pem::PemObject},
    },
};

use crate::{KEPT, expect_stock, stock};

const DAY_MS: u64 = 24 * 3600 * 1000;
/// HTTP/2 compresses headers. It writes `X` as the eight bits 0xfc, so this token shows as a run of one byte.
const SPOTTABLE_TOKEN: &str = "XXXXXXXXXXXXXXXXXXXXXXXXXXXXXXXX";

mod behaviour {
    use headrace_integration_tests::{Certificate, Node, Target, behaviour_suite};

    behaviour_suite!(Target::from(Node::spec().tls(&Certificate::self_signed("cache.test")).start()).modest());
}

/// Makes one call with changed settings. The timeout is such that only an error that is not retried can come back.
async fn call(node: &Node, change: impl FnOnce(&mut Config)) -> Result<()> {
    let mut config = node.config();
    config.timeout = 10 * PATIENCE;
    change(&mut config);
    let client = Client::new(config)?;
    tokio::time::timeout(PATIENCE, client.list_buckets()).await.expect("the error comes at once").map(drop)
}

#[tokio::test]
async fn each_wrong_setting_of_a_client_is_named() {
    let authority = Certificate::authority();
    let node = Node::spec().tls(&authority.issue(&["cache.test", "localhost"], 1)).start();
    let by_name = node.endpoint().replace("127.0.0.1", "localhost");
    call(&node, |config| (config.endpoint, config.tls_name) = (by_name.clone(), None)).await.unwrap();

    let unnamed = call(&node, |config| config.tls_name = None).await;
    assert_fails(unnamed, Kind::Untrusted, &["\"cache.test\"", "not for 127.0.0.1", "HEADRACE_TLS_NAME"]);
    let misnamed =
        call(&node, |config| (config.endpoint, config.tls_name) = (by_name.clone(), Some("other.test".into())));
    assert_fails(misnamed.await, Kind::Untrusted, &["not for other.test"]);
    let other = Certificate::authority();
    let wrong_ca = call(&node, |config| config.tls_ca = Some(other.ca())).await;
    assert_fails(wrong_ca, Kind::Untrusted, &["not signed by a CA in", other.ca().to_str().unwrap()]);
    let plain = call(&node, |config| (config.tls_ca, config.tls_name) = (None, None)).await;
    assert_fails(plain, Kind::Untrusted, &["requires TLS", "HEADRACE_TLS_CA"]);
    assert_fails(call(&node, |config| config.tls_ca = Some(other.key())).await, Kind::Invalid, &["no certificate"]);

    let cli = headrace_integration_tests::Cli::default().env("HEADRACE_TOKEN", &node.config().token.unwrap());
    let list = ["bucket", "ls", "--endpoint", &format!("https://{by_name}")];
    assert_mentions(cli.run(&list).exited(2).stderr, &["not signed by a CA that the system trusts"]);
    for variable in ["SSL_CERT_FILE", "HEADRACE_TLS_CA"] {
        cli.clone().env(variable, authority.ca().to_str().unwrap()).ok(&list);
    }
}

#[tokio::test]
async fn a_client_refuses_an_expired_certificate_and_a_strangers_own_ca() {
    let (authority, node) = (Certificate::authority(), Node::start());
    let expired = authority.issue(&["cache.test"], 0);
    for (shown, words) in
        [(expired, "expired at 2021-01-01"), (Certificate::self_signed("cache.test"), "not signed by a CA")]
    {
        // No node starts with these.
        let config =
            ServerConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions().unwrap();
        let (chain, key) = (tls::read_certificates(&shown.cert()).unwrap(), PrivateKeyDer::from_pem_file(shown.key()));
        let acceptor =
            TlsAcceptor::from(Arc::new(config.with_no_client_auth().with_single_cert(chain, key.unwrap()).unwrap()));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = listener.local_addr().unwrap().to_string();
        let server = async { acceptor.accept(listener.accept().await.unwrap().0).await.unwrap_err() };
        let client = call(&node, |config| {
            (config.endpoint, config.tls_ca, config.tls_name) = (endpoint, Some(authority.ca()), Some(shown.name));
        });
        assert_fails(tokio::join!(server, client).1, Kind::Untrusted, &[words]);
    }
}

#[test]
fn a_node_does_not_start_with_a_certificate_that_others_would_refuse() {
    let authority = Certificate::authority();
    let (good, other) = (authority.issue(&["cache.test"], 1), Certificate::authority());
    let spec = || Node::spec().tls(&good);
    let cases: [(NodeSpec, &[&str]); 9] = [
        (Node::spec().tls(&authority.issue(&["cache.test"], 0)), &["cert.pem", "expired at 2021-01-01", "renew"]),
        (spec().flag("--tls-ca", other.ca().display()), &["not signed by a CA in"]),
        (spec().without("--tls-cert").without("--tls-key"), &["no certificate", "HEADRACE_TLS_CA"]),
        (spec().without("--tls-ca"), &["not signed by a CA that the system trusts", "--tls-ca"]),
        (spec().flag("--tls-name", "other.test"), &["cache.test", "not for other.test"]),
        (spec().flag("--tls-key", other.key().display()), &["does not go with the certificate"]),
        (spec().flag("--tls-cert", "/no/such.pem"), &["/no/such.pem"]),
        (spec().without("--tls-key"), &["--tls-key"]),
        (Node::spec().flag("--listen", "0.0.0.0:0"), &["--tls-cert", "--trusted-network"]),
    ];
    for (spec, words) in cases {
        assert_mentions(spec.refused(), words);
    }
}

#[tokio::test]
async fn rdma_is_refused_under_tls_unless_the_network_is_trusted() {
    let spec = Node::spec().tls(&Certificate::authority().issue(&["cache.test"], 1)).switch("--no-local");
    for (spec, is_refused) in [(spec.clone(), true), (spec.switch("--trusted-network"), false)] {
        let node = spec.start();
        let request = node.request(ListNicsRequest { protocol_version: PROTOCOL_VERSION });
        let offer = CacheClient::new(node.channel()).list_nics(request).await.unwrap().into_inner();
        assert_eq!(offer.refusal().contains("--trusted-network"), is_refused, "{offer:?}");
        let mut config = node.config();
        config.transport = Transport::Auto;
        KEPT.put(&create_bucket(&Client::new(config).unwrap(), "any").await, "kept").await;
    }
}

#[tokio::test]
async fn certificates_and_cas_change_without_a_restart() {
    let files = Certificate::authority().issue(&["cache.test"], 1);
    let node = Node::spec().tls(&files).start();
    let open_session = stock(&node).await;
    let days_left = async || (node.status().await.certificate_expires_ms() - unix_ms()).div_ceil(DAY_MS);
    assert_eq!(days_left().await, 1);
    let (old_ca, made_earlier) = (node.home().join("old.pem"), node.client());
    std::fs::copy(files.ca(), &old_ca).unwrap();

    let renewed = Certificate::authority().issue(&["cache.test"], 7);
    files.replace(Certificate::key, &renewed);
    eventually("half a renewal is noticed", async || node.log().contains("keeping the previous certificate")).await;
    expect_stock(&node).await;

    files.replace(Certificate::cert, &renewed);
    files.replace(Certificate::ca, &renewed);
    eventually("the renewal is in use", async || node.log().contains("reloaded the certificate")).await;
    assert_eq!(days_left().await, 7);
    KEPT.expect_at(&open_session, "kept").await;
    KEPT.expect_at(&made_earlier.bucket("stock"), "kept").await;
    assert_fails(call(&node, |config| config.tls_ca = Some(old_ca)).await, Kind::Untrusted, &["not signed"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn no_token_leaks_when_only_one_side_uses_tls() {
    let certificate = Certificate::self_signed("cache.test");
    let mut node = Node::spec().flag("--token", SPOTTABLE_TOKEN).tls(&certificate).start();
    let tap = Tap::default();
    let endpoint = tap.relay(&node).await;
    let plain =
        call(&node, |config| (config.endpoint, config.tls_ca, config.tls_name) = (endpoint.clone(), None, None));
    assert_fails(plain.await, Kind::Untrusted, &["requires TLS"]);

    let mut config = node.config();
    config.endpoint = endpoint;
    let bucket = create_bucket(&Client::new(config).unwrap(), "stock").await;
    KEPT.put(&bucket, "kept").await;
    node.spec = Node::spec().flag("--token", SPOTTABLE_TOKEN);
    node.restart();
    assert_fails(bucket.get("kept").await, Kind::Untrusted, &["does not speak TLS"]);
    assert!(!tap.saw_token());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_relay_sees_no_token_key_or_payload_from_clients_or_between_nodes() {
    // As in a chart: one certificate for all, which names the endpoint and none of the members' addresses.
    let certificate = Certificate::authority().issue(&["localhost", "cache.test"], 1);
    // The run without TLS shows that the relay can spot them.
    for (spec, is_plain) in [(Node::spec().tls(&certificate), false), (Node::spec(), true)] {
        let (etcd, tap, content) = (Etcd::start(), Tap::default(), Content::new(7, 5 * MIB));
        let spec =
            spec.flag("--token", SPOTTABLE_TOKEN).etcd(&etcd).flag("--replicas", 2).flag("--advertise", RELAY_IP);
        let first = spec.clone().start();
        tap.relay(&first).await;
        let mut config = first.config();
        (config.endpoint, config.tls_name) = (first.endpoint().replace("127.0.0.1", "localhost"), None);
        let client = Client::new(config).unwrap();
        let bucket = create_bucket(&client, "stock").await;
        content.put(&bucket, "a-telling-key").await.expect_at(&bucket, "a-telling-key").await;
        let expect_secrets = |who| {
            assert!(tap.passed_bytes() >= content.len, "the traffic of {who} missed the relay");
            let seen = [tap.saw_token(), tap.saw(b"a-telling-key"), tap.saw(&content.range(MIB..MIB + 32))];
            assert_eq!(seen, [is_plain; 3], "in the traffic of {who}");
            tap.forget();
        };
        expect_secrets("the client");

        let second = spec.start();
        tap.relay(&second).await;
        let has_copy = async || second.status().await.member.unwrap().copied_bytes >= content.len as u64;
        eventually("the newcomer has copied the object", has_copy).await;
        expect_secrets("the nodes");
    }
}

const RELAY_IP: &str = "127.0.0.2";

/// All that relays have passed on, by connection and direction.
#[derive(Clone, Default)]
struct Tap(Arc<Mutex<Vec<Vec<u8>>>>);

impl Tap {
    /// Relays the node's gRPC and data ports from another address, and returns that endpoint.
    async fn relay(&self, node: &Node) -> String {
        for offset in [0, 1] {
            let (target, tap): (SocketAddr, _) = (node.address(offset).parse().unwrap(), self.clone());
            let listener = TcpListener::bind((RELAY_IP, target.port())).await.unwrap();
            tokio::spawn(async move {
                while let Ok((near, _)) = listener.accept().await {
                    let Ok(far) = TcpStream::connect(target).await else { continue };
                    let (near, far) = (near.into_split(), far.into_split());
                    tokio::spawn(tap.clone().pass(near.0, far.1));
                    tokio::spawn(tap.clone().pass(far.0, near.1));
                }
            });
        }
        node.endpoint().replace("127.0.0.1", RELAY_IP)
    }

    async fn pass(self, mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> std::io::Result<()> {
        let (mut space, stream) = (vec![0; 64 << 10], self.add_stream());
        while let len @ 1.. = from.read(&mut space).await? {
            self.0.lock()[stream].extend(&space[..len]);
            to.write_all(&space[..len]).await?;
        }
        Ok(())
    }

    fn add_stream(&self) -> usize {
        let mut streams = self.0.lock();
        streams.push(Vec::new());
        streams.len() - 1
    }

    fn passed_bytes(&self) -> usize {
        self.0.lock().iter().map(Vec::len).sum()
    }

    fn saw(&self, bytes: &[u8]) -> bool {
        self.0.lock().iter().any(|stream| memchr::memmem::find(stream, bytes).is_some())
    }

    fn saw_token(&self) -> bool {
        (0..8).map(|bits| 0xfc_u8.rotate_left(bits)).chain(*b"X").any(|byte| self.saw(&[byte; 30]))
    }

    fn forget(&self) {
        self.0.lock().iter_mut().for_each(Vec::clear);
    }
}
