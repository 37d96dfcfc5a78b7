//! Who is calling, what they may do, and the token that a lone node makes for itself.

use std::{fs, io::Write, net::SocketAddr, sync::Arc};

use anyhow::{Context, ensure};
use headrace::peer::{read_text, trimmed};
use headrace_proto::{
    Error, Kind, Result,
    grpc::{EVERY_BUCKET, Right, S3Credentials, hash_secret, new_secret},
};

use crate::{catalog::Catalog, node::Node};

/// A caller whose token was good when it connected.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Caller {
    /// Has the node's own token.
    Root,
    /// Has a token from the catalog, named by its hash. Its rights are looked up on every use, so that revoking
    /// it stops open sessions too.
    Token(Arc<str>),
}

impl Caller {
    pub fn identify(secret: Option<&str>, root_hash: &str, catalog: &Catalog) -> Result<Self> {
        let missing = "no token was given; set HEADRACE_TOKEN to the node's token, or use the account and address of the node that saved one";
        // Comparing hashes leaks nothing of a secret through timing.
        let hash = hash_secret(secret.ok_or_else(|| Error::new(Kind::Unauthenticated, missing))?);
        let caller = if hash == root_hash { Self::Root } else { Self::Token(hash.into()) };
        caller.right_on(catalog, EVERY_BUCKET).map(|_| caller)
    }

    /// `bucket` is a name, or [`EVERY_BUCKET`] for the cluster as a whole.
    pub fn require(&self, catalog: &Catalog, bucket: &str, needed: Right) -> Result<()> {
        if self.right_on(catalog, bucket)? >= needed {
            return Ok(());
        }
        let right = needed.as_str_name().trim_start_matches("RIGHT_").to_lowercase();
        let scope = if bucket == EVERY_BUCKET { "every bucket".into() } else { format!("bucket {bucket:?}") };
        Err(Error::new(Kind::Denied, format!("the token lacks the {right} right on {scope}; use one that has it")))
    }

    pub fn may(&self, catalog: &Catalog, bucket: &str, needed: Right) -> bool {
        self.right_on(catalog, bucket).is_ok_and(|right| right >= needed)
    }

    fn right_on(&self, catalog: &Catalog, bucket: &str) -> Result<Right> {
        let Self::Token(hash) = self else { return Ok(Right::Admin) };
        let unknown =
            || Error::new(Kind::Unauthenticated, "the token is wrong or has been revoked; check HEADRACE_TOKEN");
        let rights = &catalog.token(hash).ok_or_else(unknown)?.rights;
        let granted = [bucket, EVERY_BUCKET].into_iter().filter_map(|scope| Right::try_from(*rights.get(scope)?).ok());
        Ok(granted.max().unwrap_or(Right::None))
    }
}

impl Node {
    /// Fails if the caller's token may have been revoked without this node's knowledge.
    pub fn check_is_current(&self, caller: &Caller) -> Result<()> {
        if *caller == Caller::Root { Ok(()) } else { self.cluster.check_tokens_are_current() }
    }

    /// Derived with the node's own token, so that the catalog's hashes alone give no keys.
    pub fn s3_credentials(&self, caller: &Caller) -> S3Credentials {
        let catalog = self.cluster.catalog();
        let scopes = catalog.buckets().map(|bucket| bucket.name.as_str()).chain([EVERY_BUCKET]);
        let buckets = scopes.filter(|scope| caller.may(&catalog, scope, Right::Read)).map(Into::into).collect();
        S3Credentials { access_key: self.access_key(caller), secret_key: self.derive("secret key", caller), buckets }
    }

    pub async fn holder_of(&self, access_key: &str) -> Result<Caller> {
        let find = |catalog: &Catalog| {
            let mut callers =
                catalog.tokens().map(|token| Caller::Token(token.hash.as_str().into())).chain([Caller::Root]);
            callers.find(|caller| self.access_key(caller) == access_key)
        };
        let found = find(&*self.cluster.catalog_with(|catalog| find(catalog).is_some()).await?);
        found.ok_or_else(|| Error::invalid("no token has this access key; get one with `headrace s3-credentials`"))
    }

    fn access_key(&self, caller: &Caller) -> String {
        format!("HR{}", self.derive("access key", caller)[..18].to_uppercase())
    }

    fn derive(&self, purpose: &str, caller: &Caller) -> String {
        let token = if let Caller::Token(hash) = caller { hash } else { "" };
        hash_secret(&format!("{purpose} {token} {}", self.root_token_hash))
    }

    /// Ends once the caller's token has been revoked, with the error to tell it.
    pub async fn revoked(&self, caller: &Caller) -> Error {
        let mut catalogs = self.cluster.watch_catalog();
        loop {
            if let Err(error) = caller.right_on(&self.cluster.catalog(), EVERY_BUCKET) {
                return error;
            }
            catalogs.changed().await.expect("the node holds the sender");
        }
    }
}

/// The token that was `given`, or else the one saved for `address`, which is made on first use.
pub fn root_token(given: Option<&str>, address: SocketAddr) -> anyhow::Result<String> {
    if let Some(token) = given.map(trimmed) {
        let usable = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            usable,
            "the token is empty, or holds spaces or non-ASCII characters\n\nhint: make one with `openssl rand -hex 16`"
        );
        return Ok(token.into());
    }
    let path = headrace::saved_token_path(&address.to_string())
        .context("this user has no home folder to save a token in; pass --token")?;
    if let Some(saved) = read_text(&path).ok().filter(|saved| !saved.trim().is_empty()) {
        return Ok(saved.trim().into());
    }
    let token = new_secret();
    let save = || {
        let folder = path.parent().expect("the path is in a folder");
        fs::create_dir_all(folder)?;
        // A temporary file is readable by its owner alone, and a crash leaves no half of a token.
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        writeln!(file, "{token}")?;
        anyhow::Ok(file.persist(&path)?)
    };
    save().with_context(|| format!("cannot save a token in {path:?}; make that folder writable, or pass --token"))?;
    tracing::info!(?path, "made a token; this user's CLI and SDK will find it");
    Ok(token)
}
