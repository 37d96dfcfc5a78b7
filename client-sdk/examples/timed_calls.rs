//! Repeats one blocking call and prints its GiB/s. The Python benchmark measures itself against this.
//!
//! `timed_calls get|get-into|put BUCKET SIZE BATCH OBJECTS SECONDS` goes through the keys `SIZE/0`, `SIZE/1`, ...

use std::{error::Error, time::Instant};

use headrace::{PutOptions, blocking::Client};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [call, bucket, size, batch, objects, seconds] = &arguments[..] else {
        return Err("usage: timed_calls get|get-into|put BUCKET SIZE BATCH OBJECTS SECONDS".into());
    };
    let (size, batch, seconds): (usize, usize, f64) = (size.parse()?, batch.parse()?, seconds.parse()?);
    let keys: Vec<_> = (0..objects.parse()?).map(|number: usize| format!("{size}/{number}")).collect();
    let client = Client::from_env()?;
    let (bucket, mut memory) = (client.bucket(bucket), client.allocate(size * batch)?);
    fastrand::fill(&mut memory);
    let mut buffers: Vec<_> = (0..batch).map(|_| memory.split_to(size)).collect();

    let mut run = |keys: &[String]| -> headrace::Result<bool> {
        let mut all_there = true;
        match (call.as_str(), keys) {
            ("get", [key]) => all_there = bucket.get(key)?.is_some(),
            ("get", _) => {
                for found in bucket.get_many(keys) {
                    all_there &= found?.is_some();
                }
            }
            ("get-into", [key]) => {
                let (buffer, found) = bucket.get_into(key, buffers.remove(0));
                buffers.push(buffer);
                all_there = found?.is_some();
            }
            ("get-into", _) => {
                for (buffer, found) in bucket.get_many_into(keys.iter().zip(buffers.drain(..)).collect()) {
                    buffers.push(buffer);
                    all_there &= found?.is_some();
                }
            }
            ("put", _) => {
                let items = keys.iter().zip(buffers.drain(..)).collect();
                for (buffer, stored) in bucket.put_many_from(items, PutOptions::default()) {
                    buffers.push(buffer);
                    all_there &= stored?;
                }
            }
            _ => return Err(headrace::Error::invalid("the call must be get, get-into or put")),
        }
        Ok(all_there)
    };

    let (mut batches, mut rate) = (keys.chunks(batch).cycle(), 0.0);
    // The first stretch connects and warms up.
    for stretch in [seconds / 4.0, seconds] {
        let (started, mut calls) = (Instant::now(), 0);
        while started.elapsed().as_secs_f64() < stretch {
            if !run(batches.next().ok_or("there are no objects")?)? {
                return Err("an object is missing".into());
            }
            calls += 1;
        }
        rate = (calls * batch * size) as f64 / f64::from(1 << 30) / started.elapsed().as_secs_f64();
    }
    println!("{rate}");
    Ok(())
}
