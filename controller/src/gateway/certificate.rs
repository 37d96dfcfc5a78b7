//! The gateway's certificate, which follows its files.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use headrace::peer::tls::{read_certificates, server_config};
use tokio_rustls::TlsAcceptor;

use crate::output::Output;

const RELOAD_EVERY: Duration = Duration::from_secs(5);

pub struct Certificate {
    cert: PathBuf,
    key: PathBuf,
    acceptor: TlsAcceptor,
    loaded: Instant,
}

impl Certificate {
    pub fn load(cert: PathBuf, key: PathBuf) -> Result<Self> {
        Ok(Self { acceptor: read(&cert, &key)?, cert, key, loaded: Instant::now() })
    }

    pub fn acceptor(&mut self, output: Output) -> TlsAcceptor {
        if self.loaded.elapsed() > RELOAD_EVERY {
            self.loaded = Instant::now();
            match read(&self.cert, &self.key) {
                Ok(acceptor) => self.acceptor = acceptor,
                Err(error) => output.warn(&format!("keeping the previous certificate, because {error:#}")),
            }
        }
        self.acceptor.clone()
    }
}

fn read(cert: &Path, key: &Path) -> Result<TlsAcceptor> {
    Ok(Arc::new(server_config(read_certificates(cert)?, cert, key)?).into())
}
