//! Sends traces and metrics over OTLP, as the standard `OTEL_*` variables say.

use std::{fmt::Display, path::PathBuf, time::Duration};

use bytes::Bytes;
use headrace_proto::{Error, Result};
use opentelemetry::{
    KeyValue,
    global::BoxedTracer,
    metrics::{Meter, MeterProvider},
    trace::TracerProvider,
};
use opentelemetry_http::{HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{MetricExporter, SpanExporter, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::{
    Resource,
    metrics::{Instrument, SdkMeterProvider, Stream},
    trace::SdkTracerProvider,
};
use rustls::ClientConfig;
use tokio::runtime::{Handle, Runtime};
use tonic::transport::ClientTlsConfig;

use super::{TRACING, Tracing};
use crate::{
    config::variable,
    tls::{Authorities, provider},
};

/// How long the end of a process may wait for a collector.
const FLUSH_WITHIN: Duration = Duration::from_secs(2);
const DEFAULT_TIMEOUT_MS: u64 = 10_000;
/// Room for each tier of the most buckets that a cluster can have.
const MAX_SERIES: usize = 4096;

/// Exports for as long as it lives, and sends what is left when it is dropped.
///
/// Nothing is exported, and no thread started, unless the variables name an endpoint or ask for the `otlp` exporter.
#[derive(Default)]
pub struct Exporter {
    traces: Option<SdkTracerProvider>,
    metrics: Option<SdkMeterProvider>,
    /// Its own, since the program's may be busy, or gone before the last spans have left.
    runtime: Option<Runtime>,
}

/// Builds either signal's exporter. Their builders share no trait.
macro_rules! exporter {
    ($kind:ty, $route:expr) => {
        match $route {
            Route::Grpc(tls) => <$kind>::builder().with_tonic().with_tls_config(*tls).build(),
            Route::Http(client) => <$kind>::builder().with_http().with_http_client(client).build(),
        }
        .map_err(unusable)?
    };
}

impl Exporter {
    /// Traces every call, or those that `OTEL_TRACES_SAMPLER` picks. `OTEL_SERVICE_NAME` overrides `service`.
    pub fn for_client(service: &'static str) -> Result<Self> {
        let mut exporter = Self::default();
        exporter.export_traces(resource(service, None), true).map(|()| exporter)
    }

    /// Continues the traces of clients. It starts its own only if `OTEL_TRACES_SAMPLER` is set, because the standard
    /// default would trace every request.
    #[doc(hidden)]
    pub fn for_node(instance: String) -> Result<(Self, Option<Meter>)> {
        let (mut exporter, resource) = (Self::default(), resource("headrace-node", Some(instance)));
        exporter.export_traces(resource.clone(), variable::<String>("OTEL_TRACES_SAMPLER")?.is_some())?;
        if let Some((route, runtime)) = exporter.route("METRICS")? {
            let _entered = runtime.enter();
            let roomy = |_: &Instrument| Stream::builder().with_cardinality_limit(MAX_SERIES).build().ok();
            let provider = SdkMeterProvider::builder().with_periodic_exporter(exporter!(MetricExporter, route));
            exporter.metrics = Some(provider.with_resource(resource).with_view(roomy).build());
        }
        let meter = exporter.metrics.as_ref().map(|provider| provider.meter("headrace"));
        Ok((exporter, meter))
    }

    fn export_traces(&mut self, resource: Resource, starts_traces: bool) -> Result<()> {
        let Some((route, runtime)) = self.route("TRACES")? else { return Ok(()) };
        let _entered = runtime.enter();
        let provider = SdkTracerProvider::builder().with_batch_exporter(exporter!(SpanExporter, route));
        let tracer = self.traces.insert(provider.with_resource(resource).build()).tracer("headrace");
        let _ = TRACING.set(Tracing { tracer: BoxedTracer::new(Box::new(tracer)), starts_traces });
        Ok(())
    }

    /// How `signal` reaches its collector, if it is to be exported.
    fn route(&mut self, signal: &str) -> Result<Option<(Route, Handle)>> {
        let lower_case = |name: &str| Ok::<_, Error>(variable::<String>(name)?.map(|value| value.to_lowercase()));
        let setting = |name| match variable::<String>(&format!("OTEL_EXPORTER_OTLP_{signal}_{name}"))? {
            None => variable(&format!("OTEL_EXPORTER_OTLP_{name}")),
            own => Ok(own),
        };
        let is_wanted = match lower_case(&format!("OTEL_{signal}_EXPORTER"))? {
            Some(exporters) => exporters.split(',').any(|exporter| exporter.trim() == "otlp"),
            None => setting("ENDPOINT")?.is_some(),
        };
        if !is_wanted || lower_case("OTEL_SDK_DISABLED")?.as_deref() == Some("true") {
            return Ok(None);
        }
        let runtime = match self.runtime.take() {
            Some(runtime) => runtime,
            None => tokio::runtime::Builder::new_multi_thread()
                .worker_threads(1)
                .thread_name("otlp")
                .enable_all()
                .build()?,
        };
        let runtime = self.runtime.insert(runtime).handle().clone();
        let roots = Authorities::load(setting("CERTIFICATE")?.map(PathBuf::from).as_deref())?.roots;
        let route = match setting("PROTOCOL")?.map(|protocol| protocol.to_lowercase()).as_deref() {
            Some("grpc") => Route::Grpc(ClientTlsConfig::new().trust_anchors(roots.roots).into()),
            Some("http/protobuf") | None => {
                let tls = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
                let tls = tls.map_err(unusable)?.with_root_certificates(roots).with_no_client_auth();
                let timeout_ms = setting("TIMEOUT")?.and_then(|text| text.parse().ok()).unwrap_or(DEFAULT_TIMEOUT_MS);
                let client = reqwest::Client::builder().tls_backend_preconfigured(tls);
                let client = client.timeout(Duration::from_millis(timeout_ms)).build().map_err(unusable)?;
                Route::Http(Http { client, runtime: runtime.clone() })
            }
            Some(other) => return Err(unusable(format!("the protocol is {other:?}; use http/protobuf or grpc"))),
        };
        Ok(Some((route, runtime)))
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        // A failure has been logged, and must not fail the program.
        let _ = self.traces.take().map(|provider| provider.shutdown_with_timeout(FLUSH_WITHIN));
        let _ = self.metrics.take().map(|provider| provider.shutdown_with_timeout(FLUSH_WITHIN));
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

fn resource(service: &'static str, instance: Option<String>) -> Resource {
    let from_variables = Resource::builder().build();
    let is_placeholder = |value: &opentelemetry::Value| value.as_str().starts_with("unknown_service");
    let given = from_variables.iter().filter(|(_, value)| !is_placeholder(value));
    Resource::builder_empty()
        .with_service_name(service)
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
        .with_attributes(instance.map(|instance| KeyValue::new("service.instance.id", instance)))
        .with_attributes(given.map(|(key, value)| KeyValue::new(key.clone(), value.clone())))
        .build()
}

fn unusable(why: impl Display) -> Error {
    Error::invalid(format!("cannot export with these OTEL_EXPORTER_OTLP_* settings: {why}"))
}

enum Route {
    Grpc(Box<ClientTlsConfig>),
    Http(Http),
}

/// The exporters call this from threads without a runtime.
#[derive(Debug)]
struct Http {
    client: reqwest::Client,
    runtime: Handle,
}

#[tonic::async_trait]
impl HttpClient for Http {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let client = self.client.clone();
        let send = async move {
            let mut reply = client.execute(request.try_into()?).await?;
            let mut response = Response::new(Bytes::new());
            (*response.status_mut(), *response.headers_mut()) = (reply.status(), std::mem::take(reply.headers_mut()));
            *response.body_mut() = reply.bytes().await?;
            Ok::<_, HttpError>(response)
        };
        self.runtime.spawn(send).await?
    }
}
