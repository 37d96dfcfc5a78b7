//! The errors that several parts of the store give.

use std::fmt::Display;
use std::io;
use std::path::Path;

use headrace_proto::{Error, Kind};
use rustix::io::Errno;

/// A drive, data folder or setting that the store will not use, and has left as it was.
pub fn refused(problem: impl Display, fix: impl Display) -> Error {
    Error::invalid(format!("{problem}; {fix}"))
}

/// `Unavailable` if the hardware has failed.
pub fn io(action: &str, path: &Path, cause: impl Into<io::Error>) -> Error {
    let cause = cause.into();
    let problem = format!("cannot {action} {path:?}: {cause}");
    match cause.kind() {
        io::ErrorKind::PermissionDenied => refused(problem, "let the node's user read and write it"),
        io::ErrorKind::NotFound => refused(problem, "check the path"),
        io::ErrorKind::StorageFull => refused(problem, "free some space there, or lower --capacity"),
        _ if matches!(Errno::from_io_error(&cause), Some(Errno::IO | Errno::NXIO | Errno::NODEV | Errno::NODATA)) => {
            Error::unavailable(format!("{problem}; check that device, or replace it"))
        }
        _ => Error::internal(problem),
    }
}

pub fn newer_format(path: &Path, found: u32) -> Error {
    refused(
        format!("{path:?} is in format version {found}, which this Headrace does not know"),
        "run the Headrace release that wrote it, or a later one",
    )
}

pub fn index(cause: impl Display) -> Error {
    Error::internal(format!("cannot read the index: {cause}"))
}

pub fn closed() -> Error {
    Error::unavailable("the node is stopping")
}

pub fn bucket_removed() -> Error {
    Error::new(Kind::NoSuchBucket, "the bucket has been removed")
}
