//! The service that manages buckets, tokens and drives, and reports on the node.

use std::path::Path;

use headrace_proto::{
    BucketId, Error,
    grpc::{
        AccessKey, BucketChange, BucketInfo, BucketList, BucketName, Diagnosis, DrivePath, DriveRef, EVERY_BUCKET,
        Empty, NodeStatus, Right, S3Credentials, TokenInfo, TokenList, TokenName, admin_server::Admin,
    },
};
use tonic::{Request, Response, Result};

use super::Service;
use crate::{access::Caller, node::blocking};

impl Service {
    /// Starts a method that needs the admin right on the cluster as a whole.
    pub fn open_as_admin<T>(&self, request: Request<T>) -> Result<T> {
        let (caller, message) = self.open(request)?;
        self.require_admin(&caller).map(|()| message)
    }

    pub fn require_admin(&self, caller: &Caller) -> Result<()> {
        Ok(caller.require(&self.0.cluster.catalog(), EVERY_BUCKET, Right::Admin)?)
    }
}

#[tonic::async_trait]
impl Admin for Service {
    async fn create_bucket(&self, request: Request<BucketInfo>) -> Result<Response<BucketInfo>> {
        let (caller, mut bucket) = self.open(request)?;
        caller.require(&self.0.cluster.catalog(), &bucket.name, Right::Admin)?;
        if bucket.policy().has_origin() {
            // The bucket opens to its readers whatever the nodes' credentials and network reach.
            caller.require(&self.0.cluster.catalog(), EVERY_BUCKET, Right::Admin)?;
            self.0.origins.admit(&mut bucket).await?;
        }
        if bucket.id == 0 {
            bucket.id = BucketId::random().0;
        }
        self.0.cluster.update_catalog(|catalog| catalog.add_bucket(&bucket)).await?;
        Ok(bucket.into())
    }

    async fn update_bucket(&self, request: Request<BucketChange>) -> Result<Response<BucketInfo>> {
        let (caller, change) = self.open(request)?;
        caller.require(&self.0.cluster.catalog(), &change.name, Right::Admin)?;
        self.0.cluster.update_catalog(|catalog| catalog.change_bucket(&change)).await?;
        Ok(self.0.cluster.catalog().bucket_named(&change.name)?.clone().into())
    }

    async fn list_buckets(&self, request: Request<Empty>) -> Result<Response<BucketList>> {
        let (caller, _) = self.open(request)?;
        let catalog = self.0.cluster.durable_catalog()?;
        let mut buckets: Vec<_> =
            catalog.buckets().filter(|bucket| caller.may(&catalog, &bucket.name, Right::Read)).cloned().collect();
        buckets.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(BucketList { buckets }.into())
    }

    async fn remove_bucket(&self, request: Request<BucketName>) -> Result<Response<Empty>> {
        let (caller, BucketName { name }) = self.open(request)?;
        caller.require(&self.0.cluster.catalog(), &name, Right::Admin)?;
        self.0.cluster.update_catalog(|catalog| catalog.remove_bucket(&name)).await?;
        Ok(Empty {}.into())
    }

    async fn create_token(&self, request: Request<TokenInfo>) -> Result<Response<Empty>> {
        let token = self.open_as_admin(request)?;
        self.0.cluster.update_catalog(|catalog| catalog.add_token(&token)).await?;
        Ok(Empty {}.into())
    }

    async fn list_tokens(&self, request: Request<Empty>) -> Result<Response<TokenList>> {
        self.open_as_admin(request)?;
        let without_hash = |token: &TokenInfo| TokenInfo { hash: String::new(), ..token.clone() };
        let mut tokens: Vec<_> = self.0.cluster.durable_catalog()?.tokens().map(without_hash).collect();
        tokens.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(TokenList { tokens }.into())
    }

    async fn revoke_token(&self, request: Request<TokenName>) -> Result<Response<Empty>> {
        let TokenName { name } = self.open_as_admin(request)?;
        self.0.cluster.update_catalog(|catalog| catalog.remove_token(&name)).await?;
        Ok(Empty {}.into())
    }

    async fn get_own_s3_credentials(&self, request: Request<Empty>) -> Result<Response<S3Credentials>> {
        let (caller, _) = self.open(request)?;
        Ok(self.0.s3_credentials(&caller).into())
    }

    async fn get_s3_credentials(&self, request: Request<AccessKey>) -> Result<Response<S3Credentials>> {
        let (caller, AccessKey { access_key }) = self.open(request)?;
        caller.require(&self.0.cluster.catalog(), EVERY_BUCKET, Right::Read)?;
        Ok(self.0.s3_credentials(&self.0.holder_of(&access_key).await?).into())
    }

    async fn diagnose(&self, request: Request<Empty>) -> Result<Response<Diagnosis>> {
        let (node, dialled) = (self.0.clone(), super::dialled(&request));
        self.open_as_admin(request)?;
        Ok(Diagnosis { findings: blocking(&self.0.store, move |_| Ok(node.diagnose(dialled))).await? }.into())
    }

    async fn get_node_status(&self, request: Request<Empty>) -> Result<Response<NodeStatus>> {
        let (caller, _) = self.open(request)?;
        Ok(self.0.status(&caller).into())
    }

    async fn add_drive(&self, request: Request<DrivePath>) -> Result<Response<DriveRef>> {
        let DrivePath { path } = self.open_as_admin(request)?;
        if !Path::new(&path).is_absolute() {
            return Err(Error::invalid(format!("{path:?} is relative; give the drive's full path on the node")).into());
        }
        let id = blocking(&self.0.store, move |store| store.add_drive(path.as_ref())).await?;
        self.0.cluster.drives_changed(&self.0.peers);
        Ok(DriveRef { id: id.to_string() }.into())
    }

    async fn remove_drive(&self, request: Request<DriveRef>) -> Result<Response<Empty>> {
        let id = self.open_as_admin(request)?.id.parse()?;
        blocking(&self.0.store, move |store| store.remove_drive(id)).await?;
        self.0.cluster.drives_changed(&self.0.peers);
        Ok(Empty {}.into())
    }
}
