//! Calls on many keys. Each returns one result per key, in the order given, so a sick node costs only its own keys.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use futures::future::join_all;
use headrace_fabric::Scatter;
use headrace_proto::{Head, Partition, Result, connection::WINDOW, grpc::BucketInfo};

use crate::{
    Bucket, Buffers, PutOptions, Source,
    bucket::freeze,
    lookup::lookup,
    pace,
    read::Wanted,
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
        let targets = buffers.into_iter().map(|buffers| Some(buffers.into_scatter()));
        let found = self.get_each(keys.iter().map(K::as_ref).zip(targets).collect()).await;
        let given = |target: Option<_>| B::from_scatter(target.expect("a read returns the caller's memory"));
        found.into_iter().map(|(target, len)| (given(target), len)).collect()
    }

    /// [`Self::put_with`] for each key and its bytes. If a key is given twice, either value may win.
    pub async fn put_many<K: AsRef<str> + Send + Sync, S: Into<Source> + Send>(
        &self,
        items: Vec<(K, S)>,
        options: PutOptions,
    ) -> Vec<Result<bool>> {
        let (keys, sources): (Vec<_>, Vec<_>) = items.into_iter().unzip();
        let items = keys.iter().map(K::as_ref).zip(sources).collect();
        self.each(items, |key, bytes| self.put_with(key, bytes, options), |_, error| Err(error)).await
    }

    /// [`Self::put_from`] for each key and its memory.
    pub async fn put_many_from<K: AsRef<str> + Send + Sync, B: Buffers>(
        &self,
        items: Vec<(K, B)>,
        options: PutOptions,
    ) -> Vec<(B, Result<bool>)> {
        let (keys, buffers): (Vec<_>, Vec<_>) = items.into_iter().unzip();
        let items = keys.iter().map(K::as_ref).zip(buffers).collect();
        self.each(items, |key, buffers| self.put_from(key, buffers, options), |buffers, error| (buffers, Err(error)))
            .await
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

    async fn get_each(&self, items: Vec<(&str, Option<Scatter>)>) -> Vec<Got> {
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
        let len = self.read(key, Wanted::all_into(target.as_ref()), &mut target).await;
        (target, len)
    }

    async fn prepare(&self) -> Result<(Arc<BucketInfo>, Step<'_>)> {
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
