//! OpenTelemetry traces of calls, which the nodes continue. Needs the `opentelemetry` feature.
//!
//! A program that has a tracer provider passes one of its tracers to [`trace_with`], and calls then join its current
//! context. Any other starts an [`Exporter`]. Until then, a call pays one atomic load for each span that it could have.

mod export;

use std::{fmt::Display, sync::OnceLock};

pub use export::Exporter;
use futures::{FutureExt as _, future::Either};
use headrace_proto::frame::TraceContext;
use opentelemetry::{
    Context, KeyValue, SpanId, TraceFlags, TraceId,
    context::FutureExt as _,
    global::BoxedTracer,
    trace::{SpanBuilder, SpanContext, SpanKind, Status, TraceContextExt, TraceState, Tracer},
};

static TRACING: OnceLock<Tracing> = OnceLock::new();

struct Tracing {
    tracer: BoxedTracer,
    /// Otherwise it only continues traces, and does not even ask the sampler about other work.
    starts_traces: bool,
}

/// Traces the calls of every client in this process. Only the first tracer counts.
pub fn trace_with(tracer: BoxedTracer) {
    let _ = TRACING.set(Tracing { tracer, starts_traces: true });
}

/// A span, or nothing at all if the work is not traced.
#[doc(hidden)]
pub struct Span(Option<Context>);

impl Span {
    /// Joins the current trace, or starts one.
    pub fn call(name: &'static str) -> Self {
        match TRACING.get() {
            Some(tracing) if tracing.starts_traces => tracing.span(name, SpanKind::Internal, Context::current()),
            _ => Self::step(name),
        }
    }

    /// Whether a [call](Self::call) that started now might be traced.
    pub fn is_wanted() -> bool {
        TRACING.get().is_some_and(|tracing| tracing.starts_traces) || Self::current().is_some()
    }

    /// Exists only within a sampled trace.
    pub fn step(name: &'static str) -> Self {
        Self::child(name, SpanKind::Internal)
    }

    /// A step that another process carries out.
    pub fn request(name: &'static str) -> Self {
        Self::child(name, SpanKind::Client)
    }

    /// The other side of a request. Without a `parent`, the sampler may start a trace here.
    pub fn serve(name: impl FnOnce() -> String, parent: Option<TraceContext>) -> Self {
        let Some(tracing) = TRACING.get().filter(|tracing| tracing.starts_traces || parent.is_some()) else {
            return Self(None);
        };
        let remote = |TraceContext { trace_id, span_id }| {
            let (trace_id, span_id) = (TraceId::from_bytes(trace_id), SpanId::from_bytes(span_id));
            let span = SpanContext::new(trace_id, span_id, TraceFlags::SAMPLED, true, TraceState::NONE);
            Context::new().with_remote_span_context(span)
        };
        tracing.span(name(), SpanKind::Server, parent.map(remote).unwrap_or_default())
    }

    fn child(name: &'static str, kind: SpanKind) -> Self {
        let sampled = TRACING.get().filter(|_| Self::current().is_some());
        sampled.map_or(Self(None), |tracing| tracing.span(name, kind, Context::current()))
    }

    /// What to tell the next process, if the current trace is sampled.
    pub fn current() -> Option<TraceContext> {
        TRACING.get()?;
        Context::map_current(sampled)
    }

    /// The same for this span.
    pub fn context(&self) -> Option<TraceContext> {
        self.0.as_ref().and_then(sampled)
    }

    #[must_use]
    pub fn with(self, key: &'static str, value: impl Display) -> Self {
        if let Some(span) = self.0.as_ref().map(Context::span).filter(|span| span.is_recording()) {
            span.set_attribute(KeyValue::new(key, value.to_string()));
        }
        self
    }

    /// Runs `work` within the span, which ends with it and records its error. Pass a large future pinned, to spare
    /// its copies.
    pub fn run<T, E: Display>(self, work: impl Future<Output = Result<T, E>>) -> impl Future<Output = Result<T, E>> {
        let finish = |result: &Result<T, E>| {
            Context::map_current(|context| {
                if let Err(error) = result {
                    context.span().set_status(Status::error(error.to_string()));
                }
                context.span().end();
            });
        };
        match self.0 {
            None => Either::Left(work),
            Some(context) => Either::Right(work.inspect(finish).with_context(context)),
        }
    }

    /// Keeps `work` in the current trace when it moves to another task.
    pub fn carry<T>(work: impl Future<Output = T>) -> impl Future<Output = T> {
        match TRACING.get() {
            None => Either::Left(work),
            Some(_) => Either::Right(work.with_current_context()),
        }
    }
}

impl Tracing {
    #[cold]
    fn span(&self, name: impl Into<std::borrow::Cow<'static, str>>, kind: SpanKind, parent: Context) -> Span {
        let span = self.tracer.build_with_context(SpanBuilder::from_name(name).with_kind(kind), &parent);
        Span(Some(parent.with_span(span)))
    }
}

fn sampled(context: &Context) -> Option<TraceContext> {
    let span = context.span();
    let span = Some(span.span_context()).filter(|span| span.is_sampled())?;
    Some(TraceContext { trace_id: span.trace_id().to_bytes(), span_id: span.span_id().to_bytes() })
}
