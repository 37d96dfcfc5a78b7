//! Tokens, and the gRPC services that standard tools use.

use std::{fs, os::unix::fs::PermissionsExt};

use headrace_integration_tests::{Cli, Node, assert_mentions};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};

#[test]
fn a_lone_node_saves_a_token_for_its_own_user_alone() {
    let mut node = Node::spec().without("--token").start();
    node.cli().ok(&["bucket", "create", "mine"]);
    let file = fs::read_dir(node.home().join(".config/headrace")).unwrap().next().unwrap().unwrap();
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0);
    let token = fs::read_to_string(file.path()).unwrap();
    assert!(!node.log().contains(token.trim()));

    let stranger = Cli::default().with_config(&node.config());
    assert_mentions(stranger.run(&["bucket", "ls"]).exited(2).stderr, &["HEADRACE_TOKEN"]);

    // It would also go to the other endpoint.
    let two = node.cli().env("HEADRACE_ENDPOINT", &format!("{0},{0}", node.address(0)));
    two.ok(&["bucket", "ls"]);
    let other = Node::start();
    let two = two.env("HEADRACE_ENDPOINT", &format!("{},{}", node.address(0), other.address(0)));
    assert_mentions(two.run(&["bucket", "ls"]).exited(2).stderr, &["HEADRACE_TOKEN"]);

    // Those who were given the token keep their access, even if an editor has saved it again.
    fs::write(file.path(), format!("\u{feff}{}\r\n", token.trim())).unwrap();
    node.restart();
    for user in [node.cli(), stranger.env("HEADRACE_TOKEN", &token)] {
        assert_mentions(user.ok(&["bucket", "ls"]).text(), &["mine"]);
    }
}

#[tokio::test]
async fn health_needs_no_token_and_reflection_lists_the_services() {
    let node = Node::start();
    let health = HealthClient::new(node.channel()).check(HealthCheckRequest::default()).await.unwrap();
    assert_eq!(health.into_inner().status(), ServingStatus::Serving);

    let questions =
        [MessageRequest::ListServices(String::new()), MessageRequest::FileContainingSymbol("headrace.v1.Cache".into())];
    let questions =
        questions.map(|question| ServerReflectionRequest { host: String::new(), message_request: Some(question) });
    let mut reflection = ServerReflectionClient::new(node.channel());
    let mut answers = reflection.server_reflection_info(node.request(futures::stream::iter(questions))).await.unwrap();
    let mut next = async || answers.get_mut().message().await.unwrap().unwrap().message_response.unwrap();
    assert_mentions(format!("{:?}", next().await), &["headrace.v1.Cache", "headrace.v1.Admin"]);
    let MessageResponse::FileDescriptorResponse(file) = next().await else { panic!("the service is not described") };
    assert_mentions(String::from_utf8_lossy(&file.file_descriptor_proto[0]), &["Lookup"]);
}
