//! A put whose bytes follow piece by piece.

use std::sync::Arc;

use headrace::{CHUNK_BYTES, Error, Memory, peer::drive_writer};
use pyo3::prelude::*;
use tokio::sync::{Mutex, oneshot};

use crate::{
    call::Call,
    client::Client,
    engine::Engine,
    fork::ProcessLocal,
    loans::Loans,
    results::{invalid, raise},
};

/// Dropping it abandons the put.
#[pyclass(module = "headrace._native", frozen)]
pub struct Writer {
    client: Py<Client>,
    open: ProcessLocal<Arc<Mutex<Option<Open>>>>,
}

struct Open {
    writer: headrace::Writer,
    driven: oneshot::Sender<()>,
}

impl Writer {
    pub fn new(client: Py<Client>, writer: headrace::Writer, driven: oneshot::Sender<()>) -> Self {
        Self { client, open: ProcessLocal::new(Arc::new(Mutex::new(Some(Open { writer, driven })))) }
    }

    /// Keeps chunks moving between the caller's writes, until the result is dropped.
    pub fn keep_driving(engine: &Engine) -> PyResult<oneshot::Sender<()>> {
        let (driven, dropped) = oneshot::channel();
        engine.in_background(drive_writer(dropped)).map_err(raise)?;
        Ok(driven)
    }

    fn shared(&self) -> PyResult<Arc<Mutex<Option<Open>>>> {
        self.open.get().cloned().ok_or_else(|| invalid("the parent process opened this file; open it after the fork"))
    }
}

#[pymethods]
impl Writer {
    /// Returns the length of `data`.
    fn write(&self, data: &Bound<'_, PyAny>) -> PyResult<Call> {
        let (open, (loans, data)) = (self.shared()?, Loans::source(data)?);
        let mut data = data.into_any();
        Ok(Call::new(self.client.get().engine()?, Some(loans), async move {
            let mut slot = open.lock().await;
            // Taken out, so that a write which fails or is cancelled half way abandons the put.
            let mut open = slot.take().ok_or_else(ended)?;
            let len = data.len();
            while !data.is_empty() {
                // The SDK would keep a whole chunk beyond this call. It copies anything smaller.
                open.writer.write(Memory::from(data.split_to(data.len().min(CHUNK_BYTES / 2)))).await?;
            }
            *slot = Some(open);
            Ok(len)
        }))
    }

    fn finish(&self) -> PyResult<Call> {
        let open = self.shared()?;
        Ok(Call::new(self.client.get().engine()?, None, async move {
            let Open { writer, driven } = open.lock().await.take().ok_or_else(ended)?;
            writer.finish().await.inspect(|_| _ = driven.send(()))
        }))
    }
}

fn ended() -> Error {
    Error::invalid("an earlier write failed or was interrupted, so nothing was stored; write the object again")
}
