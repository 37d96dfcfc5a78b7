//! The one error type, which crosses both planes unchanged.

use serde::{Deserialize, Serialize};
use tonic::{Code, Status};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What failed and what to try. A miss is not an error.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: Kind,
    message: String,
}

/// Errors by what the caller does next. Frames carry the position of a variant: add new ones at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Kind {
    /// The call can never succeed as it is.
    Invalid,
    /// The range starts past the end of the object.
    OutOfRange,
    /// The object does not fit the buffer.
    BufferTooSmall,
    NoSuchBucket,
    AlreadyExists,
    /// The token is missing, wrong or revoked.
    Unauthenticated,
    /// The token lacks the right.
    Denied,
    /// No node can serve this now. A write did *not* take effect, so the call may be repeated.
    Unavailable,
    /// The node has a newer map than the request, or does not own the key, and did nothing. The SDK follows it.
    Moved,
    /// The deadline passed. A write may still take effect.
    TimedOut,
    /// A write was started, but its outcome is unknown. It may still take effect.
    Unconfirmed,
    /// There is no room, and nothing may be evicted to make some.
    Full,
    /// Bytes failed their checksum again and again.
    Corrupt,
    /// The version that was opened has been replaced or evicted.
    Gone,
    /// A bucket's origin failed or refused.
    Origin,
    /// The caller's own reader, writer or memory failed.
    Io,
    /// The other side broke the protocol, or a node failed in a way that only its operator can fix.
    Internal,
    /// A node's certificate was refused, or only one side uses TLS. Nothing was sent to that node.
    Untrusted,
}

impl Error {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Kind::Invalid, message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(Kind::Unavailable, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(Kind::Internal, message)
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn message(&self) -> &str {
        &self.message
    }
}

impl AsRef<Self> for Error {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(Kind::Io, error.to_string())
    }
}

/// gRPC has too few codes, so the exact kind travels in this trailer.
const KIND_TRAILER: &str = "headrace-kind-bin";

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error.kind {
            Kind::Invalid | Kind::BufferTooSmall => Code::InvalidArgument,
            Kind::OutOfRange => Code::OutOfRange,
            Kind::NoSuchBucket | Kind::Gone => Code::NotFound,
            Kind::AlreadyExists => Code::AlreadyExists,
            Kind::Unauthenticated | Kind::Untrusted => Code::Unauthenticated,
            Kind::Denied => Code::PermissionDenied,
            Kind::Unavailable => Code::Unavailable,
            Kind::Moved | Kind::Origin => Code::FailedPrecondition,
            Kind::TimedOut => Code::DeadlineExceeded,
            Kind::Unconfirmed => Code::Unknown,
            Kind::Full => Code::ResourceExhausted,
            Kind::Corrupt => Code::DataLoss,
            Kind::Io | Kind::Internal => Code::Internal,
        };
        let mut status = Status::new(code, error.message);
        let kind = postcard::to_vec(&error.kind).expect("a kind always encodes");
        status.metadata_mut().insert_bin(KIND_TRAILER, tonic::metadata::MetadataValue::from_bytes(&kind));
        status
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let trailer = status.metadata().get_bin(KIND_TRAILER).and_then(|value| value.to_bytes().ok());
        if let Some(kind) = trailer.and_then(|bytes| postcard::from_bytes(&bytes).ok()) {
            return Self::new(kind, status.message());
        }
        // No node wrote this status: it comes from the gRPC stack, whose innermost cause says the most.
        let cause = std::iter::successors(std::error::Error::source(&status), |cause| cause.source()).last();
        if let Some(own) = cause.and_then(|cause| cause.downcast_ref::<Self>()) {
            return own.clone();
        }
        let kind = match status.code() {
            Code::Unimplemented => {
                return Self::invalid("the server does not offer this call; check the endpoint and the node's version");
            }
            Code::InvalidArgument | Code::OutOfRange => Kind::Invalid,
            _ => Kind::Unavailable,
        };
        Self::new(kind, cause.map_or_else(|| status.message().to_owned(), ToString::to_string))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kinds_that_share_a_code_stay_apart() {
        for kind in [Kind::Moved, Kind::Origin, Kind::Gone, Kind::NoSuchBucket] {
            let error = Error::new(kind, "why");
            assert_eq!(Error::from(Status::from(error.clone())), error);
        }
    }
}
