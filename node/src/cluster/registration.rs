//! Keeps this node registered in etcd under a lease, and makes sure that no other process has its identity.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use etcd_client::{Compare, CompareOp, PutOptions, TxnOp};
use headrace_cluster::{Mark, Timing};
use headrace_proto::{
    Error, Result,
    placement::{Member, MemberState},
};

use super::{
    etcd::Etcd,
    layout::{self, EPOCH, MARKS, NODES, Registration},
    membership::Membership,
};

/// How many times a lease is renewed within its period.
const RENEWALS: u32 = 4;

pub enum Claim {
    Granted {
        lease: i64,
    },
    /// Another process holds the registration.
    Taken(Error),
    /// An operator has declared this node powered off.
    Forgotten,
}

pub async fn claim(etcd: &Etcd, mine: &Registration, timing: Timing) -> Result<Claim> {
    let keys = [NODES, MARKS].map(|folder| etcd.node_key(folder, mine.member.id));
    let (found, _) = etcd.read(keys.clone().map(|key| TxnOp::get(key, None))).await?;
    let [holder, mark] = [0, 1].map(|at| found.get(at).and_then(|found| found.kvs().first()));
    if mark.map(|mark| layout::decode(mark.value())).transpose()? == Some(Mark::Forget) {
        return Ok(Claim::Forgotten);
    }
    if let Some(other) = holder.map(|holder| Registration::decode(holder.value())).transpose()?
        && !other.has_ended_for(&mine.boot, &mine.member.address)
    {
        return Ok(Claim::Taken(Error::invalid(format!(
            "another node with the same identity, {}, is running at {:?}\n\nhint: each node needs a data folder and \
             drives of its own; erase those of the one that was started from a copy",
            mine.member.id, other.member.address
        ))));
    }
    let seconds = timing.lease.as_secs_f64().ceil() as i64;
    let lease = etcd.call(|mut client| async move { client.lease_grant(seconds, None).await }).await?.id();
    let put = TxnOp::put(keys[0].clone(), mine.encode(), Some(PutOptions::new().with_lease(lease)));
    let revisions = [holder, mark].map(|pair| pair.map_or(0, |pair| pair.mod_revision()));
    let unchanged = keys.into_iter().zip(revisions).map(|(key, at)| Compare::mod_revision(key, CompareOp::Equal, at));
    match etcd.commit(unchanged.collect::<Vec<_>>(), [put]).await? {
        true => Ok(Claim::Granted { lease }),
        false => Err(Error::unavailable("this node's registration changed while it was renewed")),
    }
}

impl Membership {
    /// Ends when the node leaves, or another process has taken its identity.
    pub async fn stay_registered(self: Arc<Self>, mut registration: Registration) {
        let mut lease = None;
        while !self.progress.borrow().has_left {
            let member = self.describe(&registration.member);
            let is_listed = self.view.borrow().registered.get(&self.id) == Some(&member);
            registration.member = member;
            let outcome = match lease.filter(|_| is_listed) {
                Some(lease) => self.renew(lease).await,
                None => claim(&self.etcd, &registration, self.timing).await,
            };
            lease = None;
            match outcome {
                Ok(Claim::Granted { lease: granted }) => {
                    lease = Some(granted);
                    self.lease.store(granted, Relaxed);
                }
                Ok(Claim::Taken(error)) => return drop(self.failure.send_replace(Some(error))),
                Ok(Claim::Forgotten) => self.return_as_new_node().await,
                Err(error) => tracing::debug!(%error, "could not register"),
            }
            let pause = if lease.is_some() { self.timing.lease / RENEWALS } else { 2 * Timing::TICK };
            let _ = tokio::time::timeout(pause, self.registration_changed.notified()).await;
        }
    }

    async fn renew(&self, lease: i64) -> Result<Claim> {
        self.etcd.call(|mut client| async move { client.lease_keep_alive(lease).await }).await?;
        Ok(Claim::Granted { lease })
    }

    /// A node whose index cannot be written calls itself absent, so that its replicas take over.
    fn describe(&self, member: &Member) -> Member {
        let progress = *self.progress.borrow();
        let is_up = progress.has_dropped_old_heads
            && !progress.is_cut_off
            && !progress.is_stopping
            && self.store.health().is_ok();
        Member {
            state: if is_up { MemberState::Up } else { MemberState::Absent },
            capacity_bytes: super::capacity_bytes(&self.store),
            ..member.clone()
        }
    }

    /// Takes the operator's mark away, once this node has stored a map that lacks it.
    async fn return_as_new_node(&self) {
        let map = self.map();
        if map.index_of(self.id).is_none() && self.progress.borrow().stored_epoch == map.epoch {
            let unmark = TxnOp::delete(self.etcd.node_key(MARKS, self.id), None);
            // A failure leaves the mark, which leads here again.
            let _ = self.etcd.commit([self.etcd.has_number(EPOCH, map.epoch)], [unmark]).await;
        }
    }
}
