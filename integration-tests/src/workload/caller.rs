//! One task that makes random calls, one after the other.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use headrace::{Bucket, PutOptions, Source};
use tokio::time::{sleep, timeout};

use super::{Mix, recorder::Recorder};
use crate::{Content, KIB, PATIENCE};

const LARGEST_BATCH: usize = 6;
/// Above the least that a node on this host writes straight into a buffer.
const LONGEST_RANGE: usize = 300 * KIB;

pub struct Caller {
    pub mix: Mix,
    pub bucket: Bucket,
    pub recorder: Arc<Recorder>,
    pub random: fastrand::Rng,
}

impl Caller {
    pub async fn call_until(mut self, stop: Arc<AtomicBool>) {
        while !stop.load(SeqCst) {
            timeout(PATIENCE, self.call()).await.expect("a call ends by its deadline");
            sleep(self.mix.longest_pause.mul_f64(self.random.f64())).await;
        }
    }

    async fn call(&mut self) {
        let Self { mix, bucket, recorder, random } = self;
        let keys: Vec<_> = (0..random.usize(1..=LARGEST_BATCH)).map(|_| random.usize(..mix.keys)).collect();
        let names: Vec<_> = keys.iter().map(usize::to_string).collect();
        let (key, name, start) = (keys[0], &names[0], recorder.tick());
        // Drawn like a length, so that it often lies within the object.
        let offset = (mix.len)(random) / random.usize(1..4);
        let range = offset..offset + random.usize(1..LONGEST_RANGE);
        match random.u8(..32) {
            0..5 if key.is_multiple_of(2) => recorder.wrote(key, start, None, bucket.delete(name).await),
            0..11 => {
                let content = recorder.new_content(key, (mix.len)(random));
                recorder.wrote(key, start, Some(content), bucket.put(name, source(bucket, content)).await);
            }
            11 => {
                let contents: Vec<_> = keys.iter().map(|&key| recorder.new_content(key, (mix.len)(random))).collect();
                let items =
                    names.iter().zip(&contents).map(|(name, content)| (name, source(bucket, *content))).collect();
                let results = bucket.put_many(items, PutOptions::default()).await;
                for ((key, content), result) in keys.into_iter().zip(contents).zip(results) {
                    recorder.wrote(key, start, Some(content), result);
                }
            }
            12 => {
                for (key, result) in keys.into_iter().zip(bucket.get_many(&names).await) {
                    recorder.got(key, start, 0..usize::MAX, result);
                }
            }
            13 => {
                for (key, result) in keys.into_iter().zip(bucket.stat_many(&names).await) {
                    recorder.looked_up(key, start, result);
                }
            }
            14..18 => {
                let result = bucket.get_range(name, range.start as u64..range.end as u64).await;
                recorder.got(key, start, range, result);
            }
            18..20 => {
                let buffer = bucket.client().allocate(range.len()).expect("memory for a range");
                let (buffer, result) = bucket.get_range_into(name, offset as u64, buffer).await;
                recorder.got(key, start, range, result.map(|len| len.map(|len| &buffer[..len])));
            }
            _ => _ = recorder.got(key, start, 0..usize::MAX, bucket.get(name).await),
        }
    }
}

/// Large objects come from the client's own memory, and small ones from the heap.
fn source(bucket: &Bucket, content: Content) -> Source {
    if content.len <= LONGEST_RANGE {
        return content.bytes().into();
    }
    let mut buffer = bucket.client().allocate(content.len).expect("memory for an object");
    content.fill(&mut buffer);
    buffer.into()
}
