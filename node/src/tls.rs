//! The node's certificate: checked before use, and replaced when its files change.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use arc_swap::ArcSwap;
use clap::Args;
use headrace::peer::tls::{Authorities, follow, read_certificates, server_config, server_name};
use rustls::pki_types::{CertificateDer, UnixTime};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use webpki::{EndEntityCert, KeyUsage};

use crate::telemetry::refusals::Refusal;

#[derive(Args, Clone)]
#[command(next_help_heading = "TLS")]
pub struct TlsSettings {
    /// The node's certificate, then any intermediates, as PEM. It is read again whenever it changes
    #[arg(long, env = "HEADRACE_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,

    /// The certificate's private key, as PEM
    #[arg(long, env = "HEADRACE_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    /// The CAs that sign the nodes' certificates [default: those that the system trusts]
    #[arg(long, env = "HEADRACE_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,

    /// The name that every node's certificate must have [default: the node's address, or this certificate's first name]
    #[arg(long, env = "HEADRACE_TLS_NAME", value_name = "NAME")]
    tls_name: Option<String>,
}

impl TlsSettings {
    pub fn is_on(&self) -> bool {
        self.tls_cert.is_some()
    }

    /// Takes only a certificate that the other nodes would accept.
    fn load(&self, cert: &Path, key: &Path) -> Result<Identity> {
        let chain = read_certificates(cert)?;
        let authorities = Authorities::load(self.tls_ca.as_deref())?;
        let names = Vec::from_iter(self.tls_name.as_deref().map(server_name).transpose()?);
        authorities.verify(&chain[0], &chain[1..], &names).map_err(|error| match error {
            rustls::Error::InvalidCertificate(flaw) => {
                anyhow!("the certificate in {cert:?} {}", authorities.explain(&flaw, &names))
            }
            error => anyhow!("cannot use the certificate in {cert:?}: {error}"),
        })?;
        let (name, expires) = describe(&chain[0]).with_context(|| format!("cannot use the certificate in {cert:?}"))?;

        let mut config = server_config(chain, cert, key)?;
        config.alpn_protocols = vec![b"h2".into()];
        // A resumed session would skip the check of the certificate.
        config.send_tls13_tickets = 0;
        Ok(Identity { acceptor: Arc::new(config).into(), name, expires })
    }
}

struct Identity {
    acceptor: TlsAcceptor,
    name: Option<String>,
    expires: UnixTime,
}

#[derive(Clone)]
pub struct Tls {
    settings: TlsSettings,
    identity: Arc<ArcSwap<Identity>>,
}

impl Tls {
    /// Loads the certificate, if one is named, and follows its files from then on.
    pub fn start(settings: &TlsSettings) -> Result<Option<Self>> {
        let Some((cert, key)) = settings.tls_cert.clone().zip(settings.tls_key.clone()) else {
            anyhow::ensure!(
                settings.tls_ca.is_none() && settings.tls_name.is_none(),
                "--tls-ca or --tls-name is set, but the node has no certificate\n\n\
                 hint: pass --tls-cert and --tls-key, or unset HEADRACE_TLS_CA and HEADRACE_TLS_NAME, which a node reads too"
            );
            return Ok(None);
        };
        let files = [&cert, &key].into_iter().chain(&settings.tls_ca).cloned().collect();
        let followed = settings.clone();
        let load = move || followed.load(&cert, &key);
        let identity = follow(load()?, files, load, |news| match news {
            Ok(renewal) => tracing::info!("{renewal}"),
            Err(problem) => tracing::warn!("{problem}"),
        })?;
        Ok(Some(Self { settings: settings.clone(), identity }))
    }

    pub async fn accept(&self, socket: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let (peer, handshake) = (socket.peer_addr()?, self.identity.load().acceptor.accept(socket));
        let refuse = |error: &io::Error| {
            // A probe that only connects has not been refused.
            if error.kind() == io::ErrorKind::InvalidData {
                Refusal::Tls.note(peer, error);
            }
        };
        handshake.await.inspect_err(refuse)
    }

    pub fn expires_ms(&self) -> u64 {
        self.identity.load().expires.as_secs() * 1000
    }

    /// Makes the node's own client verify the other nodes.
    pub fn secure(&self, config: &mut headrace::Config) {
        config.endpoint.insert_str(0, "https://");
        config.tls_ca = self.settings.tls_ca.clone();
        config.tls_name = self.settings.tls_name.clone();
        config.tls_shared_name = self.identity.load().name.clone();
    }
}

/// The name that the nodes probably share, and when the certificate expires.
fn describe(certificate: &CertificateDer) -> Result<(Option<String>, UnixTime)> {
    let parsed = EndEntityCert::try_from(certificate)?;
    // Many unrelated certificates name localhost.
    let name = parsed.valid_dns_names().min_by_key(|name| *name == "localhost").map(|name| name.replace('*', "node"));
    // webpki tells the date only when it is past.
    let end_of_time = UnixTime::since_unix_epoch(Duration::MAX);
    match parsed.verify_for_usage(&[], &[], &[], end_of_time, KeyUsage::server_auth(), None, None) {
        Err(webpki::Error::CertExpired { not_after, .. }) => Ok((name, not_after)),
        _ => Err(anyhow!("it has no date of expiry")),
    }
}
