//! An open object: one version, read in ranges or as a stream.

use std::{ops::RangeBounds, sync::Arc};

use bytes::Bytes;
use futures::{
    StreamExt, TryFutureExt, TryStreamExt,
    stream::{self, BoxStream},
};
use headrace_proto::{CHUNK_BYTES, Error, Head, Kind, Result, Span, grpc::BucketInfo};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Bucket, Buffers, Place,
    bucket::{freeze, wanted},
    ranges::Target,
    read::{Reader, clip},
    telemetry,
};

const READ_AHEAD_CHUNKS: usize = 16;

/// One version of an object. Reads return its bytes, or [`Kind::Gone`] once it has been replaced or evicted,
/// and never the bytes of another version. Ranges follow [`Bucket::get_range`].
#[derive(Clone)]
pub struct Object {
    pub(crate) bucket: Bucket,
    pub(crate) info: Arc<BucketInfo>,
    pub(crate) key: Arc<str>,
    pub(crate) head: Head,
    /// Bytes that came with the head.
    pub(crate) early: Option<(Span, Bytes)>,
    pub(crate) read_ahead_chunks: usize,
}

impl Object {
    pub(crate) fn new(bucket: &Bucket, info: Arc<BucketInfo>, key: &str, head: Head) -> Self {
        Self { bucket: bucket.clone(), info, key: key.into(), head, early: None, read_ahead_chunks: READ_AHEAD_CHUNKS }
    }

    /// Changes how far [`Self::stream`] reads ahead, which is rounded up to whole chunks.
    #[must_use]
    pub fn with_read_ahead(self, bytes: usize) -> Self {
        Self { read_ahead_chunks: bytes.div_ceil(CHUNK_BYTES).max(1), ..self }
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn head(&self) -> &Head {
        &self.head
    }

    pub fn size(&self) -> u64 {
        self.head.size
    }

    pub async fn read(&self, range: impl RangeBounds<u64>) -> Result<Bytes> {
        let range = clip(&wanted(range)?, &self.head)?;
        if let Some(span) = Span::only(range.clone()) {
            return self.read_span(span).await;
        }
        let buffer = self.bucket.client().shared().fresh.take((range.end - range.start) as usize)?;
        let (buffer, result) = self.read_into(range.start, buffer).await;
        result.map(|_| buffer.freeze())
    }

    /// Fills `buffers` from `offset` on, as far as the object goes, and returns the length.
    pub async fn read_into<B: Buffers>(&self, offset: u64, buffers: B) -> (B, Result<usize>) {
        let (mut buffers, lens) = self.read_ranges_into(vec![(offset, buffers)]).await;
        (buffers.remove(0), lens.map(|lens| lens[0]))
    }

    /// [`Self::read_into`] for many ranges, each at an offset or a [`Place`]. They may overlap and come in any order,
    /// and near ones are fetched together. Returns the length of each.
    ///
    /// # Errors
    /// [`Kind::OutOfRange`], before anything is read, if any starts past the end.
    pub async fn read_ranges_into<P: Into<Place>, B: Buffers>(
        &self,
        ranges: Vec<(P, B)>,
    ) -> (Vec<B>, Result<Vec<usize>>) {
        let target =
            |(place, buffers): (P, B)| Target { place: place.into(), buffers: buffers.into_memory().into_any() };
        let mut targets: Vec<_> = ranges.into_iter().map(target).collect();
        let lens = self.fill(&mut targets).await;
        (targets.into_iter().map(|target| B::from_memory(target.buffers.into())).collect(), lens)
    }

    /// The range in order, in pieces of up to 4 MiB, with 64 MiB read ahead by default. An error ends the stream.
    pub fn stream(&self, range: impl RangeBounds<u64>) -> BoxStream<'static, Result<Bytes>> {
        let range = match wanted(range).and_then(|wanted| clip(&wanted, &self.head)) {
            Ok(range) => range,
            Err(error) => return stream::iter([Err(error)]).boxed(),
        };
        let object = self.clone();
        if let Some(span) = Span::only(range.clone()) {
            return stream::once(async move { object.read_span(span).await }).boxed();
        }
        // Tasks, so that a stream whose reader pauses holds up no other call with what its reads have borrowed.
        let reads = stream::iter(Span::cover(range)).map(move |span| {
            let object = object.clone();
            let read = tokio::spawn(telemetry::Span::carry(async move { object.read_span(span).await }));
            AbortOnDropHandle::new(read)
                .unwrap_or_else(|error| Err(Error::internal(format!("a read did not finish: {error}"))))
        });
        let until_failure = |mut reads: BoxStream<'static, Result<Bytes>>| async move {
            Ok(reads.try_next().await?.map(|bytes| (bytes, reads)))
        };
        stream::try_unfold(reads.buffered(self.read_ahead_chunks).boxed(), until_failure).boxed()
    }

    async fn fill(&self, targets: &mut [Target]) -> Result<Vec<usize>> {
        let lens = targets.iter().map(|target| target.len_in(&self.head)).collect::<Result<_>>()?;
        let earlier_work = self.bucket.after_earlier_work(targets.iter().flat_map(|it| it.buffers.device_buffers()));
        earlier_work.await?;
        match self.bucket.span("read").run(self.reader().read_ranges(&self.head, targets)).await? {
            None => Ok(lens),
            Some(index) => Err(self.gone(index).await),
        }
    }

    async fn read_span(&self, span: Span) -> Result<Bytes> {
        if let Some((_, bytes)) = self.early.as_ref().filter(|(early, _)| *early == span) {
            return Ok(bytes.clone());
        }
        let mut target = None;
        match self.bucket.span("read").run(self.reader().read_span(&self.head, &span, &mut target)).await? {
            true => Ok(freeze(target)),
            false => Err(self.gone(span.index).await),
        }
    }

    async fn gone(&self, index: u32) -> Error {
        let reader = self.reader();
        Box::pin(reader.report_lost(reader.chunk(&self.head, index))).await;
        Error::new(Kind::Gone, format!("{:?} was replaced or evicted while it was open; open it again", self.key))
    }

    pub(crate) fn reader(&self) -> Reader<'_> {
        Reader { bucket: &self.bucket, info: &self.info, key: &self.key }
    }
}
