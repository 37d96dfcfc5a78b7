//! The SDK's results and errors as Python sees them.

use headrace::Error;
use pyo3::{
    IntoPyObjectExt,
    prelude::*,
    types::{PyList, PyType},
};
use serde::Serialize;

use crate::arguments::Keys;

/// The exception of the class that `headrace._errors` has for `kind`.
pub fn exception(kind: &str, message: &str) -> PyErr {
    Python::attach(|py| {
        let made = py.import("headrace._errors").and_then(|errors| errors.call_method1("of_kind", (kind, message)));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

pub fn raise(error: Error) -> PyErr {
    exception(&format!("{:?}", error.kind()), error.message())
}

pub fn invalid(message: impl Into<String>) -> PyErr {
    raise(Error::invalid(message))
}

/// A list with a result for each key. If any key failed, the first such error is raised and carries the list.
pub struct Batch<T> {
    pub keys: Keys,
    pub results: Vec<headrace::Result<T>>,
}

impl<'py, T: IntoPyObject<'py>> IntoPyObject<'py> for Batch<T> {
    type Target = PyList;
    type Output = Bound<'py, PyList>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let (count, mut failures) = (self.results.len(), Vec::new());
        let items = self.results.into_iter().enumerate().map(|(position, result)| match result {
            Ok(value) => value.into_bound_py_any(py),
            Err(error) => {
                failures.push((position, error.clone()));
                raise(error).into_bound_py_any(py)
            }
        });
        let results = PyList::new(py, items.collect::<PyResult<Vec<_>>>()?)?;
        let Some((position, first)) = failures.first() else { return Ok(results) };
        let (key, failed) = (self.keys.list()[*position], failures.len());
        let key = &key[..key.floor_char_boundary(headrace::MAX_KEY_BYTES)];
        let error = raise(Error::new(first.kind(), format!("{failed} of {count} keys failed, first {key:?}: {first}")));
        error.value(py).setattr("results", results)?;
        Err(error)
    }
}

/// A record that becomes dictionaries and lists, with the field names of the protocol.
pub struct Plain<T>(pub T);

impl<'py, T: Serialize> IntoPyObject<'py> for Plain<T> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        py.import("json")?.call_method1("loads", (to_json(&self.0),))
    }
}

pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("the SDK's records are plain data")
}

pub fn from_json<T: serde::de::DeserializeOwned>(json: &str) -> PyResult<T> {
    serde_json::from_str(json).map_err(|error| invalid(format!("another version of headrace pickled this: {error}")))
}

/// What is known of one version of an object.
#[pyclass(module = "headrace", frozen, eq)]
#[derive(PartialEq)]
pub struct Head(pub headrace::Head);

#[pymethods]
impl Head {
    #[new]
    fn unpickle(state: &str) -> PyResult<Self> {
        from_json(state).map(Self)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (String,)) {
        (py.get_type::<Self>(), (to_json(&self.0),))
    }

    fn __repr__(&self) -> String {
        format!("Head(size={}, version='{}')", self.0.size, self.0.version)
    }

    #[getter]
    fn size(&self) -> u64 {
        self.0.size
    }

    /// Differs for each put. Versions have no order.
    #[getter]
    fn version(&self) -> String {
        self.0.version.to_string()
    }

    /// CRC-64/NVME of the whole object, or 0 in a read-through bucket.
    #[getter]
    fn checksum(&self) -> u64 {
        self.0.checksum
    }

    /// Unix time of the put, in seconds.
    #[getter]
    fn written(&self) -> f64 {
        self.0.written_ms as f64 / 1e3
    }

    /// Unix time from which the object is a miss, in seconds.
    #[getter]
    fn expires(&self) -> Option<f64> {
        (self.0.expires_ms != 0).then(|| self.0.expires_ms as f64 / 1e3)
    }

    #[getter]
    fn pinned(&self) -> bool {
        self.0.pinned
    }
}
