//! Arguments as Python programs write them.

use std::{ops, time::Duration};

use headrace::Place;
use pyo3::{
    exceptions::PyTypeError,
    prelude::*,
    types::{PyBytes, PyString},
};

use crate::results::{invalid, raise};

/// A batch's keys, in two allocations however many there are.
#[derive(Default)]
pub struct Keys {
    text: String,
    ranges: Vec<ops::Range<usize>>,
}

impl Keys {
    pub fn push(&mut self, key: &Bound<'_, PyAny>) -> PyResult<()> {
        let Ok(key) = key.cast::<PyString>() else {
            return Err(PyTypeError::new_err(format!("a key must be str, not {}", key.get_type().name()?)));
        };
        let start = self.text.len();
        self.text.push_str(key.to_str()?);
        self.ranges.push(start..self.text.len());
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.ranges.len()
    }

    pub fn list(&self) -> Vec<&str> {
        self.ranges.iter().map(|range| &self.text[range.clone()]).collect()
    }

    pub fn with<T>(&self, items: Vec<T>) -> Vec<(&str, T)> {
        self.list().into_iter().zip(items).collect()
    }
}

impl FromPyObject<'_, '_> for Keys {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if object.is_instance_of::<PyString>() || object.is_instance_of::<PyBytes>() {
            return Err(PyTypeError::new_err("expected a list of keys, not one key"));
        }
        let mut keys = Self::default();
        object.try_iter()?.try_for_each(|key| keys.push(&key?))?;
        Ok(keys)
    }
}

/// A span of time: seconds, a `timedelta`, or text such as "24h".
pub struct Time(pub Duration);

impl Time {
    /// Rounded up, because 0 means none.
    pub fn millis(self) -> u64 {
        self.0.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
    }
}

impl FromPyObject<'_, '_> for Time {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let duration = if let Ok(text) = object.extract::<&str>() {
            headrace::parse_duration(text).ok()
        } else {
            let seconds = object.call_method0("total_seconds").unwrap_or_else(|_| object.to_owned());
            Duration::try_from_secs_f64(seconds.extract()?).ok()
        };
        match duration {
            Some(duration) => Ok(Self(duration)),
            None => Err(invalid(format!(
                "{} is not a time; give seconds, a timedelta or text such as '24h'",
                object.repr()?
            ))),
        }
    }
}

/// An offset or a number of bytes: an integer, or text such as "10GiB".
#[derive(Clone, Copy)]
pub struct Size(pub u64);

impl FromPyObject<'_, '_> for Size {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let size = match object.extract::<u64>() {
            Ok(size) => Some(size),
            Err(_) if object.is_instance_of::<PyString>() => headrace::parse_size(object.extract()?).ok(),
            Err(error) if error.is_instance_of::<PyTypeError>(object.py()) => return Err(error),
            Err(_) => None,
        };
        match size {
            Some(size) => Ok(Self(size)),
            None => Err(invalid(format!(
                "{} is not an offset or size; give an integer from 0 on, or text such as '10GiB'",
                object.repr()?
            ))),
        }
    }
}

/// A buffer and where its bytes lie: (offset, buffer), or (offset, buffer, width, stride).
pub struct Range<'py> {
    pub place: Place,
    pub buffer: Bound<'py, PyAny>,
}

impl<'py> FromPyObject<'_, 'py> for Range<'py> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let size = |value: &Bound<'_, PyAny>| value.extract::<Size>().map(|size| size.0);
        let fields: Vec<Bound<'py, PyAny>> = object.extract().unwrap_or_default();
        let place = match &fields[..] {
            [offset, _] => size(offset)?.into(),
            [offset, _, width, stride] => Place::strided(size(offset)?, size(width)?, size(stride)?).map_err(raise)?,
            _ => {
                return Err(PyTypeError::new_err(
                    "a range must be (offset, buffer) or (offset, buffer, width, stride)",
                ));
            }
        };
        Ok(Self { place, buffer: fields[1].clone() })
    }
}
