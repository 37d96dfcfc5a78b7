//! Managing buckets and tokens, and seeing the state of the nodes.

use std::sync::Arc;

use futures::{StreamExt, stream};
use headrace_proto::{
    Error, NodeId, Result, check_bucket_name,
    grpc::{
        AccessKey, BucketChange, BucketInfo, BucketName, Empty, NodeStatus, Right, S3Credentials, TokenInfo, TokenName,
        admin_client::AdminClient, hash_secret, new_secret,
    },
    placement::{Member, MemberState},
};
use tokio::time::Instant;

use crate::{Client, Route, Share, control::Channel, node::Node, route::Step};

/// How many nodes are asked for their status at once.
const STATUS_CALLS_IN_FLIGHT: usize = 64;

/// One member of the cluster, as this client finds it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeReport {
    pub member: Member,
    pub share: Share,
    /// The gRPC address that this client uses.
    pub address: String,
    pub status: Result<NodeStatus>,
    /// How this client moves payload to and from the node.
    pub route: Result<Route>,
}

impl NodeReport {
    /// One word, from the map and from what the node says itself: `up`, `catching-up`, `fenced`, `draining`,
    /// `drained`, `absent` or `unreachable`.
    pub fn state(&self) -> &'static str {
        let own_view = self.status.as_ref().map(|status| status.member.as_ref());
        match (self.member.state, own_view) {
            (MemberState::Absent, _) => "absent",
            (_, Err(_)) => "unreachable",
            (_, Ok(Some(member))) if member.fenced => "fenced",
            (MemberState::Draining, Ok(Some(member))) if member.drained => "drained",
            (MemberState::Draining, _) => "draining",
            (MemberState::Up, Ok(Some(member))) if !member.caught_up => "catching-up",
            (MemberState::Up, _) => "up",
        }
    }

    /// Why this client cannot use the node, if it cannot.
    pub fn error(&self) -> Option<&Error> {
        self.status.as_ref().err().or(self.route.as_ref().err())
    }
}

impl Node {
    pub(crate) async fn status(self: &Arc<Self>, deadline: Instant) -> Result<NodeStatus> {
        self.ask(deadline, |channel| async { AdminClient::new(channel).get_node_status(Empty {}).await }).await
    }
}

impl Client {
    /// Makes a bucket with these settings, and returns them with its id.
    ///
    /// ```no_run
    /// # async fn example(client: headrace::Client) -> headrace::Result<()> {
    /// let settings = headrace::BucketInfo { name: "kv".into(), immutable: true, ..Default::default() };
    /// client.create_bucket(settings).await?;
    /// # Ok(()) }
    /// ```
    pub async fn create_bucket(&self, settings: BucketInfo) -> Result<BucketInfo> {
        check_bucket_name(&settings.name)?;
        // With the id chosen here, a repeated call finds its own bucket and succeeds.
        let settings = &BucketInfo { id: headrace_proto::BucketId::random().0, ..settings };
        self.admin(|mut admin| async move { admin.create_bucket(settings.clone()).await }).await
    }

    /// Changes a bucket's settings while it is in use, and returns them all.
    pub async fn update_bucket(&self, change: &BucketChange) -> Result<BucketInfo> {
        self.admin(|mut admin| async move { admin.update_bucket(change.clone()).await }).await
    }

    /// The buckets that the token has any right on, by name.
    pub async fn list_buckets(&self) -> Result<Vec<BucketInfo>> {
        Ok(self.admin(|mut admin| async move { admin.list_buckets(Empty {}).await }).await?.buckets)
    }

    /// Removes a bucket and everything in it.
    pub async fn remove_bucket(&self, name: &str) -> Result<()> {
        check_bucket_name(name)?;
        self.admin(|mut admin| async move { admin.remove_bucket(BucketName { name: name.into() }).await }).await?;
        Ok(())
    }

    /// Makes a token with these rights by bucket name, where `*` is every bucket. Returns its secret, which
    /// cannot be looked up later.
    pub async fn create_token(&self, name: &str, rights: &[(&str, Right)]) -> Result<String> {
        let secret = new_secret();
        let mut token = TokenInfo { name: name.into(), hash: hash_secret(&secret), ..TokenInfo::default() };
        for &(bucket, right) in rights {
            let granted = token.rights.entry(bucket.into()).or_default();
            *granted = i32::from(right).max(*granted);
        }
        let token = &token;
        self.admin(|mut admin| async move { admin.create_token(token.clone()).await }).await?;
        Ok(secret)
    }

    pub async fn list_tokens(&self) -> Result<Vec<TokenInfo>> {
        Ok(self.admin(|mut admin| async move { admin.list_tokens(Empty {}).await }).await?.tokens)
    }

    pub async fn revoke_token(&self, name: &str) -> Result<()> {
        self.admin(|mut admin| async move { admin.revoke_token(TokenName { name: name.into() }).await }).await?;
        Ok(())
    }

    /// The keys with which this client's token reads through an S3 gateway. With `access_key`, those of that key's
    /// token instead, which needs the read right on every bucket.
    pub async fn s3_credentials(&self, access_key: Option<&str>) -> Result<S3Credentials> {
        self.admin(|mut admin| async move {
            match access_key {
                None => admin.get_own_s3_credentials(Empty {}).await,
                Some(access_key) => admin.get_s3_credentials(AccessKey { access_key: access_key.into() }).await,
            }
        })
        .await
    }

    /// Asks every node in the map. One that does not answer is reported with its error.
    pub async fn status(&self) -> Result<Vec<NodeReport>> {
        let view = self.view(self.step_deadline()).await?;
        let reports = view.map.members.iter().zip(&view.nodes).zip(Share::all(&view.map)).map(
            |((member, node), share)| async move {
                let deadline = self.step_deadline();
                let (status, route) = tokio::join!(node.status(deadline), node.route(deadline));
                NodeReport { member: member.clone(), share, address: node.address.to_string(), status, route }
            },
        );
        Ok(stream::iter(reports.collect::<Vec<_>>()).buffered(STATUS_CALLS_IN_FLIGHT).collect().await)
    }

    /// The node that an operator has named.
    pub(crate) async fn node(&self, id: NodeId) -> Result<Arc<Node>> {
        let node = self.view(self.step_deadline()).await?.find(id).cloned();
        node.map_err(|_| Error::invalid(format!("the cluster has no node {id}; see `headrace node ls`")))
    }

    /// Makes a call that any node can answer and that is safe to repeat.
    pub(crate) async fn admin<T, F>(&self, call: impl Fn(AdminClient<Channel>) -> F) -> Result<T>
    where
        F: Future<Output = Result<tonic::Response<T>, tonic::Status>>,
    {
        Step::start(self, self.step_deadline()).await?.ask_any(|channel| call(AdminClient::new(channel))).await
    }
}
