//! `headrace._native`: the SDK's calls as objects that Python can wait for, start or cancel.
//!
//! The package's Python source turns them into the blocking and asyncio classes, files and adapters.

mod admin;
mod arguments;
mod bucket;
mod bytes;
mod call;
mod client;
mod dlpack;
mod engine;
mod export;
mod fork;
mod gpu;
mod loans;
mod registered;
mod results;
mod writer;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    const CHUNK_BYTES: usize = headrace::CHUNK_BYTES;

    #[pymodule_export]
    #[expect(non_upper_case_globals, reason = "Python's name")]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    use crate::{
        bucket::Bucket,
        bytes::Bytes,
        call::{Call, Completions},
        client::Client,
        dlpack::read_dlpack,
        export::prefer_huge_pages,
        gpu::GpuStream,
        results::Head,
        writer::Writer,
    };
}
