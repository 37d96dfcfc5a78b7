//! A batch of gets that share one try. Most are answered by it, and so never need a future of their own, which
//! costs more than a small get. Any other goes on as a single get.

use futures::{StreamExt, stream::FuturesUnordered};
use headrace_fabric::Scatter;
use headrace_proto::{CHUNK_BYTES, Partition, Result, check_key, grpc::BucketInfo};
use tokio::{sync::mpsc, time::Instant};

use crate::{
    Bucket,
    link::{Done, Outcome},
    read::{Reader, Wanted},
    route::{Search, Step},
};

/// The memory that a get was given or made, and the length of its object.
pub(crate) type Got = (Option<Scatter>, Result<Option<usize>>);

/// Gets each whole object into its target, or into new memory where that is `None`. Takes at most a window of keys.
pub(crate) async fn get_all(
    bucket: &Bucket,
    info: &BucketInfo,
    step: &Step<'_>,
    items: Vec<(&str, Option<Scatter>)>,
) -> Vec<Got> {
    let (keys, targets): (Vec<_>, Vec<_>) = items.into_iter().unzip();
    let keys = &keys;
    let alone = |position: usize, target, bucket: Bucket| async move {
        (position, Box::pin(bucket.get_whole(keys[position], target)).await)
    };
    let (mut tries, mut singles) = (Vec::with_capacity(keys.len()), FuturesUnordered::new());
    // Declared after the tries, to be dropped before them.
    let (answered, mut answers) = mpsc::unbounded_channel();
    for (position, (&key, mut target)) in keys.iter().zip(targets).enumerate() {
        let wanted = Wanted::all_into(target.as_ref());
        let mut search = Search::head(&step.view, info, Partition::of_key(info.bucket_id(), key));
        let is_small = target.as_ref().is_none_or(|target| target.len() <= CHUNK_BYTES) && check_key(key).is_ok();
        let node = search.next(&step.view).filter(|_| is_small).map(|member| step.view.node(member));
        let Some(link) = node.and_then(|node| node.open_stream_link()) else {
            singles.push(alone(position, target, bucket.clone()));
            tries.push(None);
            continue;
        };
        let (request, body) = Reader { bucket, info, key }.ask_current(&step.view, &wanted, &mut target);
        let waiting = link.start(request, body, step.deadline, Done::Among(position, answered.clone()));
        tries.push(Some((waiting, wanted, search, target)));
    }
    drop(answered);

    let mut results: Vec<Got> = keys.iter().map(|_| (None, Ok(None))).collect();
    loop {
        let (position, Outcome { body, answer }) = tokio::select! {
            biased;
            Some(answer) = answers.recv() => answer,
            Some((position, got)) = singles.next() => {
                results[position] = got;
                continue;
            }
            else => return results,
        };
        let (waiting, wanted, mut search, mut target) = tries[position].take().expect("each try ends once");
        waiting.answered();
        let reader = Reader { bucket, info, key: keys[position] };
        let is_final_miss = |search: &mut Search| {
            search.missed();
            search.next(&step.view).is_none()
        };
        match reader.take_current(&wanted, answer, body, &mut target) {
            Ok(Some((_, Some(span)))) => results[position] = (target, Ok(Some(span.bytes.len()))),
            Ok(None) if is_final_miss(&mut search) => results[position] = (target, Ok(None)),
            Ok(_) => singles.push(alone(position, target, bucket.clone())),
            Err(_) => singles.push(alone(position, target, bucket.with_timeout(step.deadline - Instant::now()))),
        }
    }
}
