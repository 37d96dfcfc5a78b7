//! Listing an origin, a page at a time, in key order.

use std::{collections::BTreeMap, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};
use headrace_proto::{
    Error, Head, MAX_KEY_BYTES, Result,
    grpc::{BucketInfo, ListEntry, ListReply, ListRequest, MAX_LIST_ENTRIES},
};
use object_store::{
    ListResult,
    list::{PaginatedListOptions, PaginatedListStore},
    path::Path,
};

use super::{
    cloud::Cloud,
    source::{Backend, Description, PATIENCE, Source},
    within,
};
use crate::node::Node;

/// How many empty objects of one page are asked about at once.
const MARKER_CHECKS: usize = 32;

/// A key with its description, or a folder without.
type Entry = (String, Option<Description>);
type Entries = BTreeMap<String, Option<Description>>;

struct Query {
    prefix: String,
    has_folders: bool,
    start_after: String,
    /// One more than a page, to tell whether it is the last.
    count: usize,
}

impl Node {
    pub async fn list_origin(&self, bucket: &BucketInfo, request: ListRequest) -> Result<ListReply> {
        let ListRequest { prefix, delimiter, start_after, limit, .. } = request;
        if !matches!(&*delimiter, "" | "/") {
            return Err(Error::invalid("an origin can only be listed with the delimiter `/`, or with none"));
        }
        let (source, limit) = (self.source(bucket).await?, (limit as usize).clamp(1, MAX_LIST_ENTRIES));
        // Any character will do to complete the prefix's last part.
        source.address.path(&format!("{prefix}x"))?;
        let query = Query { prefix, has_folders: !delimiter.is_empty(), start_after, count: limit + 1 };
        let list = async {
            let _slot = source.checks.acquire().await;
            match &source.backend {
                Backend::Cloud(cloud @ Cloud { pages: Some(pages), .. }) => source.page(cloud, &**pages, &query).await,
                _ => source.walk(&query).await,
            }
        };
        let entries = within(PATIENCE, list).await?;
        let entry = |(name, description): Entry| {
            let head = description.map(|it| {
                let version = it.version(&name);
                let cached = self.store.head(bucket.bucket_id(), &name).ok().flatten();
                let pinned = cached.is_some_and(|head| head.version == version && head.pinned);
                Head { version, size: it.size, written_ms: it.modified_ms, pinned, ..Head::default() }.into()
            });
            ListEntry { name, head }
        };
        Ok(ListReply { more: entries.len() > limit, entries: entries.into_iter().take(limit).map(entry).collect() })
    }
}

impl Query {
    fn wants(&self, name: &str) -> bool {
        name.starts_with(&self.prefix) && *name > *self.start_after && name.len() <= MAX_KEY_BYTES
    }

    /// Whether a folder, given with its slash, may hold keys that are wanted.
    fn reaches_into(&self, folder: &str) -> bool {
        folder.ends_with('/')
            && folder.starts_with(&self.prefix)
            && (*folder > *self.start_after || self.start_after.starts_with(folder))
    }
}

impl Source {
    async fn page(&self, cloud: &Cloud, pages: &dyn PaginatedListStore, query: &Query) -> Result<Entries> {
        let base = &self.address.prefix;
        let (prefix, mut entries) = (format!("{base}{}", query.prefix), Entries::new());
        let mut options = PaginatedListOptions {
            offset: (!query.start_after.is_empty()).then(|| format!("{base}{}", query.start_after)),
            delimiter: query.has_folders.then_some("/".into()),
            max_keys: Some(query.count.min(MAX_LIST_ENTRIES)),
            ..Default::default()
        };
        loop {
            let page =
                pages.list_paginated(Some(&prefix), options.clone()).await.map_err(|error| cloud.failure(&error))?;
            let wanted: Vec<_> = self.entries(page.result).filter(|(name, _)| query.wants(name)).collect();
            let mut confirmed =
                stream::iter(wanted).map(|entry| self.unless_marker(cloud, entry)).buffer_unordered(MARKER_CHECKS);
            while let Some(entry) = confirmed.try_next().await? {
                entries.extend(entry);
            }
            if page.page_token.is_none() || entries.len() >= query.count {
                return Ok(entries);
            }
            (options.page_token, options.max_keys) = (page.page_token, Some(query.count - entries.len() + 1));
        }
    }

    /// Consoles make a folder as an empty object whose name ends in a slash. The library lists that without the slash,
    /// so only the origin can tell it from an empty file.
    async fn unless_marker(&self, cloud: &Cloud, entry: Entry) -> Result<Option<Entry>> {
        let (name, Some(Description { size: 0, .. })) = entry else { return Ok(Some(entry)) };
        let Some(path) = self.address.path(&name)? else { return Ok(None) };
        Ok(cloud.describe(&path).await?.map(|found| (name, Some(found))))
    }

    /// Goes through the folders that can hold the page, for an origin that lists only one whole folder at a time.
    async fn walk(&self, query: &Query) -> Result<Entries> {
        let mut entries = Entries::new();
        let start = &query.prefix[..query.prefix.rfind('/').map_or(0, |slash| slash + 1)];
        let mut path = vec![self.folder(start, query).await?];
        while let Some(Folder { name: folder, names, next, described }) =
            path.last_mut().filter(|_| entries.len() < query.count)
        {
            let Some(name) =
                names.get(*next).map(|name| format!("{folder}{name}")).filter(|name| name.starts_with(&query.prefix))
            else {
                path.pop();
                continue;
            };
            *next += 1;
            let is_folder = name.ends_with('/');
            if self.address.path(&name).is_err() {
                continue;
            } else if is_folder && !query.has_folders && query.reaches_into(&name) {
                path.push(self.folder(&name, query).await?);
            } else if is_folder && query.has_folders && query.wants(&name) {
                entries.insert(name, None);
            } else if !is_folder && query.wants(&name) {
                let description = match &self.backend {
                    Backend::Cloud(_) => described.remove(&name).flatten(),
                    Backend::Files(files) => {
                        let key = name.clone();
                        files.blocking(move |files| Ok(files.describe(&key))).await?
                    }
                };
                entries.extend(description.map(|description| (name, Some(description))));
            }
        }
        Ok(entries)
    }

    async fn folder(&self, name: &str, query: &Query) -> Result<Folder> {
        let (names, described) = match &self.backend {
            Backend::Files(files) => {
                let name = name.to_owned();
                (files.blocking(move |files| files.names(&name)).await?, Entries::new())
            }
            Backend::Cloud(cloud) => {
                let path = Path::parse(format!("{}{name}", self.address.prefix)).unwrap_or_default();
                let described: Entries = self.entries(cloud.folder(&path).await?).collect();
                let names = described.keys().filter_map(|key| key.strip_prefix(name)).filter(|rest| !rest.is_empty());
                (names.map(Into::into).collect(), described)
            }
        };
        let start = query.prefix.as_str().max(&query.start_after);
        let mut next = names.partition_point(|child| format!("{name}{child}").as_str() < start);
        // The folder that holds the start sorts just before it.
        next -= usize::from(next > 0 && query.reaches_into(&format!("{name}{}", names[next - 1])));
        Ok(Folder { name: name.into(), names, next, described })
    }

    fn entries(&self, listed: ListResult) -> impl Iterator<Item = Entry> {
        let folders = listed.common_prefixes.into_iter().map(|path| (format!("{path}/"), None));
        let objects =
            listed.objects.into_iter().map(|meta| (meta.location.to_string(), Some(Description::from(&meta))));
        folders.chain(objects).filter_map(|(path, it)| Some((path.strip_prefix(&self.address.prefix)?.to_owned(), it)))
    }
}

/// A folder that a walk is in.
struct Folder {
    name: String,
    /// Sorted, and relative to it.
    names: Arc<[String]>,
    next: usize,
    /// What came with the names, by key.
    described: Entries,
}
