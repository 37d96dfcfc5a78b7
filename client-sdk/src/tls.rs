//! Which certificates a client accepts, and what it says about the others. Nodes check their own with it too.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use headrace_proto::{Error, Result};
use parking_lot::Mutex;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme,
    client::{
        Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms, aws_lc_rs},
    pki_types::{
        CertificateDer, PrivateKeyDer, ServerName, UnixTime,
        pem::{self, PemObject},
    },
    server::ParsedCertificate,
};

use crate::config::read_text;

/// AES-128 comes first because it is the fastest cipher on server CPUs. AWS-LC runs it with AVX-512, twice as fast as ring.
pub fn provider() -> Arc<CryptoProvider> {
    use aws_lc_rs::cipher_suite::{TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384, TLS13_CHACHA20_POLY1305_SHA256};
    let cipher_suites = vec![TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384, TLS13_CHACHA20_POLY1305_SHA256];
    Arc::new(CryptoProvider { cipher_suites, ..aws_lc_rs::default_provider() })
}

/// rustls's own file readers skip a section that follows a byte-order mark.
fn read_pem<T>(path: &Path, parse: impl Fn(&[u8]) -> Result<T, pem::Error>) -> Result<T, pem::Error> {
    parse(read_text(path).map_err(pem::Error::Io)?.as_bytes())
}

/// Every certificate in a PEM file, of which there is at least one.
pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let read: Result<Vec<_>, _> = read_pem(path, |pem| CertificateDer::pem_slice_iter(pem).collect());
    let read = read.map_err(|error| Error::invalid(format!("cannot read certificates from {path:?}: {error}")))?;
    Some(read)
        .filter(|read| !read.is_empty())
        .ok_or_else(|| Error::invalid(format!("{path:?} holds no certificate; name a PEM file with BEGIN CERTIFICATE")))
}

/// Serves `chain`, which was read from `cert`, with the private key in `key`.
pub fn server_config(chain: Vec<CertificateDer<'static>>, cert: &Path, key: &Path) -> Result<ServerConfig> {
    let secret = read_pem(key, PrivateKeyDer::from_pem_slice).map_err(|error| {
        Error::invalid(format!("cannot read a private key from {key:?} ({error}); name an unencrypted PEM key"))
    })?;
    ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, secret))
        .map_err(|error| {
            Error::invalid(format!("the key in {key:?} does not go with the certificate in {cert:?}: {error}"))
        })
}

/// The CAs that may sign a node's certificate.
#[derive(Debug)]
pub struct Authorities {
    /// `None` stands for the system's.
    file: Option<PathBuf>,
    certificates: Vec<CertificateDer<'static>>,
    pub(crate) roots: RootCertStore,
}

impl Authorities {
    pub fn load(file: Option<&Path>) -> Result<Self> {
        let certificates =
            file.map_or_else(|| Ok(rustls_native_certs::load_native_certs().certs), read_certificates)?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        Ok(Self { file: file.map(Into::into), certificates, roots })
    }

    /// Checks the dates and signatures of `own`, and that it has one of `names`, if there are any.
    pub fn verify(
        &self,
        own: &CertificateDer,
        intermediates: &[CertificateDer],
        names: &[ServerName],
    ) -> Result<(), rustls::Error> {
        let parsed = ParsedCertificate::try_from(own)?;
        let signed = verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &self.roots,
            intermediates,
            UnixTime::now(),
            algorithms().all,
        );
        match signed {
            // `openssl req -x509` makes a certificate that is its own CA. Its dates have been checked by now.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(other)))
                if other.0.downcast_ref() == Some(&webpki::Error::CaUsedAsEndEntity) =>
            {
                if !self.certificates.contains(own) {
                    return Err(CertificateError::UnknownIssuer.into());
                }
            }
            signed => signed?,
        }
        names.iter().map(|name| verify_server_name(&parsed, name)).reduce(Result::or).unwrap_or(Ok(()))
    }

    /// Says why `own` was refused, and the fix, in words that follow "the certificate".
    pub fn explain(&self, error: &CertificateError, names: &[ServerName]) -> String {
        let date = |time: &UnixTime| {
            humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_secs(time.as_secs()))
        };
        match error {
            CertificateError::ExpiredContext { not_after, .. } => format!("expired at {}; renew it", date(not_after)),
            CertificateError::Expired => "has expired; renew it".into(),
            CertificateError::NotValidYetContext { not_before, .. } => {
                format!("is not valid until {}; check the clocks", date(not_before))
            }
            CertificateError::UnknownIssuer | CertificateError::BadSignature => {
                let trusted = self.file.as_ref().map_or("that the system trusts".into(), |file| format!("in {file:?}"));
                format!("is not signed by a CA {trusted}; point HEADRACE_TLS_CA or --tls-ca at the CA that signed it")
            }
            CertificateError::NotValidForNameContext { presented, .. } => {
                // Each is written as `DnsName("name")` or `IpAddress(address)`.
                let bare = |name: &String| name.split(['(', ')']).nth(1).unwrap_or(name).trim_matches('"').to_owned();
                let presented: Vec<_> = presented.iter().map(bare).collect();
                let wanted: Vec<_> = names.iter().map(ServerName::to_str).collect();
                format!(
                    "is for the names {presented:?} and not for {}; use one of them as the endpoint or as HEADRACE_TLS_NAME",
                    wanted.join(" or ")
                )
            }
            other => format!("is refused: {other}"),
        }
    }
}

fn algorithms() -> WebPkiSupportedAlgorithms {
    provider().signature_verification_algorithms
}

pub fn server_name(text: &str) -> Result<ServerName<'static>> {
    let name = ServerName::try_from(text.trim().trim_matches(['[', ']']).to_ascii_lowercase());
    name.map_err(|_| Error::invalid(format!("{text:?} cannot be in a certificate; use a DNS name or an IP address")))
}

/// What a client expects of the nodes' certificates.
pub(crate) struct Trust {
    authorities: Mutex<Arc<Authorities>>,
    names: Names,
}

pub(crate) enum Names {
    /// Every node must have this name.
    Only(ServerName<'static>),
    /// An endpoint must have its own name. Any other node was named by a map, which came from a verified node. It must
    /// have that name, or one that would have made it an endpoint, or `shared`.
    Dialled { endpoints: Vec<ServerName<'static>>, shared: Option<ServerName<'static>> },
}

impl Trust {
    pub fn new(file: Option<&Path>, names: Names) -> Result<Self> {
        Ok(Self { authorities: Mutex::new(Arc::new(Authorities::load(file)?)), names })
    }

    /// The check of one connection. It reads the CA file again, so that a new CA needs no restart.
    pub fn check_for(&self, host: &str) -> Result<Arc<Check>> {
        let mut authorities = self.authorities.lock();
        if let Some(Ok(current)) = authorities.file.as_deref().map(|file| Authorities::load(Some(file))) {
            *authorities = Arc::new(current);
        }
        let names = match &self.names {
            Names::Only(name) => vec![name.clone()],
            Names::Dialled { endpoints, shared } => {
                let dialled = server_name(host)?;
                let borrowed = if endpoints.contains(&dialled) { &[] } else { &endpoints[..] };
                std::iter::once(&dialled).chain(borrowed).chain(shared).cloned().collect()
            }
        };
        Ok(Arc::new(Check { authorities: authorities.clone(), names }))
    }
}

#[derive(Debug)]
pub(crate) struct Check {
    pub authorities: Arc<Authorities>,
    pub names: Vec<ServerName<'static>>,
}

impl Check {
    pub fn client_config(self: &Arc<Self>) -> ClientConfig {
        let mut config = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .expect("the provider has TLS 1.3")
            // The checks are rustls's own. Its stock verifier takes only one name.
            .dangerous()
            .with_custom_certificate_verifier(self.clone())
            .with_no_client_auth();
        config.resumption = Resumption::disabled();
        config
    }
}

impl ServerCertVerifier for Check {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        intermediates: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.authorities.verify(own, intermediates, &self.names).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, own, signature, &algorithms())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        algorithms().supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_endpoint_cannot_pose_as_another() {
        let endpoints = ["a.example", "b.example"].map(|name| server_name(name).unwrap()).into();
        let trust = Trust::new(None, Names::Dialled { endpoints, shared: None }).unwrap();
        let names = |host| -> Vec<String> {
            trust.check_for(host).unwrap().names.iter().map(|name| name.to_str().into()).collect()
        };
        assert_eq!(names("a.example"), ["a.example"]);
        assert_eq!(names("[fd00::7]"), ["fd00::7", "a.example", "b.example"]);
    }
}
