//! Stands in for the `telemetry` module in a build without the `opentelemetry` feature.

use headrace_proto::frame::TraceContext;

pub(crate) struct Span;

impl Span {
    pub fn is_wanted() -> bool {
        false
    }

    pub fn call(_: &str) -> Self {
        Self
    }

    pub fn request(_: &str) -> Self {
        Self
    }

    pub fn current() -> Option<TraceContext> {
        None
    }

    pub fn context(&self) -> Option<TraceContext> {
        None
    }

    pub fn with<T>(self, _: &str, _: T) -> Self {
        self
    }

    pub fn run<F>(self, work: F) -> F {
        work
    }

    pub fn carry<F>(work: F) -> F {
        work
    }
}
