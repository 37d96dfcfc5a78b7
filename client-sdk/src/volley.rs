//! A batch of gets that share one future, because a future for each costs more than a small get. A key that needs more
//! than a head with its bytes, or that meets a failure, starts over as a single get.

use futures::{StreamExt, stream::FuturesUnordered};
use headrace_fabric::Scatter;
use headrace_proto::{CHUNK_BYTES, Partition, Result, check_key, grpc::BucketInfo};
use tokio::{sync::mpsc, time::Instant};

use crate::{
    Bucket,
    link::{Done, Outcome, Waiting},
    read::{Reader, Wanted, clip},
    route::{Locator, Step},
};

/// So many requests of a large batch leave at once, for the nodes to work on while the rest are made.
const HEAD_START: usize = 16;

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
    let (keys, view) = (&keys, &*step.view);
    let mut results: Vec<Got> = keys.iter().map(|_| (None, Ok(None))).collect();
    let mut tries: Vec<_> = keys.iter().map(|_| None).collect();
    // Declared after the tries, to be dropped before them.
    let (answered, mut answers) = mpsc::unbounded_channel();
    let mut singles = FuturesUnordered::new();

    let alone = |position: usize, target, bucket: Bucket| async move {
        (position, Box::pin(bucket.get_whole(keys[position], target)).await)
    };
    // Gives the target back unless a link to `member` is ready.
    let ask = |position: usize, member: Option<u16>, search, mut target: Option<Scatter>| {
        let Some(link) = member.and_then(|member| view.node(member).open_link()) else { return Err(target) };
        let Some(payload) = link.name_target(target.as_ref()) else { return Err(target) };
        let wanted = Wanted::all_into(target.as_ref());
        let (mut request, body) = Reader { bucket, info, key: keys[position] }.ask_current(view, &wanted, &mut target);
        request.payload = payload;
        let waiting = link.start(request, body, step.deadline, Done::Among(position, answered.clone()));
        Ok(Try { waiting, wanted, search, target })
    };

    for (position, (&key, target)) in keys.iter().zip(targets).enumerate() {
        if position == HEAD_START && keys.len() >= 2 * HEAD_START {
            tokio::task::yield_now().await;
        }
        let mut search = Locator::head(&view.map, info.policy(), Partition::of_key(info.bucket_id(), key));
        // A larger object's head is asked for again, which an origin would notice.
        let is_small = target.as_ref().map_or(!info.policy().has_origin(), |target| target.len() <= CHUNK_BYTES);
        let member = search.next(&view.map).filter(|_| is_small && check_key(key).is_ok());
        match ask(position, member, search, target) {
            Ok(started) => tries[position] = Some(started),
            Err(target) => singles.push(alone(position, target, bucket.clone())),
        }
    }
    let mut unanswered = keys.len() - singles.len();
    loop {
        let (position, Outcome { body, answer }) = tokio::select! {
            biased;
            Some(answer) = answers.recv(), if unanswered > 0 => answer,
            Some((position, got)) = singles.next() => {
                results[position] = got;
                continue;
            }
            else => return results,
        };
        let Try { waiting, wanted, mut search, mut target } = tries[position].take().expect("each try ends once");
        waiting.answered();
        match (Reader { bucket, info, key: keys[position] }).take_current(&wanted, answer, body, &mut target) {
            Ok(Some((_, Some(span)))) => results[position] = (target, Ok(Some(span.bytes.len()))),
            Ok(Some((head, None))) => match clip(&wanted, &head) {
                Ok(_) => singles.push(alone(position, target, bucket.clone())),
                Err(misfit) => results[position] = (target, Err(misfit)),
            },
            Ok(None) => {
                search.missed();
                match search.next(&view.map) {
                    None => results[position] = (target, Ok(None)),
                    member => match ask(position, member, search, target) {
                        Ok(started) => tries[position] = Some(started),
                        Err(target) => singles.push(alone(position, target, bucket.clone())),
                    },
                }
            }
            Err(_) => singles.push(alone(position, target, bucket.with_timeout(step.deadline - Instant::now()))),
        }
        unanswered -= usize::from(tries[position].is_none());
    }
}

/// A request that a link has been given.
struct Try {
    waiting: Waiting,
    wanted: Wanted,
    search: Locator,
    /// Empty while its memory is with the link.
    target: Option<Scatter>,
}
