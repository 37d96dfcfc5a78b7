//! Listing: a page from every node, merged in key order.

use std::collections::{BTreeMap, BTreeSet};

use futures::{
    StreamExt, TryStreamExt,
    future::join_all,
    stream::{self, BoxStream},
};
use headrace_proto::{
    Error, Head, Kind, Partition, Result,
    grpc::{BucketInfo, ListReply, ListRequest, MAX_LIST_ENTRIES, cache_client::CacheClient},
};

use crate::{
    Bucket,
    bucket::with_info,
    route::{Failure, Step, is_passing},
};

/// What to list. An empty string leaves that option out.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ListOptions {
    pub prefix: String,
    /// Keys that hold this after the prefix are rolled up into one entry that ends with it, like a folder.
    pub delimiter: String,
    /// Only entries that sort after this, by their bytes.
    pub start_after: String,
    /// The most entries in a page: at most 1,000, which is also the default.
    pub page_size: Option<usize>,
}

impl ListOptions {
    #[must_use]
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    #[must_use]
    pub fn delimiter(self, delimiter: impl Into<String>) -> Self {
        Self { delimiter: delimiter.into(), ..self }
    }

    #[must_use]
    pub fn start_after(self, start_after: impl Into<String>) -> Self {
        Self { start_after: start_after.into(), ..self }
    }

    #[must_use]
    pub fn page_size(self, page_size: usize) -> Self {
        Self { page_size: Some(page_size), ..self }
    }
}

/// A key with its head, or a rolled-up prefix without one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    pub name: String,
    pub head: Option<Head>,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Page {
    pub entries: Vec<Entry>,
    /// The `start_after` of the next page, if there may be one.
    pub next: Option<String>,
}

impl Bucket {
    /// Every matching entry, in order. An object that is written or removed meanwhile may or may not appear.
    pub fn list(&self, options: ListOptions) -> BoxStream<'static, Result<Entry>> {
        let pages = stream::try_unfold((self.clone(), Some(options)), |(bucket, options)| async move {
            let Some(options) = options else { return Ok::<_, Error>(None) };
            let Page { entries, next } = bucket.list_page(&options).await?;
            Ok(Some((stream::iter(entries).map(Ok), (bucket, next.map(|next| options.start_after(next))))))
        });
        pages.try_flatten().boxed()
    }

    /// One page of [`Self::list`].
    pub async fn list_page(&self, options: &ListOptions) -> Result<Page> {
        with_info!(self, |info| self.list_page_of(&info, options).await)
    }

    async fn list_page_of(&self, info: &BucketInfo, options: &ListOptions) -> Result<Page> {
        let ListOptions { prefix, delimiter, start_after, page_size } = options.clone();
        let limit = page_size.unwrap_or(MAX_LIST_ENTRIES).clamp(1, MAX_LIST_ENTRIES);
        let request = ListRequest { epoch: 0, bucket: info.id, prefix, delimiter, start_after, limit: limit as u32 };
        let mut step = self.step().await?;
        if info.policy().has_origin() {
            let request = &request;
            let ask = |channel| async move { CacheClient::new(channel).list(request.clone()).await };
            return merge(vec![step.ask_any(ask).await?], limit);
        }
        loop {
            match gather(&step, info, &request).await {
                Ok(replies) => return merge(replies, limit),
                Err(failure) => step.again(failure).await?,
            }
        }
    }
}

async fn gather(step: &Step<'_>, info: &BucketInfo, request: &ListRequest) -> Result<Vec<ListReply>, Failure> {
    let map = &step.view.map;
    // Only a first owner lists ordered heads, while any holder lists immutable ones.
    let listers =
        |partition| map.owners(partition).iter().take(if info.policy().is_ordered() { 1 } else { usize::MAX });
    let mut members = BTreeSet::new();
    for owner in Partition::all().flat_map(listers) {
        if members.insert(owner.member) && members.len() == map.members.len() {
            break;
        }
    }
    let calls = members.into_iter().map(|member| async move {
        let request = ListRequest { epoch: map.epoch, ..request.clone() };
        let ask = |channel| async { CacheClient::new(channel).list(request).await };
        (member, step.view.node(member).ask(step.deadline, ask).await)
    });
    let (mut replies, mut failures) = (Vec::new(), BTreeMap::new());
    for (member, reply) in join_all(calls).await {
        match reply {
            Ok(reply) => replies.push(reply),
            // By a newer map, the nodes that have answered may not be all.
            Err(error) if is_passing(&error) && error.kind() != Kind::Moved => {
                drop(failures.insert(member, Failure::at(step.view.node(member), error)))
            }
            Err(error) => return Err(error.into()),
        }
    }
    let unlisted = |partition| listers(partition).all(|owner| failures.contains_key(&owner.member));
    if !failures.is_empty() && Partition::all().any(unlisted) {
        return Err(Failure::most_hopeful(failures.into_values()).expect("not empty"));
    }
    Ok(replies)
}

fn merge(replies: Vec<ListReply>, limit: usize) -> Result<Page> {
    // Past the last entry of a node that has more, some of that node's keys may be missing.
    let cut = replies.iter().filter(|reply| reply.more).filter_map(|reply| reply.entries.last());
    let horizon = cut.map(|last| &last.name).min().cloned();
    let all = replies.into_iter().flat_map(|reply| reply.entries);
    let sorted: BTreeMap<_, _> = all
        .filter(|entry| horizon.as_ref().is_none_or(|last| entry.name <= *last))
        .map(|entry| (entry.name, entry.head))
        .collect();
    let more = horizon.is_some() || sorted.len() > limit;
    let entries = sorted
        .into_iter()
        .take(limit)
        .map(|(name, head)| Ok(Entry { name, head: head.map(Head::try_from).transpose()? }));
    let entries: Vec<_> = entries.collect::<Result<_>>()?;
    Ok(Page { next: entries.last().filter(|_| more).map(|last| last.name.clone()), entries })
}
