//! S3's read operations, on the SDK.

use std::{
    ops,
    time::{Duration, SystemTime},
};

use futures::StreamExt;
use headrace::{Client, Entry, Head, Kind, ListOptions};
use hyper::StatusCode;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use s3s::{S3, S3Error, S3ErrorCode, S3Request, S3Response, S3Result, dto::*, s3_error};

use super::{access::Keys, download::Download, memory::Memory};

const MAX_KEYS: i32 = 1000;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

pub struct Service {
    client: Client,
    keys: Keys,
    memory: Memory,
}

/// The conditions and the range of a GET or HEAD.
struct Wanted {
    if_match: Option<ETagCondition>,
    if_none_match: Option<ETagCondition>,
    if_modified_since: Option<Timestamp>,
    if_unmodified_since: Option<Timestamp>,
    range: Option<Range>,
    part_number: Option<i32>,
    version_id: Option<String>,
}

/// The two inputs have the same fields, but no common type.
macro_rules! wanted {
    ($input:ident) => {
        Wanted {
            if_match: $input.if_match,
            if_none_match: $input.if_none_match,
            if_modified_since: $input.if_modified_since,
            if_unmodified_since: $input.if_unmodified_since,
            range: $input.range,
            part_number: $input.part_number,
            version_id: $input.version_id,
        }
    };
}

/// And so have the two outputs.
macro_rules! described {
    ($output:ident, $head:expr, $bytes:expr, $wanted:expr) => {
        $output {
            accept_ranges: Some("bytes".into()),
            content_length: Some(($bytes.end - $bytes.start) as i64),
            content_range: $wanted.range.map(|_| format!("bytes {}-{}/{}", $bytes.start, $bytes.end - 1, $head.size)),
            content_type: Some("application/octet-stream".into()),
            e_tag: Some(e_tag($head)),
            last_modified: Some(modified($head)),
            ..Default::default()
        }
    };
}

impl Wanted {
    /// The bytes to send, by the order of conditions in RFC 9110.
    fn of(&self, head: &Head) -> S3Result<ops::Range<u64>> {
        // That is the id of the only version in an S3 bucket without versions.
        if self.version_id.as_deref().is_some_and(|id| id != "null") {
            return Err(s3_error!(InvalidArgument, "Headrace keeps no earlier versions; leave versionId out"));
        }
        let (tag, modified) = (e_tag(head), modified(head));
        let holds = match &self.if_match {
            Some(condition) => condition.as_etag().is_none_or(|wanted| wanted.strong_cmp(&tag)),
            None => self.if_unmodified_since.as_ref().is_none_or(|since| modified <= *since),
        };
        let is_known = match &self.if_none_match {
            Some(condition) => condition.as_etag().is_none_or(|known| known.weak_cmp(&tag)),
            None => self.if_modified_since.as_ref().is_some_and(|since| modified <= *since),
        };
        if !holds {
            return Err(s3_error!(PreconditionFailed));
        }
        if is_known {
            return Err(s3_error!(NotModified));
        }
        if self.part_number.is_some_and(|part| part != 1) {
            return Err(s3_error!(InvalidRange, "Every object has one part"));
        }
        let bytes = self.range.map(|range| range.check(head.size).ok().filter(|bytes| !bytes.is_empty()));
        bytes.unwrap_or(Some(0..head.size)).ok_or_else(|| s3_error!(InvalidRange, "The object has {} bytes", head.size))
    }

    /// What to ask for before the size is known.
    fn guess(&self) -> ops::Range<u64> {
        match self.range {
            None => 0..u64::MAX,
            Some(Range::Int { first, last }) => first..last.map_or(u64::MAX, |last| last.saturating_add(1)),
            Some(Range::Suffix { .. }) => 0..0,
        }
    }
}

/// One page of either version of ListObjects.
#[derive(Default)]
struct Listing {
    objects: Vec<Object>,
    prefixes: Vec<CommonPrefix>,
    next: Option<String>,
}

impl Service {
    pub fn new(client: Client, keys: Keys, memory: Memory) -> Self {
        Self { client, keys, memory }
    }

    async fn list(
        &self,
        bucket: &str,
        [prefix, delimiter, after]: [&Option<String>; 3],
        max_keys: Option<i32>,
        encoding: &Option<EncodingType>,
    ) -> S3Result<Listing> {
        let page_size = usize::try_from(max_keys.unwrap_or(MAX_KEYS))
            .map_err(|_| s3_error!(InvalidArgument, "max-keys is negative"))?;
        let text = |option: &Option<String>| option.clone().unwrap_or_default();
        let options = ListOptions::default().prefix(text(prefix)).delimiter(text(delimiter)).start_after(text(after));
        let page = self.client.bucket(bucket).list_page(&options.page_size(page_size)).await.map_err(to_s3)?;
        let mut listing = Listing { next: page.next.filter(|_| page_size > 0), ..Listing::default() };
        for Entry { name, head, .. } in page.entries.into_iter().take(page_size) {
            let name = encoded(Some(name), encoding);
            match head {
                None => listing.prefixes.push(CommonPrefix { prefix: name }),
                Some(head) => listing.objects.push(Object {
                    key: name,
                    size: Some(head.size as i64),
                    e_tag: Some(e_tag(&head)),
                    last_modified: Some(modified(&head)),
                    storage_class: Some(ObjectStorageClass::from_static(ObjectStorageClass::STANDARD)),
                    ..Default::default()
                }),
            }
        }
        Ok(listing)
    }
}

#[async_trait::async_trait]
impl S3 for Service {
    async fn get_object(&self, request: S3Request<GetObjectInput>) -> S3Result<S3Response<GetObjectOutput>> {
        let input = request.input;
        let wanted = wanted!(input);
        let bucket = self.client.bucket(&input.bucket);
        let download = Download::open(&bucket, &input.key, wanted.guess(), self.memory.clone()).await.map_err(to_s3)?;
        let download = download.ok_or_else(|| s3_error!(NoSuchKey))?;
        let head = *download.object.head();
        let bytes = wanted.of(&head)?;

        // The first piece comes before the status, which can then still say that the object has been evicted.
        let mut pieces = download.stream(bytes.clone()).fuse().boxed();
        let first = pieces.next().await.transpose().map_err(to_s3)?;
        let body = futures::stream::iter(first.map(Ok)).chain(pieces);
        let body = Some(StreamingBlob::wrap(sync_wrapper::SyncStream::new(body)));
        Ok(S3Response::new(GetObjectOutput { body, ..described!(GetObjectOutput, &head, bytes, wanted) }))
    }

    async fn head_object(&self, request: S3Request<HeadObjectInput>) -> S3Result<S3Response<HeadObjectOutput>> {
        let input = request.input;
        let wanted = wanted!(input);
        let head = self.client.bucket(&input.bucket).stat(&input.key).await.map_err(to_s3)?;
        let head = &head.ok_or_else(|| s3_error!(NoSuchKey))?;
        let bytes = wanted.of(head)?;
        let mut response = S3Response::new(described!(HeadObjectOutput, head, bytes, wanted));
        response.status = wanted.range.map(|_| StatusCode::PARTIAL_CONTENT);
        Ok(response)
    }

    async fn list_objects_v2(
        &self,
        request: S3Request<ListObjectsV2Input>,
    ) -> S3Result<S3Response<ListObjectsV2Output>> {
        let ListObjectsV2Input {
            bucket,
            prefix,
            delimiter,
            start_after,
            continuation_token,
            max_keys,
            encoding_type,
            ..
        } = request.input;
        let resumed =
            continuation_token.as_deref().map(|token| percent_decode_str(token).decode_utf8_lossy().into_owned());
        let after = resumed.or(start_after.clone());
        let listing = self.list(&bucket, [&prefix, &delimiter, &after], max_keys, &encoding_type).await?;
        Ok(S3Response::new(ListObjectsV2Output {
            name: Some(bucket),
            prefix: encoded(prefix.or(Some(String::new())), &encoding_type),
            delimiter: encoded(delimiter, &encoding_type),
            start_after: encoded(start_after, &encoding_type),
            max_keys: max_keys.or(Some(MAX_KEYS)),
            key_count: Some((listing.objects.len() + listing.prefixes.len()) as i32),
            is_truncated: Some(listing.next.is_some()),
            next_continuation_token: listing.next.as_deref().map(escape),
            contents: Some(listing.objects),
            common_prefixes: Some(listing.prefixes),
            continuation_token,
            encoding_type,
            ..Default::default()
        }))
    }

    async fn list_objects(&self, request: S3Request<ListObjectsInput>) -> S3Result<S3Response<ListObjectsOutput>> {
        let ListObjectsInput { bucket, prefix, delimiter, marker, max_keys, encoding_type, .. } = request.input;
        let listing = self.list(&bucket, [&prefix, &delimiter, &marker], max_keys, &encoding_type).await?;
        Ok(S3Response::new(ListObjectsOutput {
            name: Some(bucket),
            prefix: encoded(prefix, &encoding_type),
            delimiter: encoded(delimiter, &encoding_type),
            marker: encoded(marker, &encoding_type),
            max_keys: max_keys.or(Some(MAX_KEYS)),
            is_truncated: Some(listing.next.is_some()),
            next_marker: encoded(listing.next, &encoding_type),
            contents: Some(listing.objects),
            common_prefixes: Some(listing.prefixes),
            encoding_type,
            ..Default::default()
        }))
    }

    async fn list_buckets(&self, request: S3Request<ListBucketsInput>) -> S3Result<S3Response<ListBucketsOutput>> {
        let credentials = self.keys.of(request.credentials.as_ref()).await?;
        let all = self.client.list_buckets().await.map_err(to_s3)?.into_iter();
        // Clients expect a date, and Headrace keeps none.
        let creation_date = Some(SystemTime::UNIX_EPOCH.into());
        let listed = |name| Bucket { name: Some(name), creation_date: creation_date.clone(), ..Default::default() };
        let buckets = all.map(|bucket| bucket.name).filter(|name| credentials.may_read(name)).map(listed).collect();
        Ok(S3Response::new(ListBucketsOutput { buckets: Some(buckets), ..Default::default() }))
    }

    async fn head_bucket(&self, request: S3Request<HeadBucketInput>) -> S3Result<S3Response<HeadBucketOutput>> {
        self.client.bucket(&request.input.bucket).info().await.map_err(to_s3)?;
        Ok(S3Response::new(HeadBucketOutput::default()))
    }

    async fn get_bucket_location(
        &self,
        request: S3Request<GetBucketLocationInput>,
    ) -> S3Result<S3Response<GetBucketLocationOutput>> {
        self.client.bucket(&request.input.bucket).info().await.map_err(to_s3)?;
        Ok(S3Response::new(GetBucketLocationOutput::default()))
    }
}

pub fn to_s3(error: headrace::Error) -> S3Error {
    let code = match error.kind() {
        Kind::NoSuchBucket => S3ErrorCode::NoSuchBucket,
        Kind::Invalid => S3ErrorCode::InvalidArgument,
        Kind::OutOfRange => S3ErrorCode::InvalidRange,
        // Clients retry this. An object that is gone is then either a miss or its new version.
        Kind::Unavailable | Kind::TimedOut | Kind::Origin | Kind::Gone => S3ErrorCode::ServiceUnavailable,
        _ => S3ErrorCode::InternalError,
    };
    S3Error::with_message(code, error.to_string())
}

/// The suffix, as on a multipart upload, keeps clients from taking the version for an MD5 sum.
fn e_tag(head: &Head) -> ETag {
    ETag::Strong(format!("{}-1", head.version))
}

/// In whole seconds, as HTTP's dates are.
fn modified(head: &Head) -> Timestamp {
    (SystemTime::UNIX_EPOCH + Duration::from_secs(head.written_ms / 1000)).into()
}

fn encoded(text: Option<String>, encoding: &Option<EncodingType>) -> Option<String> {
    text.map(|text| if encoding.is_some() { escape(&text) } else { super::controls::mark(&text) })
}

fn escape(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}
