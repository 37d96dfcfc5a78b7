//! A client's calls on buckets, tokens, nodes and drives. Their comments are the docstrings of the Python classes.

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
};

use futures::future::try_join_all;
use headrace::{BucketChange, BucketInfo, DriveId, NodeId, NodeReport, Right, TokenInfo};
use pyo3::prelude::*;
use serde::Serialize;
use serde_json::json;

use crate::{
    arguments::{Size, Time},
    call::Call,
    client::Client,
    results::{Plain, invalid, raise},
};

impl Client {
    fn call<T, F>(&self, call: impl FnOnce(headrace::Client) -> F) -> PyResult<Call>
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
        F: Future<Output = headrace::Result<T>> + Send + 'static,
    {
        let engine = self.engine()?;
        let call = call(engine.client.clone());
        Ok(Call::new(engine, None, call))
    }

    /// A call about the node with this name, address, id or start of an id.
    fn call_on<T, F>(
        &self,
        node: String,
        call: impl FnOnce(headrace::Client, NodeId) -> F + Send + 'static,
    ) -> PyResult<Call>
    where
        T: Serialize + Send + 'static,
        F: Future<Output = headrace::Result<T>> + Send + 'static,
    {
        self.call(|client| async move {
            let node = client.find_node(&node).await?.id;
            call(client, node).await.map(Plain)
        })
    }
}

#[pymethods]
impl Client {
    /// Makes a bucket and returns its settings. In an immutable one a key always means the same bytes.
    #[pyo3(signature = (
        name, *, immutable = false, quota = None, ttl = None, keep_when_full = false,
        origin = None, origin_endpoint = None, revalidate = None,
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords")]
    fn create_bucket(
        &self,
        name: String,
        immutable: bool,
        quota: Option<Size>,
        ttl: Option<Time>,
        keep_when_full: bool,
        origin: Option<String>,
        origin_endpoint: Option<String>,
        revalidate: Option<Time>,
    ) -> PyResult<Call> {
        let (quota_bytes, ttl_ms, revalidate_ms) =
            (quota.map(|quota| quota.0), ttl.map(Time::millis), revalidate.map(Time::millis));
        let settings = BucketInfo {
            name,
            immutable,
            quota_bytes,
            ttl_ms,
            keep_when_full,
            origin,
            origin_endpoint,
            revalidate_ms,
            ..Default::default()
        };
        self.call(|client| async move { client.create_bucket(settings).await.map(Plain) })
    }

    /// Changes the settings that are given, where 0 removes one, and returns them all.
    #[pyo3(signature = (name, *, quota = None, ttl = None, keep_when_full = None, revalidate = None))]
    fn update_bucket(
        &self,
        name: String,
        quota: Option<Size>,
        ttl: Option<Time>,
        keep_when_full: Option<bool>,
        revalidate: Option<Time>,
    ) -> PyResult<Call> {
        let change = BucketChange {
            name,
            quota_bytes: quota.map(|quota| quota.0),
            ttl_ms: ttl.map(Time::millis),
            revalidate_ms: revalidate.map(Time::millis),
            keep_when_full,
        };
        self.call(|client| async move { client.update_bucket(&change).await.map(Plain) })
    }

    /// The settings of each bucket that the token has any right on.
    fn list_buckets(&self) -> PyResult<Call> {
        self.call(|client| async move { client.list_buckets().await.map(Plain) })
    }

    /// Removes a bucket and everything in it.
    fn remove_bucket(&self, name: String) -> PyResult<Call> {
        self.call(|client| async move { client.remove_bucket(&name).await.map(Plain) })
    }

    /// Makes a token with "read", "write" or "admin" by bucket name, where "*" is every bucket. Returns its secret.
    fn create_token(&self, name: String, rights: HashMap<String, String>) -> PyResult<Call> {
        let parse = |(bucket, right): (String, String)| {
            let known = Right::from_str_name(&format!("RIGHT_{}", right.trim().to_uppercase()));
            let known = known.filter(|known| *known != Right::None);
            Ok((bucket, known.ok_or_else(|| invalid(format!("{right:?} is not a right; use read, write or admin")))?))
        };
        let rights: Vec<_> = rights.into_iter().map(parse).collect::<PyResult<_>>()?;
        self.call(|client| async move {
            let rights: Vec<_> = rights.iter().map(|(bucket, right)| (bucket.as_str(), *right)).collect();
            client.create_token(&name, &rights).await
        })
    }

    /// Each token's rights, by its name.
    fn list_tokens(&self) -> PyResult<Call> {
        let word = |right| format!("{:?}", Right::try_from(right).unwrap_or(Right::None)).to_lowercase();
        let describe = move |TokenInfo { name, rights, .. }| {
            (name, rights.into_iter().map(|(bucket, right)| (bucket, word(right))).collect::<BTreeMap<_, _>>())
        };
        self.call(|client| async move {
            Ok(client.list_tokens().await?.into_iter().map(describe).collect::<BTreeMap<_, _>>())
        })
    }

    /// Ends a token's access.
    fn revoke_token(&self, name: String) -> PyResult<Call> {
        self.call(|client| async move { client.revoke_token(&name).await.map(Plain) })
    }

    /// The keys with which this client's token reads through an S3 gateway, and the `buckets` that they open.
    fn s3_credentials(&self) -> PyResult<Call> {
        self.call(|client| async move { client.s3_credentials(None).await.map(Plain) })
    }

    /// For each node: its `member` record, `state`, `share` of partitions, `address`, `status`, this client's `route`
    /// to it, and any `error`.
    fn status(&self) -> PyResult<Call> {
        let describe = |report: &NodeReport| {
            let NodeReport { member, share, address, status, route, .. } = report;
            let member = json!({ "id": member.id.to_string(), "name": member.name, "zone": member.zone });
            json!({
                "member": member, "state": report.state(), "share": share, "address": address,
                "status": status.as_ref().ok(), "route": route.as_ref().ok(),
                "error": report.error().map(ToString::to_string),
            })
        };
        self.call(|client| async move { Ok(Plain(client.status().await?.iter().map(describe).collect::<Vec<_>>())) })
    }

    /// What a node finds about its machine: for each `check`, whether it `is_problem`, and the `detail`.
    fn diagnose(&self, node: String) -> PyResult<Call> {
        self.call_on(node, |client, node| async move { client.diagnose(node).await })
    }

    /// Moves all of a node's data to the others, and returns once it may be switched off. `force` goes on even if they
    /// must evict, or are fewer than the replicas. If this call is interrupted, the drain goes on.
    #[pyo3(signature = (node, *, force = false))]
    fn drain_node(&self, node: String, force: bool) -> PyResult<Call> {
        self.call_on(node, move |client, node| async move { client.drain_node(node, force, drop).await })
    }

    /// Lets a draining or drained node take data again.
    fn cancel_drain(&self, node: String) -> PyResult<Call> {
        self.call_on(node, |client, node| async move { client.cancel_drain(node).await })
    }

    /// Declares a node powered off, and gives up what only it held. One that is merely cut off could serve stale data.
    fn forget_node(&self, node: String) -> PyResult<Call> {
        self.call_on(node, |client, node| async move { client.forget_node(node).await })
    }

    /// Changes how many nodes hold each object. `force` goes on even if that evicts, or the nodes are fewer.
    #[pyo3(signature = (replicas, *, force = false))]
    fn set_replicas(&self, replicas: i64, force: bool) -> PyResult<Call> {
        // The node refuses 0, and names the range.
        let replicas = u8::try_from(replicas).unwrap_or(0);
        self.call(move |client| async move { client.set_replicas(replicas, force).await.map(Plain) })
    }

    /// Puts the nodes' map, buckets and tokens into an emptied etcd. Every node must answer, except those in `forget`.
    #[pyo3(signature = (*, forget = Vec::new()))]
    fn refill_etcd(&self, forget: Vec<String>) -> PyResult<Call> {
        self.call(|client| async move {
            let members = try_join_all(forget.iter().map(|node| client.find_node(node))).await?;
            let ids: Vec<_> = members.into_iter().map(|member| member.id).collect();
            client.refill_etcd(&ids).await.map(Plain)
        })
    }

    /// Gives a node a blank device or file, by its full path on that node. Returns the drive's id.
    fn add_drive(&self, node: String, path: PathBuf) -> PyResult<Call> {
        let path = path.into_os_string().into_string().map_err(|path| invalid(format!("{path:?} is not UTF-8")))?;
        self.call_on(node, |client, node| async move { Ok(client.add_drive(node, &path).await?.to_string()) })
    }

    /// Moves the data of the drive with this id to its node's other drives, and leaves it blank. If this call is
    /// interrupted, the removal goes on.
    fn remove_drive(&self, node: String, drive: &str) -> PyResult<Call> {
        let drive: DriveId = drive.trim().parse().map_err(raise)?;
        self.call_on(node, move |client, node| async move { client.remove_drive(node, drive, |_| ()).await })
    }
}
