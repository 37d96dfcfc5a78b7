//! The threads on which file origins are read. A dead mount never gives one back.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use headrace_proto::Result;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::node::stopping;

/// Half of Tokio's threads for blocking calls, which the index and DNS need too.
const FOR_ALL: usize = 256;
const FOR_ONE: usize = FOR_ALL / 4;

/// Makes calls into the origin in `folder`. Each keeps its place until it ends, even if its caller has given up.
pub async fn off_runtime<T: Send + 'static>(
    folder: &Path,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    static PLACES: Semaphore = Semaphore::const_new(FOR_ALL);
    let places = (places_of(folder).acquire_owned().await, PLACES.acquire().await);
    let work = move || {
        let _held = places;
        work()
    };
    tokio::task::spawn_blocking(work).await.map_err(|_| stopping())?
}

/// Kept by folder, because an origin whose mount is dead cannot even be opened.
fn places_of(folder: &Path) -> Arc<Semaphore> {
    static IN_USE: Mutex<BTreeMap<PathBuf, Arc<Semaphore>>> = Mutex::new(BTreeMap::new());
    let mut in_use = IN_USE.lock();
    in_use.retain(|_, places| Arc::strong_count(places) > 1);
    in_use.entry(folder.into()).or_insert_with(|| Semaphore::new(FOR_ONE).into()).clone()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::FutureExt;
    use tokio::{
        task::{spawn_blocking, unconstrained},
        time::timeout,
    };

    use super::*;

    #[tokio::test]
    async fn dead_mounts_leave_threads_for_other_origins_and_the_rest_of_the_node() {
        let mount = Arc::new(tokio::sync::RwLock::new(()));
        let _dead = mount.write().await;
        let call_into = |folder: usize| {
            let mount = mount.clone();
            let read = move || {
                let _answer = mount.blocking_read();
                Ok(())
            };
            assert!(unconstrained(off_runtime(folder.to_string().as_ref(), read)).now_or_never().is_none());
        };
        (0..1000).for_each(|_| call_into(0));
        assert!(timeout(Duration::from_secs(60), off_runtime("alive".as_ref(), || Ok(()))).await.is_ok());
        (0..1000).for_each(call_into);
        assert!(timeout(Duration::from_secs(60), spawn_blocking(|| ())).await.is_ok());
    }
}
