//! Who signed a request, and whether their Headrace token allows it.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use headrace::{Client, Kind, S3Credentials};
use parking_lot::Mutex;
use s3s::{
    S3Result,
    access::{S3Access, S3AccessContext},
    auth::{Credentials, S3Auth, SecretKey},
    s3_error,
    validation::NameValidation,
};

use super::service::to_s3;

/// A revoked token stops working at the gateway within this time.
const REMEMBER_FOR: Duration = Duration::from_secs(1);

/// Credentials by access key. Only real ones are remembered, so the cluster's tokens bound them.
#[derive(Clone)]
pub struct Keys {
    client: Client,
    known: Arc<Mutex<HashMap<String, Known>>>,
}

struct Known {
    credentials: Arc<S3Credentials>,
    asked: Instant,
}

impl Keys {
    /// Fails unless the client's token may look credentials up.
    pub async fn new(client: Client) -> headrace::Result<Self> {
        let own = client.s3_credentials(None).await?;
        client.s3_credentials(Some(&own.access_key)).await?;
        Ok(Self { client, known: Arc::default() })
    }

    pub async fn of(&self, signer: Option<&Credentials>) -> S3Result<Arc<S3Credentials>> {
        let unsigned =
            || s3_error!(AccessDenied, "Sign the request with the keys that `headrace s3-credentials` prints");
        self.find(&signer.ok_or_else(unsigned)?.access_key).await
    }

    async fn find(&self, access_key: &str) -> S3Result<Arc<S3Credentials>> {
        let is_fresh = |known: &Known| known.asked.elapsed() < REMEMBER_FOR;
        if let Some(known) = self.known.lock().get(access_key).filter(|known| is_fresh(known)) {
            return Ok(known.credentials.clone());
        }
        let asked = Instant::now();
        let credentials = match self.client.s3_credentials(Some(access_key)).await {
            Ok(credentials) => Arc::new(credentials),
            Err(error) if error.kind() == Kind::Invalid => return Err(s3_error!(InvalidAccessKeyId, "{error}")),
            Err(error) => return Err(to_s3(error)),
        };
        let mut known = self.known.lock();
        known.retain(|_, known| is_fresh(known));
        known.insert(access_key.into(), Known { credentials: credentials.clone(), asked });
        Ok(credentials)
    }
}

#[async_trait::async_trait]
impl S3Auth for Keys {
    async fn get_secret_key(&self, access_key: &str) -> S3Result<SecretKey> {
        Ok(self.find(access_key).await?.secret_key.as_str().into())
    }
}

#[async_trait::async_trait]
impl S3Access for Keys {
    async fn check(&self, request: &mut S3AccessContext<'_>) -> S3Result<()> {
        let credentials = self.of(request.credentials()).await?;
        match request.s3_path().get_bucket_name() {
            Some(bucket) if !credentials.may_read(bucket) => {
                Err(s3_error!(AccessDenied, "The token lacks the read right on this bucket"))
            }
            _ => Ok(()),
        }
    }
}

/// Headrace allows bucket names that S3 does not, such as `kv`, and checks them itself.
pub struct AnyName;

impl NameValidation for AnyName {
    fn validate_bucket_name(&self, name: &str) -> bool {
        !name.is_empty()
    }
}
