//! S3, GCS, Azure and HTTP origins, through `object_store`, which also backs off and resumes a broken reply.

use std::{ops::Range, sync::Arc, time::Duration};

use futures::TryStreamExt;
use headrace_proto::{Error, Kind, Result};
use object_store::{
    BackoffConfig, ClientConfigKey, GetOptions, GetResult, ListResult, ObjectStore, ObjectStoreExt, RetryConfig,
    aws::{AmazonS3Builder, AmazonS3ConfigKey},
    azure::{AzureConfigKey, MicrosoftAzureBuilder},
    gcp::{GoogleCloudStorageBuilder, GoogleConfigKey},
    http::HttpBuilder,
    list::{PaginatedListOptions, PaginatedListStore},
    path::Path,
};

use super::{
    address::{Address, Scheme},
    source::Description,
};

const BACKOFF: BackoffConfig =
    BackoffConfig { init_backoff: Duration::from_millis(50), max_backoff: Duration::from_secs(3), base: 3.0 };
const RETRY: RetryConfig = RetryConfig { backoff: BACKOFF, max_retries: 12, retry_timeout: Duration::from_secs(18) };
/// The fill has a limit of its own, which does not count against the origin the time spent waiting for memory.
const NO_TIMEOUT: &str = "1day";
const METADATA_PATHS: [&str; 4] =
    ["/latest/api/token", "/latest/meta-data/", "/computeMetadata/", "/metadata/identity/"];
const MAX_CAUSE_BYTES: usize = 500;
const UNTRUSTED: &str = "check its certificate; for a private CA, name the CA's file in every node's SSL_CERT_FILE";

pub struct Cloud {
    store: Arc<dyn ObjectStore>,
    /// Asks a web server for a folder first, since the library would retry the 501 of one that cannot list.
    impatient: Option<Arc<dyn ObjectStore>>,
    /// An HTTP server has no pages.
    pub pages: Option<Arc<dyn PaginatedListStore>>,
    scheme: Scheme,
}

pub struct Download(GetResult);

impl Cloud {
    pub fn new(address: &Address, stall: Duration, is_patient: bool) -> Result<Self> {
        let (scheme, name) = (address.scheme, address.url.host_str().unwrap_or_default());
        let retry = if is_patient { RETRY } else { RetryConfig { max_retries: 1, ..RETRY } };
        // Whoever writes http:// as an endpoint means it.
        let options = [
            (ClientConfigKey::AllowHttp, "true".into()),
            (ClientConfigKey::Timeout, NO_TIMEOUT.into()),
            (ClientConfigKey::ReadTimeout, format!("{}ms", stall.as_millis().max(1))),
        ];
        macro_rules! build {
            ($builder:expr, $key:expr) => {{
                let builder =
                    options.into_iter().fold($builder, |builder, (key, value)| builder.with_config($key(key), value));
                let built = builder.with_retry(retry).build();
                Arc::new(built.map_err(|error| failure("cannot be set up", &error, credentials(scheme)))?)
            }};
        }
        fn paged<S: ObjectStore + PaginatedListStore>(store: Arc<S>, scheme: Scheme) -> Cloud {
            Cloud { store: store.clone(), impatient: None, pages: Some(store), scheme }
        }
        Ok(match scheme {
            Scheme::S3 => {
                let builder = AmazonS3Builder::from_env().with_bucket_name(name);
                let builder =
                    address.endpoint.iter().fold(builder, |it, url| it.with_config(AmazonS3ConfigKey::S3Endpoint, url));
                paged(build!(builder, AmazonS3ConfigKey::Client), scheme)
            }
            Scheme::Google => paged(
                build!(GoogleCloudStorageBuilder::from_env().with_bucket_name(name), GoogleConfigKey::Client),
                scheme,
            ),
            Scheme::Azure => paged(
                build!(MicrosoftAzureBuilder::from_env().with_container_name(name), AzureConfigKey::Client),
                scheme,
            ),
            Scheme::Http | Scheme::File => {
                let builder = HttpBuilder::new().with_url(address.url.origin().ascii_serialization());
                let impatient = is_patient.then(|| Self::new(address, stall, false)).transpose()?.map(|it| it.store);
                Self { store: build!(builder, std::convert::identity), impatient, pages: None, scheme }
            }
        })
    }

    pub async fn probe(&self, address: &Address) -> Result<()> {
        let outcome = match &self.pages {
            Some(pages) => {
                let options = PaginatedListOptions { max_keys: Some(1), ..Default::default() };
                pages.list_paginated(Some(&address.prefix), options).await.map(drop)
            }
            // Web servers answer for a folder in all kinds of ways, so any answer but an outage or a login will do.
            None => {
                self.store.head(&Path::parse(&address.prefix).unwrap_or_default()).await.map(drop).or_else(|error| {
                    let is_outage = ["status code: 5", "status code: 401", "HTTP error"]
                        .iter()
                        .any(|it| error.to_string().contains(it));
                    if is_outage { Err(error) } else { Ok(()) }
                })
            }
        };
        outcome.map_err(|error| match error.to_string() {
            // Without credentials in the environment, the library asks the machine's metadata service.
            text if METADATA_PATHS.iter().any(|path| text.contains(path)) => {
                failure("cannot be read, since the node has no credentials", &error, credentials(self.scheme))
            }
            text if text.contains("status code: 404") => {
                failure("has no such bucket", &error, "check its name, and the endpoint")
            }
            _ => self.failure(&error),
        })
    }

    /// All of one folder, for an origin without pages.
    pub async fn folder(&self, path: &Path) -> Result<ListResult> {
        const HINT: &str = "only WebDAV servers can, so name the keys, as in a manifest";
        let refusals = ["400", "403", "405", "501"].map(|code| format!("status code: {code}"));
        match self.impatient.as_ref().unwrap_or(&self.store).list_with_delimiter(Some(path)).await {
            Ok(listed) => Ok(listed),
            Err(error) if refusals.iter().any(|refusal| error.to_string().contains(refusal)) => {
                Err(Error::invalid(failure("cannot be listed", &error, HINT).message()))
            }
            Err(_) => {
                self.store.list_with_delimiter(Some(path)).await.map_err(|it| failure("cannot be listed", &it, HINT))
            }
        }
    }

    pub async fn describe(&self, path: &Path) -> Result<Option<Description>> {
        Ok(self.found(self.store.head(path).await)?.as_ref().map(Description::from))
    }

    pub async fn start(&self, path: &Path, range: Option<Range<u64>>) -> Result<Option<Download>> {
        Ok(self.found(self.store.get_opts(path, GetOptions::new().with_range(range)).await)?.map(Download))
    }

    pub fn failure(&self, error: &object_store::Error) -> Error {
        failure("failed", error, credentials(self.scheme))
    }

    fn found<T>(&self, result: object_store::Result<T>) -> Result<Option<T>> {
        match result {
            Ok(found) => Ok(Some(found)),
            // The library also reports a refused method as not found.
            Err(error @ object_store::Error::NotFound { .. }) if !error.to_string().contains("status code: 405") => {
                Ok(None)
            }
            Err(error) => Err(self.failure(&error)),
        }
    }
}

impl Download {
    pub fn description(&self) -> Description {
        Description::from(&self.0.meta)
    }

    /// Fails unless the reply is exactly as long as `target`.
    pub async fn read(self, mut target: &mut [u8]) -> Result<()> {
        let wrong_length =
            || Error::new(Kind::Origin, "the origin sent more or fewer bytes than it announced; check it");
        let mut pieces = self.0.into_stream();
        while let Some(piece) = pieces.try_next().await.map_err(|error| failure("broke off", &error, "check it"))? {
            target.split_off_mut(..piece.len()).ok_or_else(wrong_length)?.copy_from_slice(&piece);
        }
        if target.is_empty() { Ok(()) } else { Err(wrong_length()) }
    }
}

fn credentials(scheme: Scheme) -> &'static str {
    match scheme {
        Scheme::S3 => {
            "check the origin, and the credentials in the node's environment (AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION)"
        }
        Scheme::Google => {
            "check the origin, and the credentials in the node's environment (GOOGLE_APPLICATION_CREDENTIALS)"
        }
        Scheme::Azure => {
            "check the origin, and the credentials in the node's environment (AZURE_STORAGE_ACCOUNT_NAME, AZURE_STORAGE_ACCOUNT_KEY)"
        }
        Scheme::Http | Scheme::File => {
            "check that the server is up, needs no login, and answers HEAD and ranged GET requests"
        }
    }
}

fn failure(what: &str, error: &object_store::Error, hint: &str) -> Error {
    // "Connection refused" and the like are only in the innermost cause.
    let root = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source()).last();
    let (mut text, root) = (error.to_string(), root.map(ToString::to_string).unwrap_or_default());
    if !text.contains(&root) {
        text = format!("{text}: {root}");
    }
    let hint = if text.contains("invalid peer certificate") { UNTRUSTED } else { hint };
    Error::new(Kind::Origin, format!("the origin {what}: {}; {hint}", scrub(&text, secrets())))
}

fn secrets() -> impl Iterator<Item = String> {
    let is_secret = |name: &str| ["KEY", "SECRET", "TOKEN"].iter().any(|word| name.contains(word));
    let variables =
        std::env::vars_os().filter(move |(name, value)| value.len() >= 8 && is_secret(&name.to_string_lossy()));
    variables.filter_map(|(_, value)| value.into_string().ok())
}

/// An error's text without what could be a credential. A refusal's body may repeat the whole signed request.
fn scrub(text: &str, secrets: impl Iterator<Item = String>) -> String {
    let element = |name| text.split_once(&format!("<{name}>"))?.1.split('<').next();
    let parts = [text.split('<').next(), element("Code"), element("Message")];
    let without_login = |word: &str| match word.split_once("://") {
        Some((scheme, rest)) => {
            let place = rest.split('?').next().unwrap_or_default();
            format!("{scheme}://{}", place.rsplit('@').next().unwrap_or_default())
        }
        None => word.replace(char::is_control, ""),
    };
    let words: Vec<_> = parts.into_iter().flatten().flat_map(str::split_whitespace).map(without_login).collect();
    let mut text = secrets.fold(words.join(" "), |text, secret| text.replace(&secret, "(hidden)"));
    if text.len() > MAX_CAUSE_BYTES {
        // A long key makes the start long, and the cause is at the end.
        text.replace_range(..text.ceil_char_boundary(text.len() - MAX_CAUSE_BYTES), "...");
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn errors_lose_their_secrets_and_keep_their_cause() {
        let text = "GET http://me:hunter2@host/a?sig=hunter2 - 403: <Error><Code>Denied</Code>\
                    <Message>bad key AKIA1234</Message><CanonicalRequest>token:hunter2</CanonicalRequest></Error>";
        assert_eq!(
            super::scrub(text, ["AKIA1234".into()].into_iter()),
            "GET http://host/a - 403: Denied bad key (hidden)"
        );
    }
}
