//! Every gRPC method and every data frame against tokens that must not work, and what strangers can hold.

use headrace::{BucketInfo, Client, Kind, Right, Version};
use headrace_integration_tests::{
    Node, PATIENCE, TOKEN, allow_many_files, assert_fails, assert_mentions, create_bucket, eventually,
};
use headrace_proto::{
    PROTOCOL_VERSION, Ticket,
    frame::{Frame, Operation},
    grpc::{self, OpenSessionRequest, WatchMapRequest, cache_client::CacheClient},
};
use http_body_util::{BodyExt, Full};
use prost::{Message, encoding};
use prost_types::{DescriptorProto, FileDescriptorSet, field_descriptor_proto::Type};
use tokio::{io::AsyncReadExt, net::TcpStream, time::timeout};
use tonic::{Code, Status, body::Body, codegen::http};
use tower::ServiceExt;

use crate::{
    KEPT, expect_stock,
    frames::{Raw, encode},
    stock,
};

/// The methods that any good token may call. They tell nothing about buckets that it has no right on.
const FOR_ANY_TOKEN: [&str; 8] = [
    "GetOwnS3Credentials",
    "OpenSession",
    "ListNics",
    "ConnectRdma",
    "WatchMap",
    "ListBuckets",
    "GetNodeStatus",
    "ServerReflectionInfo",
];
/// And those that the read right on a bucket adds.
const FOR_READERS: [&str; 3] = ["GetBucket", "Lookup", "List"];

async fn token(node: &Node, name: &str, bucket: &str, right: Right) -> String {
    node.client().create_token(name, &[(bucket, right)]).await.unwrap()
}

/// The path of every method but health's, with a request that names `bucket` wherever one can.
fn every_method(bucket: &BucketInfo) -> Vec<(String, Vec<u8>)> {
    use tonic_reflection::pb::{v1, v1alpha};
    let sets = [grpc::DESCRIPTORS, v1::FILE_DESCRIPTOR_SET, v1alpha::FILE_DESCRIPTOR_SET];
    let files: Vec<_> = sets.iter().flat_map(|set| FileDescriptorSet::decode(*set).unwrap().file).collect();
    let fill = |message: &DescriptorProto| {
        let mut bytes = Vec::new();
        for field in &message.field {
            let number = field.number() as u32;
            match (field.name(), field.r#type()) {
                ("bucket", Type::Fixed64) => encoding::fixed64::encode(number, &bucket.id, &mut bytes),
                ("bucket" | "name", Type::String) => encoding::string::encode(number, &bucket.name, &mut bytes),
                ("protocol_version", _) => encoding::uint32::encode(number, &PROTOCOL_VERSION, &mut bytes),
                _ => {}
            }
        }
        bytes
    };
    let mut methods = Vec::new();
    for (file, service) in files.iter().flat_map(|file| file.service.iter().map(move |service| (file, service))) {
        for method in &service.method {
            let is_input = |message: &&DescriptorProto| method.input_type().rsplit('.').next() == Some(message.name());
            let input = files.iter().flat_map(|file| &file.message_type).find(is_input).unwrap();
            methods.push((format!("/{}.{}/{}", file.package(), service.name(), method.name()), fill(input)));
        }
    }
    methods
}

/// Returns the first bytes of the answer.
async fn call(node: &Node, path: &str, message: &[u8], token: Option<&str>) -> Result<Vec<u8>, Status> {
    let request = http::Request::post(path).header("content-type", "application/grpc").header("te", "trailers");
    let request =
        token.iter().fold(request, |request, token| request.header("authorization", format!("Bearer {token}")));
    let framed = [&[0], &(message.len() as u32).to_be_bytes()[..], message].concat();
    let request = request.body(Body::new(Full::new(bytes::Bytes::from(framed)))).unwrap();
    let mut response = node.channel().oneshot(request).await.unwrap();
    match Status::from_header_map(response.headers()) {
        Some(refusal) => Err(refusal),
        None => Ok(response.body_mut().frame().await.unwrap().unwrap().into_data().unwrap_or_default().into()),
    }
}

#[tokio::test]
async fn every_grpc_method_refuses_missing_wrong_revoked_and_other_buckets_tokens() {
    let node = Node::start();
    let bucket = stock(&node).await.info().await.unwrap();
    create_bucket(&node.client(), "other").await;
    let (other, reader) =
        (token(&node, "other", "other", Right::Admin).await, token(&node, "reader", "stock", Right::Read).await);
    let revoked = token(&node, "revoked", "*", Right::Admin).await;
    node.client().revoke_token("revoked").await.unwrap();
    let (longer, hash) = (format!("{TOKEN}x"), grpc::hash_secret(TOKEN));

    let methods = every_method(&bucket);
    assert!(methods.len() > 20);
    for (path, message) in &methods {
        for token in [None, Some(""), Some(&*longer), Some(&TOKEN[1..]), Some(&*hash), Some(&*revoked)] {
            let refusal = call(&node, path, message, token).await.expect_err(path);
            assert_eq!(refusal.code(), Code::Unauthenticated, "{path} with {token:?}: {refusal}");
            assert_mentions(
                refusal.message(),
                &[if token.is_some() { "wrong or has been revoked" } else { "no token" }],
            );
        }
        let name = path.rsplit('/').next().unwrap();
        for (token, also_allowed) in [(&other, &[][..]), (&reader, &FOR_READERS)] {
            let is_allowed = FOR_ANY_TOKEN.contains(&name) || also_allowed.contains(&name);
            match call(&node, path, message, Some(token)).await {
                Err(refusal) if refusal.code() == Code::PermissionDenied => {
                    assert!(!is_allowed, "{path}: {refusal}");
                    assert_mentions(refusal.message(), &["the token lacks the"]);
                }
                answer => {
                    assert!(is_allowed, "{path} did not deny a token without the right: {answer:?}");
                    let tells = String::from_utf8_lossy(&answer.unwrap_or_default()).contains("stock");
                    assert!(token == &reader || !tells, "{path} tells of a bucket that is not the token's");
                }
            }
        }
    }
    expect_stock(&node).await;
    assert!([TOKEN, &other, &revoked].iter().all(|token| !node.log().contains(token)));

    // It was the tokens that were refused, not the requests.
    for (path, message) in &methods {
        let code = call(&node, path, message, Some(TOKEN)).await.map_or_else(|refusal| refusal.code(), |_| Code::Ok);
        assert!(
            !matches!(code, Code::Unauthenticated | Code::PermissionDenied | Code::Unimplemented),
            "{path}: {code}"
        );
    }
}

/// One request of each kind on the stock's object, with the length of its payload and the right that it needs.
fn every_operation(version: Version) -> Vec<(Operation, usize, Right)> {
    let put = Operation::Put { version: Version::random(), size: 100, checksum: 0, ttl_ms: None, if_absent: false };
    let operations = vec![
        (Operation::Get { range: 0..1, whole: false }, 0, Right::Read),
        (Operation::Read { version, index: 0, blocks: 0..1 }, 0, Right::Read),
        (Operation::Probe { version, index: 0, damaged: true }, 0, Right::Read),
        (Operation::Lost { version, index: 0 }, 0, Right::Read),
        (Operation::Write { version: Version::random(), index: 0 }, 100, Right::Write),
        (Operation::Retire { version, index: 0 }, 0, Right::Write),
        (Operation::Hold { version, index: 0, pin: false }, 0, Right::Read),
        (Operation::Hold { version, index: 0, pin: true }, 0, Right::Write),
        (Operation::Keep { version, index: 0 }, 0, Right::Write),
        (Operation::Expire { version, index: 0, expires_ms: 0 }, 0, Right::Write),
        (Operation::Pin { version }, 0, Right::Write),
        (put, 100, Right::Write),
        (Operation::Delete, 0, Right::Write),
    ];
    // Serde lists the variants when it meets an unknown one.
    let variants = serde_json::from_str::<Operation>("\"?\"").unwrap_err().to_string();
    for variant in variants.split('`').skip(3).step_by(2) {
        assert!(operations.iter().any(|(listed, ..)| format!("{listed:?}").starts_with(variant)), "add {variant} here");
    }
    operations
}

async fn hello(node: &Node, token: &str) -> Vec<u8> {
    let request = OpenSessionRequest { protocol_version: PROTOCOL_VERSION, rdma_failed: false }.encode_to_vec();
    let answer = call(node, "/headrace.v1.Cache/OpenSession", &request, Some(token)).await.unwrap();
    let ticket = grpc::Session::decode(&answer[5..]).unwrap().ticket.parse().unwrap();
    encode(&Frame::Hello { version: PROTOCOL_VERSION, ticket }, 0)
}

#[tokio::test]
async fn every_frame_refuses_missing_wrong_revoked_and_other_buckets_tokens() {
    let node = Node::start();
    let (raw, admin) = (Raw::new(&node).await, node.client());
    create_bucket(&admin, "other").await;
    let (other, reader) =
        (token(&node, "other", "other", Right::Admin).await, token(&node, "reader", "stock", Right::Read).await);
    let version = admin.bucket("stock").stat("kept").await.unwrap().unwrap().version;
    let send = async |hello: Vec<u8>, (operation, len, _): &(Operation, usize, Right)| {
        raw.exchange(&[hello, raw.request(0, "kept", operation.clone(), *len), vec![0; *len]].concat()).await
    };

    let operations = every_operation(version);
    for operation in &operations {
        println!("{operation:?}");
        assert_fails(send(Vec::new(), operation).await, Kind::Invalid, &["starts with a hello"]);
        let invented = encode(&Frame::Hello { version: PROTOCOL_VERSION, ticket: Ticket::random() }, 0);
        assert_fails(send(invented, operation).await, Kind::Unavailable, &["ticket is unknown"]);
        let issued_earlier = hello(&node, &token(&node, "revoked", "*", Right::Admin).await).await;
        admin.revoke_token("revoked").await.unwrap();
        assert_fails(send(issued_earlier, operation).await, Kind::Unauthenticated, &["revoked"]);
        assert_fails(send(hello(&node, &other).await, operation).await, Kind::Denied, &["lacks the", "\"stock\""]);
        if operation.2 > Right::Read {
            assert_fails(send(hello(&node, &reader).await, operation).await, Kind::Denied, &["lacks the write right"]);
        }
    }
    expect_stock(&node).await;

    let writer = token(&node, "writer", "stock", Right::Write).await;
    for operation in &operations {
        let hello = hello(&node, if operation.2 == Right::Read { &reader } else { &writer }).await;
        let kind = send(hello, operation).await.err().map(|error| error.kind());
        assert!(!matches!(kind, Some(Kind::Denied | Kind::Unauthenticated)), "{operation:?}: {kind:?}");
    }
}

#[tokio::test]
async fn revoking_ends_idle_sessions_and_streams_of_that_token_alone() {
    let node = Node::start();
    let (raw, cli) = (Raw::new(&node).await, node.cli());
    let secret = cli.ok(&["token", "create", "job", "--read", "stock, other/", "--write", "scratch"]).text();
    let secret = secret.trim();
    assert_mentions(cli.run(&["token", "create", "job", "--read", "*"]).exited(2).stderr, &["exists already"]);
    assert_mentions(cli.run(&["token", "create", "idle"]).exited(2).stderr, &["--read"]);
    let listed = serde_json::json!([{ "name": "job", "read": ["other", "stock"], "write": ["scratch"], "admin": [] }]);
    assert_eq!(cli.ok(&["token", "ls", "--json"]).json(), listed);
    let denied = cli.run(&["token", "ls", "--token", secret]).exited(2);
    assert_mentions(denied.stderr, &["lacks the admin right on every bucket"]);

    let mut config = node.config();
    config.token = Some(secret.into());
    let bucket = Client::new(config).unwrap().bucket("stock");
    KEPT.expect_at(&bucket, "kept").await;
    let mut request = tonic::Request::new(WatchMapRequest { protocol_version: PROTOCOL_VERSION, ..Default::default() });
    request.metadata_mut().insert("authorization", format!("Bearer {secret}").parse().unwrap());
    let mut maps = CacheClient::new(node.channel()).watch_map(request).await.unwrap().into_inner();
    maps.message().await.unwrap().unwrap();
    let (mut idle, mut bystander) =
        (raw.send(&hello(&node, secret).await).await, raw.send(&hello(&node, TOKEN).await).await);
    eventually("all three sessions are open", async || node.status().await.connections == 3).await;

    cli.ok(&["token", "revoke", "job"]);
    assert_fails(bucket.get("kept").await, Kind::Unauthenticated, &["revoked"]);
    let mut goodbye = Vec::new();
    timeout(PATIENCE, idle.read_to_end(&mut goodbye)).await.expect("the session ends").unwrap();
    assert_mentions(String::from_utf8_lossy(&goodbye), &["revoked"]);
    timeout(PATIENCE, maps.message()).await.expect("the stream ends").unwrap_err();
    assert!(futures::poll!(Box::pin(bystander.read_u8())).is_pending());
    assert_mentions(cli.run(&["token", "revoke", "job"]).exited(2).stderr, &["no token \"job\""]);
}

#[tokio::test]
async fn strangers_on_every_port_lock_nobody_out() {
    const FILES: usize = 512;
    allow_many_files();
    let node = Node::spec().wrapper(["prlimit".into(), format!("--nofile={FILES}")]).start();
    let connected_earlier = stock(&node).await;

    let mut strangers = Vec::new();
    for offset in [0, 1].repeat(FILES) {
        strangers.push(TcpStream::connect(node.address(offset)).await.unwrap());
    }
    KEPT.expect_at(&connected_earlier, "kept").await;
    expect_stock(&node).await;
    assert!(!node.log().contains("cannot accept"), "the strangers used up the node's files");
    assert!(node.log().contains("too many connections have not shown a token"));

    // The newest were not evicted, but their time runs out.
    for stranger in strangers.iter_mut().rev().take(3) {
        let _ = timeout(PATIENCE, stranger.read_to_end(&mut Vec::new())).await.expect("a stranger is sent away");
    }
    KEPT.expect_at(&connected_earlier, "kept").await;
}
