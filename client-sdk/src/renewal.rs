//! A server's certificate, replaced when its files change. Nodes and the gateway use it.

use std::{fmt::Display, io, path::PathBuf, sync::Arc, time::Duration};

use arc_swap::ArcSwap;

const CHECK_EVERY: Duration = Duration::from_secs(1);

/// Holds `first`, and from then on whatever `load` makes of `files` after they have changed. `report` gets each
/// renewal as `Ok` and each new reason against one as `Err`, as a line for the log.
pub fn follow<T: Send + Sync + 'static, E: Display>(
    first: T,
    files: Vec<PathBuf>,
    load: impl Fn() -> Result<T, E> + Send + 'static,
    report: impl Fn(Result<&str, &str>) + Send + 'static,
) -> io::Result<Arc<ArcSwap<T>>> {
    let current = Arc::new(ArcSwap::from_pointee(first));
    let target = Arc::downgrade(&current);
    let check = move || {
        let (mut in_use, mut complaint) = (None, None);
        while let Some(target) = target.upgrade() {
            // Contents, since times and inodes say little across the links that Kubernetes swaps.
            let found = Some(files.iter().map(|file| std::fs::read(file).ok()).collect::<Vec<_>>());
            let problem = match (found != in_use).then(&load) {
                Some(Ok(renewed)) => {
                    target.store(Arc::new(renewed));
                    if std::mem::replace(&mut in_use, found).is_some() {
                        report(Ok("reloaded the certificate"));
                    }
                    None
                }
                Some(Err(error)) => Some(format!("keeping the previous certificate, because {error:#}")),
                None => None,
            };
            if let Some(problem) = problem.as_ref().filter(|_| problem != complaint) {
                report(Err(problem));
            }
            complaint = problem;
            std::thread::sleep(CHECK_EVERY);
        }
    };
    // A thread, since a mounted secret may block its reader.
    std::thread::Builder::new().name("certificates".into()).spawn(check).map(|_| current)
}
