//! The connection to etcd, and the reads and transactions on a cluster's keys.

use std::{
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use etcd_client::{
    Certificate, Client, Compare, CompareOp, ConnectOptions, GetOptions, GetResponse, Identity, KeyValue, TlsOptions,
    Txn, TxnOp, TxnOpResponse, WatchOptions, WatchStream,
};
use headrace::peer::{read_text, trimmed};
use headrace_proto::{Error, NodeId, Result, placement::Map};
use parking_lot::Mutex;
use tonic::Code;

use super::{
    ClusterSettings,
    layout::{self, CATALOG, CATALOG_REVISION, CHARTER, Charter, Contents, EPOCH, MAP, MARKS, NODES, Summary},
};
use crate::catalog::Catalog;

/// The least time that a call gets. With the default lease, it leaves time to renew through another member.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// How often a call's time is doubled while no member answers within it.
pub const MAX_DOUBLINGS: usize = 2;
/// All of a cluster's keys, or a backlog of changes to them, can come in one message.
const MAX_MESSAGE_BYTES: usize = 64 << 20;

pub struct Etcd {
    settings: ClusterSettings,
    prefix: String,
    connection: Mutex<Connection>,
    is_full: AtomicBool,
}

/// One member is used at a time. Any failure leads to the next, with fresh certificates and a fresh login.
#[derive(Clone, Default)]
struct Connection {
    attempt: usize,
    /// Since the last answer.
    timeouts: usize,
    client: Option<Client>,
}

impl Etcd {
    pub fn new(settings: &ClusterSettings) -> Self {
        let prefix = format!("{}/v1/", settings.etcd_prefix.trim().trim_end_matches('/'));
        let connection = Connection { attempt: NodeId::random().0 as u16 as usize, ..Connection::default() };
        Self { settings: settings.clone(), prefix, connection: connection.into(), is_full: false.into() }
    }

    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    pub fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn node_key(&self, folder: &str, node: NodeId) -> String {
        format!("{}{folder}{node}", self.prefix)
    }

    /// A failure that only the operator can cure is `Invalid`. Any other is `Unavailable`, even if a write took effect.
    pub async fn call<T, F>(&self, call: impl FnOnce(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        let Connection { attempt, timeouts, client } = self.connection.lock().clone();
        let url = &self.settings.etcd[attempt % self.settings.etcd.len()];
        let answer = async {
            let client = match client {
                Some(client) => client,
                None => Client::connect([url], Some(self.options()?)).await.map_err(|error| failure(url, &error))?,
            };
            let answer = call(client.clone())
                .await
                .map_err(|error| self.note_if_full(&error).unwrap_or_else(|| failure(url, &error)))?;
            Ok((answer, client))
        };
        let silent = || Err(Error::unavailable(format!("etcd at {url} does not answer")));
        let answer = tokio::time::timeout(self.patience(timeouts), answer).await;
        let (timeouts, answer) = (timeouts + usize::from(answer.is_err()), answer.unwrap_or_else(|_| silent()));
        let mut connection = self.connection.lock();
        if connection.attempt == attempt {
            connection.client = answer.as_ref().ok().map(|(_, client)| client.clone());
            connection.attempt += usize::from(answer.is_err());
            connection.timeouts = if answer.is_ok() { 0 } else { timeouts };
        }
        answer.map(|(answer, _)| answer)
    }

    /// A full etcd answers reads and renews leases, so only a write or its alarm shows it.
    pub fn check_space(&self) -> Result<()> {
        if !self.is_full.load(Relaxed) {
            return Ok(());
        }
        Err(Error::unavailable(
            "etcd is full and refuses writes; run `etcdctl compact`, `etcdctl defrag` and `etcdctl alarm disarm`, and \
             give it auto-compaction",
        ))
    }

    fn note_if_full(&self, error: &etcd_client::Error) -> Option<Error> {
        let etcd_client::Error::GRpcStatus(status) = error else { return None };
        // It uses the same code for too many requests.
        if status.code() != Code::ResourceExhausted || !status.message().contains("space") {
            return None;
        }
        self.is_full.store(true, Relaxed);
        self.check_space().err()
    }

    /// Brings [`Self::check_space`] up to date.
    pub async fn look_at_space(&self) -> Result<()> {
        if self.is_full.load(Relaxed) {
            // A full etcd refuses even a write whose condition fails, as this one's always does.
            let never = Compare::version(self.key(EPOCH), CompareOp::Less, 0);
            self.commit([never], [TxnOp::put(self.key(EPOCH), "", None)]).await?;
            self.is_full.store(false, Relaxed);
        } else {
            // Some releases show their status only to root. The first write that fails then tells.
            let status = self.call(|mut client| async move { Ok(client.status().await.ok()) }).await?;
            if status.is_some_and(|status| status.errors().iter().any(|error| error.contains("NOSPACE"))) {
                self.is_full.store(true, Relaxed);
            }
        }
        Ok(())
    }

    /// A call that runs out of time costs the connection, and the next must fit a handshake in too. With one fixed
    /// limit, an etcd that is merely slow would therefore never be reached again.
    fn patience(&self, timeouts: usize) -> Duration {
        let rounds = timeouts / self.settings.etcd.len();
        CALL_TIMEOUT.max(self.settings.timing().lease * 2 / 5) * (1 << rounds.min(MAX_DOUBLINGS))
    }

    fn options(&self) -> Result<ConnectOptions> {
        let ClusterSettings { etcd_ca, etcd_cert, etcd_key, etcd_user, etcd_password, .. } = &self.settings;
        let read =
            |path: &PathBuf| read_text(path).map_err(|error| Error::invalid(format!("cannot read {path:?}: {error}")));
        let mut options = ConnectOptions::new().with_require_leader(true);
        if let Some(authority) = etcd_ca {
            let mut tls = TlsOptions::new().ca_certificate(Certificate::from_pem(read(authority)?));
            if let (Some(certificate), Some(key)) = (etcd_cert, etcd_key) {
                tls = tls.identity(Identity::from_pem(read(certificate)?, read(key)?));
            }
            options = options.with_tls(tls);
        }
        if let (Some(user), Some(password)) = (etcd_user, etcd_password) {
            options = options
                .with_user(trimmed(user), password.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']));
        }
        Ok(options)
    }

    /// Returns whether the comparisons held.
    pub async fn commit(&self, when: impl Into<Vec<Compare>>, then: impl Into<Vec<TxnOp>>) -> Result<bool> {
        let txn = Txn::new().when(when).and_then(then);
        Ok(self.call(|mut client| async move { client.txn(txn).await }).await?.succeeded())
    }

    /// One linearizable read. Also returns its revision.
    pub async fn read(&self, gets: impl Into<Vec<TxnOp>>) -> Result<(Vec<GetResponse>, i64)> {
        let txn = Txn::new().and_then(gets);
        let ask = |client: Client| async move {
            client.kv_client().max_decoding_message_size(MAX_MESSAGE_BYTES).txn(txn).await
        };
        let reply = self.call(ask).await?;
        let found = reply.op_responses().into_iter().filter_map(|response| match response {
            TxnOpResponse::Get(found) => Some(found),
            _ => None,
        });
        Ok((found.collect(), reply.header().map_or(0, |header| header.revision())))
    }

    pub async fn read_all(&self) -> Result<(Contents, i64)> {
        let (found, revision) = self.read([TxnOp::get(self.prefix(), Some(GetOptions::new().with_prefix()))]).await?;
        Ok((self.contents(&found)?, revision))
    }

    pub async fn read_keys(&self, names: &[&str]) -> Result<Contents> {
        let gets: Vec<_> = names.iter().map(|name| TxnOp::get(self.key(name), None)).collect();
        self.contents(&self.read(gets).await?.0)
    }

    pub async fn read_summary(&self) -> Result<Summary> {
        let count = |folder| TxnOp::get(self.key(folder), Some(GetOptions::new().with_prefix().with_count_only()));
        let get = |name| TxnOp::get(self.key(name), None);
        let (found, _) =
            self.read([count(NODES), count(MARKS), get(CHARTER), get(EPOCH), get(CATALOG_REVISION)]).await?;
        let count = |at| found.get(at).map_or(0, |found: &GetResponse| found.count() as usize);
        Ok(Summary { registrations: count(0), marks: count(1), ..self.contents(&found)?.summary })
    }

    fn contents(&self, found: &[GetResponse]) -> Result<Contents> {
        let mut contents = Contents::default();
        found.iter().flat_map(GetResponse::kvs).try_for_each(|pair| self.apply(&mut contents, pair, false))?;
        Ok(contents)
    }

    pub fn apply(&self, contents: &mut Contents, pair: &KeyValue, is_deleted: bool) -> Result<()> {
        let key = String::from_utf8_lossy(pair.key());
        let applied =
            contents.set(key.strip_prefix(self.prefix()).unwrap_or_default(), (!is_deleted).then(|| pair.value()));
        applied.map_err(|error| Error::new(error.kind(), format!("etcd's key {key:?} is unusable: {error}")))
    }

    pub async fn watch_after(&self, revision: i64) -> Result<WatchStream> {
        let options = WatchOptions::new().with_prefix().with_start_revision(revision + 1);
        self.call(|client| async move {
            client.watch_client().max_decoding_message_size(MAX_MESSAGE_BYTES).watch(self.prefix(), Some(options)).await
        })
        .await
    }

    pub fn has_charter(&self, charter: &Charter) -> Compare {
        Compare::value(self.key(CHARTER), CompareOp::Equal, layout::encode(charter))
    }

    /// That [`EPOCH`] or [`CATALOG_REVISION`] holds `number`, where 0 is a missing key.
    pub fn has_number(&self, name: &str, number: u64) -> Compare {
        match number {
            0 => is_missing(self.key(name)),
            _ => Compare::value(self.key(name), CompareOp::Equal, number.to_string()),
        }
    }

    pub fn put_charter(&self, charter: &Charter) -> TxnOp {
        TxnOp::put(self.key(CHARTER), layout::encode(charter), None)
    }

    pub fn put_map(&self, map: &Map) -> [TxnOp; 2] {
        [TxnOp::put(self.key(MAP), map.encode(), None), TxnOp::put(self.key(EPOCH), map.epoch.to_string(), None)]
    }

    pub fn put_catalog(&self, catalog: &Catalog) -> [TxnOp; 2] {
        let revision = catalog.revision.to_string();
        [TxnOp::put(self.key(CATALOG), catalog.encode(), None), TxnOp::put(self.key(CATALOG_REVISION), revision, None)]
    }

    /// Stores `map` if etcd holds the one before it.
    pub async fn propose(&self, charter: &Charter, map: &Map) -> Result<bool> {
        self.commit([self.has_charter(charter), self.has_number(EPOCH, map.epoch - 1)], self.put_map(map)).await
    }
}

pub fn is_missing(key: String) -> Compare {
    Compare::version(key, CompareOp::Equal, 0)
}

fn failure(url: &str, error: &etcd_client::Error) -> Error {
    let innermost = |error: &(dyn std::error::Error + 'static)| {
        std::iter::successors(error.source(), |cause| cause.source()).last().map(ToString::to_string)
    };
    let cause = match error {
        etcd_client::Error::GRpcStatus(status) => {
            let message = status.message();
            if matches!(status.code(), Code::InvalidArgument | Code::PermissionDenied | Code::FailedPrecondition) {
                return Error::invalid(format!(
                    "etcd at {url} refuses this node ({message}); check --etcd-user and --etcd-password, and that \
                     the user may read and write under --etcd-prefix"
                ));
            }
            innermost(status).unwrap_or_else(|| message.into())
        }
        etcd_client::Error::TransportError(error) => innermost(error).unwrap_or_else(|| error.to_string()),
        other => other.to_string(),
    };
    Error::unavailable(format!("cannot use etcd at {url}: {cause}"))
}
