//! Calls on many keys. Each returns one result per key, in the order given, so a sick node costs only its own keys.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use futures::future::{join, join_all};
use headrace_fabric::Scatter;
use headrace_proto::{Head, Partition, Result, connection::WINDOW, grpc::BucketInfo};

use crate::{
    Bucket, Buffers, PutOptions, Source,
    bucket::freeze,
    buffers::Memory,
    lookup::lookup,
    pace,
    read::{Landing, Wanted},
    route::Step,
    telemetry::Span,
    volley::{self, Got},
};

impl Bucket {
    /// [`Self::get`] for each key.
    pub async fn get_many<K: AsRef<str> + Sync>(&self, keys: &[K]) -> Vec<Result<Option<Bytes>>> {
        let found = self.get_each(keys.iter().map(|key| (key.as_ref(), None)).collect()).await;
        found.into_iter().map(|(target, len)| Ok(len?.map(|_| freeze(target)))).collect()
    }

    /// [`Self::get_into`] for each key and its memory.
    pub async fn get_many_into<K: AsRef<str> + Send + Sync, B: Buffers>(
        &self,
        items: Vec<(K, B)>,
    ) -> Vec<(B, Result<Option<usize>>)> {
        let (keys, buffers): (Vec<_>, Vec<_>) = items.into_iter().unzip();
        let (mut on_host, mut on_device) = (Vec::with_capacity(keys.len()), Vec::new());
        let mut is_on_host = Vec::with_capacity(keys.len());
        for (key, buffers) in keys.iter().zip(buffers) {
            let memory = buffers.into_memory();
            is_on_host.push(matches!(memory, Memory::Host(_)));
            match memory {
                Memory::Host(buffers) => on_host.push((key.as_ref(), Some(buffers))),
                Memory::Device(buffers) => on_device.push((key.as_ref(), buffers)),
            }
        }
        let (on_host, on_device) = match on_device.is_empty() {
            true => (self.get_each(on_host).await, Vec::new()),
            false => Box::pin(join(self.get_each(on_host), self.get_each_staged(on_device))).await,
        };
        let given = |(target, len): Got| (Memory::Host(target.expect("a read returns the caller's memory")), len);
        let (mut on_host, mut on_device) = (on_host.into_iter().map(given), on_device.into_iter());
        let found =
            is_on_host.into_iter().filter_map(|is_on_host| if is_on_host { on_host.next() } else { on_device.next() });
        found.map(|(memory, len)| (B::from_memory(memory), len)).collect()
    }

    /// [`Self::put_with`] for each key and its bytes. The puts of a key that is given twice take effect in their order.
    pub async fn put_many<K: AsRef<str> + Send + Sync, S: Into<Source> + Send>(
        &self,
        items: Vec<(K, S)>,
        options: PutOptions,
    ) -> Vec<Result<bool>> {
        let (keys, sources): (Vec<_>, Vec<Source>) = items.into_iter().map(|(key, bytes)| (key, bytes.into())).unzip();
        let earlier_work = self.after_earlier_work(sources.iter().flat_map(Source::device_buffers));
        if let Err(error) = earlier_work.await {
            return vec![Err(error); keys.len()];
        }
        // Round N has the Nth put of each key.
        let (mut rounds, mut counts) = (Vec::<(Vec<_>, Vec<_>)>::new(), HashMap::with_capacity(keys.len()));
        for (position, (key, source)) in keys.iter().map(K::as_ref).zip(sources).enumerate() {
            let round = *counts.entry(key).and_modify(|count| *count += 1).or_insert(0);
            if round == rounds.len() {
                rounds.push(Default::default());
            }
            rounds[round].0.push(position);
            rounds[round].1.push((key, source));
        }
        let mut results = vec![Ok(false); keys.len()];
        for (positions, items) in rounds {
            let put = |key, bytes| self.put_version(key, bytes, options);
            for (position, version) in positions.into_iter().zip(self.each(items, put, |_, error| Err(error)).await) {
                results[position] = version.map(|version| version.is_some());
            }
        }
        results
    }

    /// [`Self::put_from`] for each key and its memory.
    pub async fn put_many_from<K: AsRef<str> + Send + Sync, B: Buffers>(
        &self,
        items: Vec<(K, B)>,
        options: PutOptions,
    ) -> Vec<(B, Result<bool>)> {
        let items: Vec<(K, Source)> = items.into_iter().map(|(key, buffers)| (key, buffers.into())).collect();
        let sources: Vec<_> = items.iter().map(|(_, source)| source.clone()).collect();
        let stored = self.put_many(items, options).await;
        sources.into_iter().map(Source::into_buffers).zip(stored).collect()
    }

    /// [`Self::delete`] for each key.
    pub async fn delete_many<K: AsRef<str> + Sync>(&self, keys: &[K]) -> Vec<Result<bool>> {
        let items = keys.iter().map(|key| (key.as_ref(), ())).collect();
        self.each(items, |key, ()| self.delete(key), |(), error| Err(error)).await
    }

    /// [`Self::stat`] for each key.
    pub async fn stat_many<K: AsRef<str> + Sync>(&self, keys: &[K]) -> Vec<Result<Option<Head>>> {
        let keys: Vec<_> = keys.iter().map(K::as_ref).collect();
        loop {
            let info = match self.known_info().await {
                Ok(info) => info,
                Err(error) => return vec![Err(error); keys.len()],
            };
            let results = lookup(self, &info, &keys).await;
            let unknown = results
                .iter()
                .filter_map(|result| result.as_ref().err())
                .find(|error| error.kind() == crate::Kind::NoSuchBucket);
            match unknown {
                Some(error) if self.was_replaced(&info, error).await => {}
                _ => return results,
            }
        }
    }

    /// [`Self::exists`] for each key.
    pub async fn exists_many<K: AsRef<str> + Sync>(&self, keys: &[K]) -> Vec<Result<bool>> {
        self.stat_many(keys).await.into_iter().map(|head| Ok(head?.is_some())).collect()
    }

    pub(crate) async fn get_each(&self, items: Vec<(&str, Option<Scatter>)>) -> Vec<Got> {
        let keys: Vec<_> = items.iter().map(|(key, _)| *key).collect();
        let mut results = self.try_each(items).await;
        pace::retry_crowded_out(self, &keys, &mut results).await;
        results
    }

    async fn try_each(&self, items: Vec<(&str, Option<Scatter>)>) -> Vec<Got> {
        if items.len() <= WINDOW && !Span::is_wanted() {
            return match self.prepare().await {
                Ok((info, step)) => volley::get_all(self, &info, &step, items).await,
                Err(error) => items.into_iter().map(|(_, target)| (target, Err(error.clone()))).collect(),
            };
        }
        self.each(items, |key, target| self.get_whole(key, target), |target, error| (target, Err(error))).await
    }

    pub(crate) async fn get_whole(&self, key: &str, mut target: Option<Scatter>) -> Got {
        let len = self.read(key, Wanted::all_into(target.as_ref()), Landing::Host(&mut target)).await;
        (target, len)
    }

    pub(crate) async fn prepare(&self) -> Result<(Arc<BucketInfo>, Step<'_>)> {
        Ok((self.known_info().await?, self.step().await?))
    }

    /// Runs `call` on every item, a window at a time for each node. If the cluster or the bucket cannot be
    /// found, `refuse` makes each result.
    async fn each<'a, I, F: Future>(
        &self,
        items: Vec<(&'a str, I)>,
        call: impl Fn(&'a str, I) -> F,
        refuse: impl Fn(I, crate::Error) -> F::Output,
    ) -> Vec<F::Output> {
        let (info, Step { view, .. }) = match self.prepare().await {
            Ok(found) => found,
            Err(error) => return items.into_iter().map(|(_, item)| refuse(item, error.clone())).collect(),
        };
        // The keys stay apart: a closure that takes a reference would keep this future from being `Send`.
        let (mut keys, mut by_node) = (Vec::with_capacity(items.len()), HashMap::<_, Vec<_>>::new());
        for (position, (key, item)) in items.into_iter().enumerate() {
            let owner = view.map.owners(Partition::of_key(info.bucket_id(), key)).first().map(|owner| owner.member);
            by_node.entry(owner).or_default().push((position, item));
            keys.push(key);
        }
        let (call, keys) = (&call, &keys);
        let lanes = by_node.into_values().map(|items| {
            let calls = items
                .into_iter()
                .map(move |(position, item)| async move { (position, call(keys[position], item).await) });
            pace::run_all(calls, self.timeout)
        });
        let mut results: Vec<_> = join_all(lanes).await.into_iter().flatten().collect();
        results.sort_unstable_by_key(|(position, _)| *position);
        results.into_iter().map(|(_, result)| result).collect()
    }
}
