//! Payload that a client on the node's host reads straight out of the node's memory.

use headrace::Right;
use headrace_integration_tests::{Content, MIB, Node, create_bucket};
use headrace_proto::frame::{Decoder, Delivery, Frame, Operation, Payload, Reply};
use tokio::{io::AsyncReadExt, net::TcpStream};

use crate::frames::{Raw, encode};

const LENT: Content = Content { seed: 1, len: MIB };

/// Asks for a loan of [`LENT`], and returns the node's choice with the payload still in the socket. The range keeps
/// the chunk out of the memory tier, so it lies in memory that the next transfer could take.
async fn borrow(raw: &Raw<'_>) -> (Delivery, TcpStream) {
    let get = Operation::Get { range: 0..MIB as u64 / 2, whole: false };
    let request = encode(&raw.frame(0, "lent", get, Payload::Borrowed), 0);
    let (mut stream, mut decoder) = (raw.send(&[raw.hello().await, request].concat()).await, Decoder::default());
    loop {
        let byte = [stream.read_u8().await.unwrap()];
        if let Some(Frame::Reply { result, .. }) = decoder.next(&mut &byte[..]).unwrap().map(|received| received.frame)
        {
            let Ok(Reply::Found { delivery, .. }) = result else { panic!("{result:?}") };
            return (delivery, stream);
        }
    }
}

async fn expect_payload(mut stream: TcpStream) {
    let mut payload = vec![0; MIB / 2];
    stream.read_exact(&mut payload).await.unwrap();
    LENT.check_range(0..MIB / 2, &payload);
}

#[tokio::test]
async fn lent_memory_is_not_reused_before_its_receipt() {
    let node = Node::spec().flag("--memory", "256MiB").start();
    let raw = Raw::new(&node).await;
    LENT.put(&node.client().bucket("stock"), "lent").await;
    let (delivery, stream) = borrow(&raw).await;
    assert_eq!(delivery, Delivery::Lent);

    let other = create_bucket(&node.client(), "other").await;
    for seed in 2..6 {
        Content::new(seed, MIB).put(&other, "key").await;
    }
    expect_payload(stream).await;
}

#[tokio::test]
async fn a_token_that_can_be_revoked_gets_no_view_of_the_nodes_memory() {
    let node = Node::spec().flag("--memory", "256MiB").start();
    let token = node.client().create_token("admin", &[("*", Right::Admin)]).await.unwrap();
    let raw = Raw::new(&node).await.with_token(token);
    LENT.put(&node.client().bucket("stock"), "lent").await;
    let (delivery, stream) = borrow(&raw).await;
    assert_eq!(delivery, Delivery::Inline);
    expect_payload(stream).await;
}
