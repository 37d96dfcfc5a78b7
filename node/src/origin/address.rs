//! An origin's URL, and the paths that keys have under it.
//!
//! No error here repeats a URL, since a refused one may hold a secret.

use headrace_proto::{Error, Result, grpc::BucketInfo};
use object_store::path::Path;
use url::Url;

const FORMS: &str =
    "write s3://BUCKET/PREFIX, gs://BUCKET/PREFIX, az://CONTAINER/PREFIX, https://HOST/PATH or file:///FOLDER";
const MAX_URL_BYTES: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scheme {
    S3,
    Google,
    Azure,
    Http,
    File,
}

#[derive(Clone, Debug)]
pub struct Address {
    pub url: Url,
    pub scheme: Scheme,
    pub endpoint: Option<String>,
    /// Empty, or ending in a slash.
    pub prefix: String,
}

impl Address {
    pub fn of(bucket: &BucketInfo) -> Result<Self> {
        let url = parse("origin", bucket.origin.as_deref().unwrap_or_default(), FORMS)?;
        let scheme = match url.scheme() {
            "s3" | "s3a" => Scheme::S3,
            "gs" | "gcs" => Scheme::Google,
            "az" | "azure" => Scheme::Azure,
            "http" | "https" => Scheme::Http,
            "file" => Scheme::File,
            _ => return Err(Error::invalid(format!("the origin's URL has an unknown scheme; {FORMS}"))),
        };
        if url.has_host() == (scheme == Scheme::File) || url.cannot_be_a_base() {
            return Err(Error::invalid(format!("the origin's URL has too few or too many slashes; {FORMS}")));
        }
        if url.port().is_some() && scheme != Scheme::Http {
            return Err(Error::invalid(
                "the origin's URL names a port in place of a bucket; give the server with --origin-endpoint",
            ));
        }
        let path = Path::from_url_path(url.path()).map_err(|_| {
            Error::invalid("the origin's path holds `//`, a control character or bytes that are not UTF-8")
        })?;
        let prefix = if path.as_ref().is_empty() { String::new() } else { format!("{path}/") };
        let endpoint = bucket.origin_endpoint.as_deref().map(|text| endpoint(text, scheme)).transpose()?;
        Ok(Self { url, scheme, endpoint, prefix })
    }

    /// Where a key's object lies. `None` for the name of a folder.
    pub fn path(&self, key: &str) -> Result<Option<Path>> {
        // `Path` would quietly drop a slash at either end, and so give one object several keys.
        let path = Path::parse(format!("{}{key}", self.prefix)).ok().filter(|_| !key.starts_with('/'));
        let path = path.ok_or_else(|| {
            Error::invalid(
                "an origin cannot be asked for a key with a leading slash, `//`, a part `.` or `..`, or a control \
                 character; write the object's path below the origin's prefix",
            )
        })?;
        Ok((!key.ends_with('/')).then_some(path))
    }
}

fn endpoint(text: &str, scheme: Scheme) -> Result<String> {
    let form = "write http://HOST:PORT or https://HOST";
    let url = parse("endpoint", text, form)?;
    // The other clouds send a bearer token, which must not go to a server that a bucket's settings name.
    if scheme != Scheme::S3 {
        return Err(Error::invalid("only an s3:// origin takes an endpoint; set any other in the nodes' environment"));
    }
    if !matches!(url.scheme(), "http" | "https") {
        return Err(Error::invalid(format!("the endpoint's URL has an unknown scheme; {form}")));
    }
    Ok(url.as_str().trim_end_matches('/').into())
}

fn parse(what: &str, text: &str, forms: &str) -> Result<Url> {
    let secret = || {
        Error::invalid(format!(
            "the {what}'s URL holds a user, a password or a query, which every client could read in the bucket's \
             settings; leave it out, and put credentials in the nodes' environment"
        ))
    };
    if text.len() > MAX_URL_BYTES {
        return Err(Error::invalid(format!("the {what}'s URL is longer than {MAX_URL_BYTES} bytes")));
    }
    // A password with a slash in it makes the rest of itself look like a path.
    let after_scheme = text.split_once("://").map_or("", |(_, rest)| rest);
    if after_scheme
        .split_once('@')
        .is_some_and(|(before, _)| before.split('/').next().is_some_and(|it| it.contains(':')) && !has_port(before))
    {
        return Err(secret());
    }
    let url = Url::parse(text.trim())
        .map_err(|cause| Error::invalid(format!("the {what} is not a URL ({cause}); {forms}")))?;
    if !url.username().is_empty() || url.password().is_some() || url.query().is_some() || url.fragment().is_some() {
        return Err(secret());
    }
    Ok(url)
}

/// Whether `text` starts with `HOST:PORT/`.
fn has_port(text: &str) -> bool {
    text.split_once('/')
        .and_then(|(host, _)| host.rsplit_once(':'))
        .is_some_and(|(_, port)| port.parse::<u16>().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(origin: &str) -> Result<Address> {
        Address::of(&BucketInfo { origin: Some(origin.into()), ..Default::default() })
    }

    #[test]
    fn urls_are_read_as_people_type_them() {
        for (origin, prefix) in [
            ("s3://weights", ""),
            (" S3://weights/llama/\r\n", "llama/"),
            ("gs://weights/my models/é", "my models/é/"),
            ("http://127.0.0.1:80/npm/a@1", "npm/a@1/"),
            ("file:///mnt/data", "mnt/data/"),
        ] {
            assert_eq!(address(origin).unwrap().prefix, prefix, "{origin}");
        }
        for wrong in
            ["", "weights/llama", "/mnt/data", "ftp://host/a", "s3:///a", "s3:a", "file://mnt/data", "s3://host:9000/a"]
        {
            assert!(address(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn a_secret_is_refused_and_not_repeated() {
        for origin in
            ["s3://id:hunter2@weights", "s3://id:hunter2/x@weights", "https://hunter2@host", "az://box?sig=hunter2"]
        {
            let error = address(origin).unwrap_err();
            assert!(error.message().contains("environment") && !error.message().contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn no_key_leaves_the_prefix() {
        let address = address("s3://weights/llama").unwrap();
        for key in ["../a", "a/../../b", "/a", "a//b", ".", "..", "a\0", "../"] {
            assert!(address.path(key).is_err(), "{key}");
        }
        assert_eq!(address.path("a/").unwrap(), None);
        assert_eq!(address.path("%2e%2e/a b").unwrap().unwrap().as_ref(), "llama/%2e%2e/a b");
    }
}
