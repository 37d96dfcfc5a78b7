//! Heads over gRPC, many keys to a call, with a result for each.

use std::{collections::HashMap, convert::Infallible};

use futures::{FutureExt, StreamExt, future::join_all, stream};
use headrace_proto::{
    Error, Head, Partition, Result, check_key,
    grpc::{BucketInfo, LookupRequest, MAX_LOOKUP_KEYS, cache_client::CacheClient},
};

use crate::{
    Bucket,
    route::{Failure, Locator, Step, is_passing},
};

/// How many steps run at once, each with as many keys as one call takes.
const STEPS_IN_FLIGHT: usize = 16;

type Found = Result<Option<Head>>;

pub(crate) async fn lookup(bucket: &Bucket, info: &BucketInfo, keys: &[&str]) -> Vec<Found> {
    let steps: Vec<_> = keys.chunks(MAX_LOOKUP_KEYS).map(|keys| lookup_in_one_step(bucket, info, keys)).collect();
    let all = stream::iter(steps).buffered(STEPS_IN_FLIGHT).concat().map(Ok::<_, Infallible>);
    let Ok(found) = bucket.span("lookup").run(all).await;
    found
}

async fn lookup_in_one_step(bucket: &Bucket, info: &BucketInfo, keys: &[&str]) -> Vec<Found> {
    let mut step = match bucket.step().await {
        Ok(step) => step,
        Err(error) => return vec![Err(error); keys.len()],
    };
    let mut results: Vec<Found> = keys.iter().map(|key| check_key(key).map(|()| None)).collect();
    let mut open: Vec<usize> = (0..keys.len()).filter(|&at| results[at].is_ok()).collect();
    loop {
        let failures = pass(&step, info, keys, &open, &mut results).await;
        open = failures.iter().map(|(at, _)| *at).collect();
        let Some(failure) = Failure::most_hopeful(failures.into_iter().map(|(_, failure)| failure)) else {
            return results;
        };
        if step.again(failure).await.is_err() {
            return results;
        }
    }
}

/// Searches once for each key in `open`, and returns those that may do better next time.
async fn pass(
    step: &Step<'_>,
    info: &BucketInfo,
    keys: &[&str],
    open: &[usize],
    results: &mut [Found],
) -> Vec<(usize, Failure)> {
    let view = &step.view;
    let search =
        |&at: &usize| (at, Locator::head(&view.map, info.policy(), Partition::of_key(info.bucket_id(), keys[at])));
    let mut searches: Vec<_> = open.iter().map(search).collect();
    let mut failures = Vec::new();
    while !searches.is_empty() {
        let mut by_member: HashMap<u16, Vec<(usize, Locator)>> = HashMap::new();
        for (at, mut search) in searches.drain(..) {
            match search.next(&view.map) {
                Some(member) => by_member.entry(member).or_default().push((at, search)),
                None => {
                    results[at] = search.verdict(&view.map).into_result().map(|()| None).map_err(|failure| {
                        if !is_passing(&failure.error) {
                            return failure.error;
                        }
                        failures.push((at, failure.clone()));
                        Error::unavailable(failure.error.message())
                    });
                }
            }
        }
        let calls = by_member.into_iter().map(|(member, group)| async move {
            let keys = group.iter().map(|(at, _)| keys[*at].to_owned()).collect();
            let request = LookupRequest { epoch: view.map.epoch, bucket: info.id, keys };
            let node = view.node(member);
            let reply =
                node.ask(step.deadline, |channel| async { CacheClient::new(channel).lookup(request).await }).await;
            (node, group, reply)
        });
        for (node, group, reply) in join_all(calls).await {
            let found: Vec<Found> = match reply {
                Ok(reply) if reply.results.len() == group.len() => reply.results.into_iter().map(Into::into).collect(),
                Ok(_) => vec![Err(Error::internal("a lookup's reply has the wrong number of results")); group.len()],
                Err(error) => vec![Err(error); group.len()],
            };
            for ((at, mut search), found) in group.into_iter().zip(found) {
                match found {
                    Ok(Some(_)) => {
                        results[at] = found;
                        continue;
                    }
                    Ok(None) => search.missed(),
                    Err(error) => search.failed(Failure::at(node, error)),
                }
                searches.push((at, search));
            }
        }
    }
    failures
}
