//! The client: its settings, its engine in this process, and its registered memory.

use std::{
    collections::HashMap,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard},
};

use headrace::Config;
use pyo3::{
    exceptions::PyMemoryError,
    prelude::*,
    types::{PyMemoryView, PyType},
};

use crate::{
    arguments::{Size, Time},
    engine::Engine,
    export::Export,
    fork::ProcessLocal,
    registered::Memory,
    results::{exception, from_json, raise, to_json},
};

#[pyclass(module = "headrace._native", frozen)]
pub struct Client {
    config: Config,
    /// Libraries write pickles to disk, so a token from the environment stays out of them.
    is_token_given: bool,
    /// `None` once closed. Only locked with the GIL, so never while another thread forks.
    open: Mutex<Option<Open>>,
}

struct Open {
    engine: ProcessLocal<Arc<Engine>>,
    registered: HashMap<Range<usize>, Memory>,
}

impl Client {
    /// This process's engine. A forked child gets a new one.
    pub fn engine(&self) -> PyResult<Arc<Engine>> {
        let engine = self.lock().as_mut().map(|open| {
            if open.engine.get().is_none() {
                open.engine = ProcessLocal::new(Arc::new(Engine::new(self.config.clone())?));
            }
            Ok(open.engine.inherited().clone())
        });
        engine.ok_or_else(|| exception("Closed", "the client is closed; make a new one"))?.map_err(raise)
    }

    /// `token` is the one that the caller gave, if any.
    fn with_config(mut config: Config, token: Option<String>) -> PyResult<Self> {
        let is_token_given = token.is_some();
        config.token = if is_token_given { token } else { Config::from_env().map_err(raise)?.token };
        let engine = ProcessLocal::new(Arc::new(Engine::new(config).map_err(raise)?));
        // Other processes get the settings as the SDK has resolved them.
        let config = engine.inherited().client.config().clone();
        Ok(Self { config, is_token_given, open: Mutex::new(Some(Open { engine, registered: HashMap::new() })) })
    }

    /// No Python code may run under this lock, and releasing memory can run some.
    fn lock(&self) -> MutexGuard<'_, Option<Open>> {
        self.open.lock().expect("no holder panics")
    }
}

#[pymethods]
impl Client {
    #[new]
    #[expect(clippy::too_many_arguments, reason = "Python names the argument that has the wrong type")]
    fn new(
        endpoint: Option<String>,
        token: Option<String>,
        transport: Option<String>,
        timeout: Option<Time>,
        flows: Option<usize>,
        zone: Option<String>,
        tls_ca: Option<PathBuf>,
        tls_name: Option<String>,
    ) -> PyResult<Self> {
        let mut config = Config::from_env().map_err(raise)?;
        config.endpoint = endpoint.unwrap_or(config.endpoint);
        config.transport = transport.map_or(Ok(config.transport), |name| name.parse()).map_err(raise)?;
        config.timeout = timeout.map_or(config.timeout, |timeout| timeout.0);
        config.flows = flows.unwrap_or(config.flows);
        config.zone = zone.or(config.zone);
        config.tls_ca = tls_ca.or(config.tls_ca);
        config.tls_name = tls_name.or(config.tls_name);
        Self::with_config(config, token)
    }

    #[classmethod]
    fn unpickle(_class: &Bound<'_, PyType>, state: &str) -> PyResult<Self> {
        let mut config: Config = from_json(state)?;
        let token = config.token.take();
        Self::with_config(config, token)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, (String,))> {
        let mut config = self.config.clone();
        config.token.take_if(|_| !self.is_token_given);
        Ok((py.get_type::<Self>().getattr("unpickle")?, (to_json(&config),)))
    }

    #[getter]
    fn endpoint(&self) -> &str {
        &self.config.endpoint
    }

    #[getter]
    fn tls_ca(&self) -> Option<&Path> {
        self.config.tls_ca.as_deref()
    }

    fn close(&self, py: Python<'_>) {
        let open = self.lock().take();
        if let Some(Open { engine, registered }) = open {
            py.detach(|| drop(engine));
            drop(registered);
        }
    }

    fn allocate<'py>(&self, py: Python<'py>, size: Size) -> PyResult<Bound<'py, PyMemoryView>> {
        let engine = self.engine()?;
        let buffer = py.detach(|| engine.client.allocate(size.0 as usize));
        Memory::new(buffer.map_err(|error| PyMemoryError::new_err(error.to_string()))?).into_view(py)
    }

    fn register(&self, buffer: &Bound<'_, PyAny>) -> PyResult<()> {
        let memory = Memory::foreign(buffer.py(), &self.engine()?.client, Export::writable(buffer)?)?;
        if let (Some(memory), Some(open)) = (memory, self.lock().as_mut()) {
            open.registered.insert(memory.addresses(), memory);
        }
        Ok(())
    }

    fn unregister(&self, buffer: &Bound<'_, PyAny>) -> PyResult<bool> {
        let addresses = Export::readable(buffer)?.addresses();
        let memory = self.lock().as_mut().and_then(|open| open.registered.remove(&addresses));
        Ok(memory.is_some())
    }
}
