//! The calls on a bucket. Their comments are the docstrings of the blocking and the asyncio class.

use std::time::{Duration, Instant};

use headrace::{ListOptions, PutOptions, Selection};
use pyo3::prelude::*;

use crate::{
    arguments::{Keys, Range, Size, Time},
    bytes::Bytes,
    call::Call,
    client::Client,
    loans::Loans,
    results::{Batch, Head, Plain, invalid},
    writer::Writer,
};

#[pyclass(module = "headrace._native", frozen)]
pub struct Bucket {
    client: Py<Client>,
    name: String,
    time_limit: Option<Duration>,
}

impl Bucket {
    fn call<T, F>(&self, loans: Option<Loans>, call: impl FnOnce(headrace::Bucket) -> F) -> PyResult<Call>
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
        F: Future<Output = headrace::Result<T>> + Send + 'static,
    {
        let engine = self.client.get().engine()?;
        let mut bucket = engine.client.bucket(&self.name);
        if let Some(deadline) = self.time_limit.and_then(|limit| Instant::now().checked_add(limit)) {
            bucket = bucket.with_deadline(deadline);
        }
        Ok(Call::new(engine, loans, call(bucket)))
    }
}

#[pymethods]
impl Bucket {
    #[new]
    fn new(client: Py<Client>, name: String, time_limit: Option<Time>) -> PyResult<Self> {
        match time_limit.map(|limit| limit.0) {
            Some(Duration::ZERO) => Err(invalid("the time limit must be above zero; leave it out to have none")),
            time_limit => Ok(Self { client, name, time_limit }),
        }
    }

    fn __getnewargs__(&self) -> (&Py<Client>, &str, Option<f64>) {
        (&self.client, &self.name, self.time_limit.as_ref().map(Duration::as_secs_f64))
    }

    /// The bucket's current settings.
    fn info(&self) -> PyResult<Call> {
        self.call(None, |bucket| async move { bucket.info().await.map(Plain) })
    }

    /// The object, or up to `length` bytes of it from `offset` on. None on a miss.
    #[pyo3(signature = (key, offset = Size(0), length = None))]
    fn get(&self, key: String, offset: Size, length: Option<Size>) -> PyResult<Call> {
        let range = offset.0..length.map_or(u64::MAX, |length| offset.0.saturating_add(length.0));
        self.call(None, |bucket| async move { Ok(bucket.get_range(&key, range).await?.map(Bytes::from)) })
    }

    /// Reads the whole object into the front of `buffer`, and returns its length or None on a miss.
    ///
    /// With an `offset`, it fills the buffer from there on as far as the object goes.
    #[pyo3(signature = (key, buffer, offset = None))]
    fn get_into(&self, key: String, buffer: &Bound<'_, PyAny>, offset: Option<Size>) -> PyResult<Call> {
        let (loans, buffer) = Loans::destination(buffer)?;
        self.call(Some(loans), |bucket| async move {
            match offset {
                None => bucket.get_into(&key, buffer).await.1,
                Some(offset) => bucket.get_range_into(&key, offset.0, buffer).await.1,
            }
        })
    }

    /// Stores an object atomically, and returns whether it did: not if the key is taken and `if_absent` is set or the
    /// bucket is immutable.
    #[pyo3(signature = (key, data, *, if_absent = false, ttl = None))]
    fn put(&self, key: String, data: &Bound<'_, PyAny>, if_absent: bool, ttl: Option<Time>) -> PyResult<Call> {
        let (loans, data) = Loans::source(data)?;
        self.call(Some(loans), |bucket| async move { bucket.put_with(&key, data, options(if_absent, ttl)).await })
    }

    /// Removes an object, and returns whether it existed.
    fn delete(&self, key: String) -> PyResult<Call> {
        self.call(None, |bucket| async move { bucket.delete(&key).await })
    }

    /// The object's size, version and times, or None on a miss.
    fn stat(&self, key: String) -> PyResult<Call> {
        self.call(None, |bucket| async move { Ok(bucket.stat(&key).await?.map(Head)) })
    }

    /// Whether the bucket holds the key.
    fn exists(&self, key: String) -> PyResult<Call> {
        self.call(None, |bucket| async move { bucket.exists(&key).await })
    }

    /// `get` for each key.
    fn get_many(&self, keys: Keys) -> PyResult<Call> {
        self.call(None, |bucket| async move {
            let found = bucket.get_many(&keys.list()).await;
            Ok(Batch { results: found.into_iter().map(|found| Ok(found?.map(Bytes::from))).collect(), keys })
        })
    }

    /// `get_into` for each key and its buffer. The buffers must not overlap.
    fn get_many_into(&self, keys: Keys, buffers: &Bound<'_, PyAny>) -> PyResult<Call> {
        // One too many is enough to know, and the iterable may be endless.
        let buffers = buffers.try_iter()?.take(keys.count() + 1).collect::<PyResult<Vec<_>>>()?;
        if buffers.len() != keys.count() {
            let relation = if buffers.len() < keys.count() { "fewer" } else { "more" };
            return Err(invalid(format!("there are {relation} buffers than the {} keys; give one each", keys.count())));
        }
        let (loans, buffers) = Loans::destinations(&buffers)?;
        self.call(Some(loans), |bucket| async move {
            let found = bucket.get_many_into(keys.with(buffers)).await;
            Ok(Batch { results: found.into_iter().map(|(_, len)| len).collect(), keys })
        })
    }

    /// `put` for each item of a mapping, or each (key, data) pair.
    #[pyo3(signature = (items, *, if_absent = false, ttl = None))]
    fn put_many(&self, items: &Bound<'_, PyAny>, if_absent: bool, ttl: Option<Time>) -> PyResult<Call> {
        let pairs = items.getattr_opt("items")?.map_or_else(|| Ok(items.clone()), |items| items.call0())?;
        let (mut keys, mut values) = (Keys::default(), Vec::new());
        for pair in pairs.try_iter()? {
            let (key, value): (Bound<'_, PyAny>, Bound<'_, PyAny>) = pair?.extract()?;
            keys.push(&key)?;
            values.push(value);
        }
        let (loans, values) = Loans::sources(&values)?;
        self.call(Some(loans), |bucket| async move {
            Ok(Batch { results: bucket.put_many(keys.with(values), options(if_absent, ttl)).await, keys })
        })
    }

    /// `delete` for each key.
    fn delete_many(&self, keys: Keys) -> PyResult<Call> {
        self.call(None, |bucket| async move { Ok(Batch { results: bucket.delete_many(&keys.list()).await, keys }) })
    }

    /// `stat` for each key.
    fn stat_many(&self, keys: Keys) -> PyResult<Call> {
        self.call(None, |bucket| async move {
            let heads = bucket.stat_many(&keys.list()).await;
            Ok(Batch { results: heads.into_iter().map(|head| Ok(head?.map(Head))).collect(), keys })
        })
    }

    /// `exists` for each key.
    fn exists_many(&self, keys: Keys) -> PyResult<Call> {
        self.call(None, |bucket| async move { Ok(Batch { results: bucket.exists_many(&keys.list()).await, keys }) })
    }

    /// Up to `length` bytes of the version that `head` describes. Raises GoneError once it is replaced or evicted.
    #[pyo3(signature = (key, head, offset = Size(0), length = None))]
    fn read(&self, py: Python<'_>, key: String, head: &Head, offset: Size, length: Option<Size>) -> PyResult<Call> {
        let head = head.0;
        let len = head.size.saturating_sub(offset.0).min(length.map_or(u64::MAX, |length| length.0));
        let (loans, buffer, bytes) = Loans::new_bytes(py, len)?;
        self.call(Some(loans), |bucket| async move {
            bucket.open_version(&key, head).await?.read_into(offset.0, buffer).await.1.map(|_| bytes)
        })
    }

    /// `read` into `buffer`, as far as the object goes. Returns the length.
    #[pyo3(signature = (key, head, buffer, offset = Size(0)))]
    fn read_into(&self, key: String, head: &Head, buffer: &Bound<'_, PyAny>, offset: Size) -> PyResult<Call> {
        let (head, (loans, buffer)) = (head.0, Loans::destination(buffer)?);
        self.call(Some(loans), |bucket| async move {
            bucket.open_version(&key, head).await?.read_into(offset.0, buffer).await.1
        })
    }

    /// `read_into` for each (offset, buffer), with near ranges fetched together. Returns the length of each.
    ///
    /// (offset, buffer, width, stride) takes `width` bytes every `stride` bytes, such as some columns of a matrix.
    fn read_ranges_into(&self, key: String, head: &Head, ranges: &Bound<'_, PyAny>) -> PyResult<Call> {
        let ranges = ranges.try_iter()?.map(|range| range?.extract::<Range>()).collect::<PyResult<Vec<_>>>()?;
        let (places, buffers): (Vec<_>, Vec<_>) = ranges.into_iter().map(|range| (range.place, range.buffer)).unzip();
        let (head, (loans, buffers)) = (head.0, Loans::destinations(&buffers)?);
        self.call(Some(loans), |bucket| async move {
            bucket.open_version(&key, head).await?.read_ranges_into(places.into_iter().zip(buffers).collect()).await.1
        })
    }

    /// Has the nodes fetch whatever they lack of an object. Returns its head, or None if there is no such object.
    fn warm(&self, key: String) -> PyResult<Call> {
        self.call(None, |bucket| async move { Ok(bucket.warm(&key).await?.map(|warmed| Head(warmed.head))) })
    }

    /// `warm`, and keeps this version from being evicted.
    fn pin(&self, key: String) -> PyResult<Call> {
        self.call(None, |bucket| async move { Ok(bucket.pin(&key).await?.map(|warmed| Head(warmed.head))) })
    }

    /// Lets these keys, or all with this prefix, be evicted again. Returns how many objects that changed.
    #[pyo3(signature = (keys = None, *, prefix = None))]
    fn unpin(&self, keys: Option<Keys>, prefix: Option<String>) -> PyResult<Call> {
        let selection = select(keys, prefix)?;
        self.call(None, |bucket| async move { Ok(bucket.unpin(&selection).await?.objects) })
    }

    /// Drops a read-through bucket's copies of these keys, or of all with this prefix. Returns how many there were.
    #[pyo3(signature = (keys = None, *, prefix = None))]
    fn evict(&self, keys: Option<Keys>, prefix: Option<String>) -> PyResult<Call> {
        let selection = select(keys, prefix)?;
        self.call(None, |bucket| async move { Ok(bucket.evict(&selection).await?.objects) })
    }

    /// `read` into the SDK's pooled memory, which suits read-ahead.
    fn read_piece(&self, key: String, head: &Head, start: u64, end: u64) -> PyResult<Call> {
        let head = head.0;
        self.call(None, |bucket| async move {
            bucket.open_version(&key, head).await?.read(start..end).await.map(Bytes::from)
        })
    }

    fn list_page(&self, prefix: String, delimiter: String, start_after: String, size: usize) -> PyResult<Call> {
        let options = ListOptions::default().prefix(prefix).delimiter(delimiter).start_after(start_after);
        self.call(None, |bucket| async move {
            let page = bucket.list_page(&options.page_size(size)).await?;
            let entries: Vec<_> = page.entries.into_iter().map(|entry| (entry.name, entry.head.map(Head))).collect();
            Ok((entries, page.next))
        })
    }

    /// A stream has no bound on its length, so the time limit does not apply.
    fn writer(&self, py: Python<'_>, key: String, if_absent: bool, ttl: Option<Time>) -> PyResult<Call> {
        let (engine, client) = (self.client.get().engine()?, self.client.clone_ref(py));
        let bucket = engine.client.bucket(&self.name);
        let driven = Writer::keep_driving(&engine)?;
        Ok(Call::new(engine, None, async move {
            Ok(Writer::new(client, bucket.writer(&key, options(if_absent, ttl)).await?, driven))
        }))
    }
}

fn select(keys: Option<Keys>, prefix: Option<String>) -> PyResult<Selection> {
    match (keys, prefix) {
        (Some(keys), None) => Ok(Selection::Keys(keys.list().into_iter().map(Into::into).collect())),
        (None, Some(prefix)) => Ok(Selection::Prefix(prefix)),
        _ => Err(invalid("give either keys or a prefix; prefix='' means every key")),
    }
}

fn options(if_absent: bool, ttl: Option<Time>) -> PutOptions {
    PutOptions::default().if_absent(if_absent).ttl(ttl.map(|ttl| ttl.0))
}
