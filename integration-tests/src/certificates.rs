//! Certificates made with `openssl`, as an operator would make them.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use tempfile::TempDir;

use crate::{Output, command};

const NEW_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem";

/// A certificate, its key and its CA's certificate, in a folder that lasts as long as any clone.
#[derive(Clone)]
pub struct Certificate {
    folder: Arc<TempDir>,
    /// The first of its names.
    pub name: String,
}

impl Certificate {
    /// A CA, which is also a certificate for `name`.
    pub fn self_signed(name: &str) -> Self {
        let made = Self::empty(name);
        made.openssl(&format!("req -x509 {NEW_KEY} -out cert.pem -days 30 -subj /CN=ca {}", extension(&[name])));
        std::fs::copy(made.cert(), made.ca()).expect("copy a certificate");
        made
    }

    pub fn authority() -> Self {
        Self::self_signed("authority.test")
    }

    /// Signs a certificate for DNS names and IP addresses, which expires in `days`, or has expired if that is 0.
    pub fn issue(&self, names: &[&str], days: u32) -> Self {
        let made = Self::empty(names[0]);
        std::fs::copy(self.cert(), made.ca()).expect("copy a certificate");
        made.openssl(&format!("req {NEW_KEY} -out request.pem -subj /CN=node {}", extension(names)));
        let end = if days == 0 { "-enddate 20210101000000Z".into() } else { format!("-days {days}") };
        let key = self.key().display().to_string();
        // Unlike `openssl x509`, `openssl ca` can set dates in the past.
        let config = "[ca]\ndefault_ca=own\n[own]\ndatabase=index\nnew_certs_dir=.\nrand_serial=yes\npolicy=any\n\
                      default_md=sha256\ncopy_extensions=copy\n[any]\ncommonName=supplied\n";
        std::fs::write(made.file("ca.conf"), config).and(std::fs::write(made.file("index"), "")).expect("write files");
        made.openssl(&format!(
            "ca -batch -config ca.conf -cert ca.pem -keyfile {key} -in request.pem -out cert.pem \
             -startdate 20200101000000Z {end}"
        ));
        made
    }

    pub fn cert(&self) -> PathBuf {
        self.file("cert.pem")
    }

    pub fn key(&self) -> PathBuf {
        self.file("key.pem")
    }

    pub fn ca(&self) -> PathBuf {
        self.file("ca.pem")
    }

    /// Replaces one of these files with the same file of `other`, in one step.
    pub fn replace(&self, file: fn(&Self) -> PathBuf, other: &Self) {
        let staged = self.file("staged");
        std::fs::copy(file(other), &staged).and_then(|_| std::fs::rename(&staged, file(self))).expect("replace a file");
    }

    fn empty(name: &str) -> Self {
        Self { folder: Arc::new(TempDir::new().expect("make a folder")), name: name.into() }
    }

    fn file(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    fn openssl(&self, arguments: &str) {
        Output::of(command(["openssl"]).args(arguments.split_whitespace()).current_dir(self.folder.path())).exited(0);
    }
}

fn extension(names: &[&str]) -> String {
    let entry = |name: &&str| format!("{}:{name}", if name.parse::<IpAddr>().is_ok() { "IP" } else { "DNS" });
    format!("-addext subjectAltName={}", names.iter().map(entry).collect::<Vec<_>>().join(","))
}
