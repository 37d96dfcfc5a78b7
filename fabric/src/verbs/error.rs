//! Why RDMA cannot be used, or stopped working. Each message names the fix, because it ends up in front of a user as
//! the reason for a fallback.

use std::fmt::Write;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no RDMA device is visible; RDMA needs a RoCE or InfiniBand NIC, /dev/infiniband and rdma-core's libraries"
    )]
    NoDevice,
    #[error("there is no RDMA device {wanted:?}; choose from {found}")]
    UnknownDevice { wanted: String, found: String },
    #[error("the link of RDMA device {0} is down; check it with `rdma link`")]
    LinkDown(String),
    #[error("RDMA device {0} has no GID; give its network interface an IP address")]
    NoGid(String),
    #[error("RDMA device {nic} has no GID at index {index}; `ibv_devinfo -v` lists those that it has")]
    UnknownGidIndex { nic: String, index: u8 },
    #[error(
        "the locked-memory limit of {limit_kib} KiB leaves no room to register {wanted_kib} KiB for RDMA; \
         raise it (`ulimit -l`, or LimitMEMLOCK in systemd) or grant CAP_IPC_LOCK"
    )]
    LockedMemory { wanted_kib: u64, limit_kib: u64 },
    #[error("memory that is not registered with RDMA device {0} was given to an RDMA transfer")]
    Unregistered(String),
    #[error("the peer's ranges are shorter than the RDMA transfer")]
    RemoteTooShort,
    #[error("the RDMA connection on {nic} broke: {cause}")]
    Broken { nic: String, cause: String },
    #[error("cannot {action}: {cause}")]
    Verbs { action: String, cause: String },
}

impl Error {
    /// For `map_err`. Keeps the whole chain of causes, since sideway's outermost errors say little.
    pub(super) fn verbs<E: std::error::Error>(action: &str, nic: &str) -> impl FnOnce(E) -> Self {
        move |error| {
            let mut cause = error.to_string();
            for inner in std::iter::successors(error.source(), |outer| outer.source()) {
                let _ = write!(cause, ": {inner}");
            }
            Self::Verbs { action: format!("{action} on RDMA device {nic}"), cause }
        }
    }
}
