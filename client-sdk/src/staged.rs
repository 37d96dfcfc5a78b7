//! Gets into GPU memory that need no more than a chunk each. They are ordinary gets into pinned memory, whose verified
//! bytes are then copied on. Larger ones go through [`crate::ranges`].

use std::collections::HashMap;

use futures::{FutureExt, StreamExt, future::join_all, stream};
use headrace_fabric::{
    Buffer, Scatter,
    device::{self, AnyBuffer, Gpu, Rows},
};
use headrace_proto::{CHUNK_BYTES, Head, Partition, Result, Span, connection::WINDOW};

use crate::{
    Bucket,
    buffers::Memory,
    pinned::{Lease, PINNED_BYTES_PER_NODE, UNIT_BYTES},
    read::{Landing, Reader, Wanted},
};

/// One key of a batch.
struct Item {
    position: usize,
    key: String,
    buffers: Scatter<AnyBuffer>,
}

/// Keys of one node that share a lease and a wait for the GPU, or one key that is too large to share.
#[derive(Default)]
struct Group {
    items: Vec<Item>,
    pinned_bytes: usize,
}

type Filled = (Item, Result<Option<usize>>);

impl Reader<'_> {
    /// [`Self::get_current`] for buffers of which some are on a GPU.
    pub async fn get_current_staged(
        self,
        wanted: &Wanted,
        buffers: &mut Scatter<AnyBuffer>,
    ) -> Result<Option<(Head, Option<Span>)>> {
        let partition = Partition::of_key(self.info.bucket_id(), self.key);
        let lease = self.bucket.lease_pinned(gpu_of(buffers), partition, buffers.len().min(CHUNK_BYTES));
        let Lease { buffer, share: _share } = lease.await?;
        let mut pinned = Some(buffer.into());
        let found = self.get_current(wanted, &mut pinned).await?;
        if let Some((_, Some(span))) = &found {
            let (mut filled, copied) = copy_on(vec![(front(pinned, span.bytes.len()), std::mem::take(buffers))]).await;
            *buffers = filled.remove(0);
            copied?;
        }
        Ok(found)
    }
}

impl Bucket {
    /// Gets each whole object into its buffers, of which some are on a GPU. The results come in the same order.
    pub(crate) async fn get_each_staged(
        &self,
        items: Vec<(&str, Scatter<AnyBuffer>)>,
    ) -> Vec<(Memory, Result<Option<usize>>)> {
        let earlier_work = self.after_earlier_work(items.iter().flat_map(|(_, buffers)| buffers.device_buffers()));
        let (info, step) = match earlier_work.await.and(self.prepare().await) {
            Ok(prepared) => prepared,
            Err(error) => return items.into_iter().map(|(_, buffers)| (buffers.into(), Err(error.clone()))).collect(),
        };
        let mut by_node = HashMap::<_, Vec<Group>>::new();
        for (position, (key, buffers)) in items.into_iter().enumerate() {
            let owner = step.view.map.owners(Partition::of_key(info.bucket_id(), key)).first().map(|it| it.member);
            Group::add(by_node.entry(owner).or_default(), Item { position, key: key.into(), buffers });
        }
        let is_alone = by_node.values().map(Vec::len).sum::<usize>() == 1;
        let start = |group: Group| {
            let partition = Partition::of_key(info.bucket_id(), &group.items[0].key);
            let get = group.get(self.clone(), partition);
            if is_alone { get.left_future() } else { self.client().shared().workers.run(get).right_future() }
        };
        let groups_per_node = PINNED_BYTES_PER_NODE / CHUNK_BYTES;
        let nodes =
            by_node.into_values().map(|groups| stream::iter(groups).map(start).buffer_unordered(groups_per_node));
        let mut filled: Vec<Filled> = join_all(nodes.map(StreamExt::concat)).await.into_iter().flatten().collect();
        filled.sort_unstable_by_key(|(item, _)| item.position);
        filled.into_iter().map(|(item, len)| (item.buffers.into(), len)).collect()
    }
}

impl Group {
    /// Adds `item` to the last group, or to a new one if that is full.
    fn add(groups: &mut Vec<Self>, item: Item) {
        let room = item.buffers.len().next_multiple_of(UNIT_BYTES);
        let fits = |group: &mut Self| group.items.len() < WINDOW && group.pinned_bytes + room <= CHUNK_BYTES;
        let mut group = groups.pop_if(fits).unwrap_or_default();
        group.pinned_bytes += room;
        group.items.push(item);
        groups.push(group);
    }

    async fn get(mut self, bucket: Bucket, partition: Partition) -> Vec<Filled> {
        let results = match self.pinned_bytes > CHUNK_BYTES {
            true => {
                let Item { key, buffers, .. } = &mut self.items[0];
                let wanted = Wanted::all_of(buffers.len());
                vec![bucket.read(key, wanted, Landing::Device(buffers)).await]
            }
            false => {
                self.get_small(&bucket, partition).await.unwrap_or_else(|error| vec![Err(error); self.items.len()])
            }
        };
        self.items.into_iter().zip(results).collect()
    }

    async fn get_small(&mut self, bucket: &Bucket, partition: Partition) -> Result<Vec<Result<Option<usize>>>> {
        let lease = bucket.lease_pinned(gpu_of(&self.items[0].buffers), partition, self.pinned_bytes);
        let Lease { mut buffer, share: _share } = lease.await?;
        let mut gets = Vec::with_capacity(self.items.len());
        for item in &self.items {
            let mut room = buffer.split_to(item.buffers.len().next_multiple_of(UNIT_BYTES));
            gets.push((item.key.as_str(), Some(room.split_to(item.buffers.len()).into())));
        }
        let (mut copies, mut results) = (Vec::new(), Vec::new());
        for ((pinned, found), item) in bucket.get_each(gets).await.into_iter().zip(&mut self.items) {
            // After a miss or an error, nothing of the pinned memory may reach the caller.
            let verified = if let Ok(Some(len)) = found { len } else { 0 };
            copies.push((front(pinned, verified), std::mem::take(&mut item.buffers)));
            results.push(found);
        }
        let (filled, copied) = copy_on(copies).await;
        self.items.iter_mut().zip(filled).for_each(|(item, buffers)| item.buffers = buffers);
        copied.map(|()| results)
    }
}

fn gpu_of(buffers: &Scatter<AnyBuffer>) -> Gpu {
    buffers.device_buffers().next().expect("or they would count as host memory").gpu()
}

/// The first `len` bytes of the pinned memory that a get has given back.
fn front(pinned: Option<Scatter>, len: usize) -> Buffer {
    pinned.and_then(|pinned| pinned.into_buffers().next()).expect("a read returns its memory").split_to(len)
}

/// Copies each pinned buffer to the front of its target, and gives the targets back.
async fn copy_on(copies: Vec<(Buffer, Scatter<AnyBuffer>)>) -> (Vec<Scatter<AnyBuffer>>, Result<()>) {
    let (copies, copied) = device::transfer(copies, |copies, queue| {
        copies.iter_mut().try_for_each(|(pinned, target)| {
            queue.scatter(pinned, target, pinned.len(), |bytes| [Rows::one(bytes.start, bytes.len())])
        })
    })
    .await;
    (copies.into_iter().map(|(_, target)| target).collect(), copied.map_err(Into::into))
}
