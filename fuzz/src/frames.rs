//! The data plane's byte stream. The input is a cut size, then the stream.

use headrace_proto::frame::{self, Decoder, Delivery, Frame, Operation, Payload, Received, Remote, Reply, Request};
use headrace_proto::{BucketId, CHUNK_BYTES, Error, Head, Ticket, Version};

pub fn samples() -> Vec<Vec<u8>> {
    let request = |operation, payload| {
        let (bucket, key) = (BucketId(1), "key".to_owned());
        let request = Request { epoch: 2, timeout_ms: 3, trace: None, bucket, key, operation, payload };
        Frame::Request { id: 4, request }
    };
    let remote = Remote { region: 1, offset: 2, len: 3 };
    let frames = [
        Frame::Hello { version: 1, ticket: Ticket(2) },
        request(Operation::Write { version: Version(1), index: 2 }, Payload::Inline),
        request(Operation::Delete, Payload::Remote { pieces: vec![remote; 3].into(), may_pull: true }),
        Frame::Reply { id: 1, result: Ok(Reply::Found { head: Some(Head::default()), delivery: Delivery::Inline }) },
        Frame::Goodbye(Error::unavailable("stopping")),
    ];
    let sample = |frame| {
        let mut input = vec![5];
        frame::encode(&mut input, &frame, &[7; 8], 3);
        input.extend(b"abc");
        frame::encode(&mut input, &Frame::Alive, &[], 0);
        input
    };
    frames.map(sample).into()
}

pub fn check(input: &[u8]) -> bool {
    let Some((&cut, stream)) = input.split_first() else { return false };
    // The same bytes as one message under the right prefix, so that a mutation may change a field's length.
    let message = stream.get(8..).unwrap_or_default();
    let prefixed = [&(message.len() as u64).to_le_bytes(), message].concat();
    check_stream(&prefixed, cut) | check_stream(stream, cut)
}

fn check_stream(stream: &[u8], cut: u8) -> bool {
    let whole = decode(stream, usize::MAX);
    assert_eq!(whole, decode(stream, usize::from(cut) + 1), "the cuts of a stream matter");
    for received in &whole.0 {
        assert!(received.payload_len <= CHUNK_BYTES);
        let mut again = Vec::new();
        frame::encode(&mut again, &received.frame, &received.sums, received.payload_len);
        assert_eq!(Decoder::default().next(&mut &again[..]).unwrap().as_ref(), Some(received));
    }
    !whole.0.is_empty()
}

/// The frames of a stream that arrives in pieces of `cut` bytes, and the error that ends it.
fn decode(stream: &[u8], cut: usize) -> (Vec<Received>, Option<Error>) {
    let (mut decoder, mut frames, mut payload_left) = (Decoder::default(), Vec::new(), 0);
    for mut piece in stream.chunks(cut) {
        while !piece.is_empty() {
            let payload = piece.len().min(payload_left);
            (piece, payload_left) = (&piece[payload..], payload_left - payload);
            match decoder.next(&mut piece) {
                Ok(Some(received)) => {
                    payload_left = received.payload_len;
                    frames.push(received);
                }
                Ok(None) => assert!(piece.is_empty(), "the decoder left input without finding a frame"),
                Err(error) => return (frames, Some(error)),
            }
        }
    }
    (frames, None)
}
