//! Metrics, probes, traces and logs, as real collectors get them.

use std::{collections::HashSet, convert::Infallible, sync::Arc};

use bytes::Bytes;
use headrace::{BucketInfo, Client, Transport};
use headrace_integration_tests::{
    Certificate, Content, Etcd, KIB, MIB, Node, NodeSpec, Ports, Process, TOKEN, assert_mentions, command,
    create_bucket, create_bucket_with, eventually, http_get,
};
use http_body_util::{BodyExt, Full};
use hyper::{HeaderMap, Request, Response, body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use opentelemetry_proto::tonic::{
    collector::{metrics::v1::ExportMetricsServiceRequest, trace::v1::ExportTraceServiceRequest},
    metrics::v1::{Metric, metric::Data, number_data_point::Value},
    trace::v1::Span,
};
use parking_lot::Mutex;
use prost::Message;
use tokio::net::TcpListener;

use crate::{KEPT, stock};

/// Waits until the node shows each of these lines.
async fn expect_metrics(node: &Node, lines: &[impl AsRef<str>]) {
    for line in lines {
        let line = format!("\nheadrace_{}\n", line.as_ref());
        eventually(&line, async || http_get(&node.address(2), "/metrics").await.1.contains(&line)).await;
    }
}

/// A node with the bucket `lake`, whose origin holds `far`.
async fn with_origin(spec: NodeSpec) -> (Node, tempfile::TempDir) {
    let origin = tempfile::tempdir().unwrap();
    std::fs::write(origin.path().join("far"), KEPT.bytes()).unwrap();
    let node = spec.flag("--origin-root", origin.path().display()).start();
    let url = Some(format!("file://{}", origin.path().display()));
    create_bucket_with(&node.client(), BucketInfo { name: "lake".into(), origin: url, ..Default::default() }).await;
    (node, origin)
}

#[tokio::test]
async fn metrics_count_exactly_what_happened() {
    let (node, _origin) = with_origin(Node::spec().tls(&Certificate::authority().issue(&["cache.test"], 1))).await;
    let bucket = stock(&node).await;
    for _ in 0..3 {
        KEPT.expect_at(&bucket, "kept").await;
    }
    assert_eq!(bucket.get("absent").await, Ok(None));
    assert_eq!(bucket.exists_many(&["kept", "absent"]).await, [Ok(true), Ok(false)]);
    KEPT.expect_at(&node.client().bucket("lake"), "far").await;
    node.client().bucket("lake").delete("far").await.unwrap_err();
    let mut config = node.config();
    config.transport = Transport::Local;
    Content::new(1, KIB).put(&Client::new(config).unwrap().bucket("stock"), "near").await;
    node.cli().run(&["bucket", "ls", "--token", "wrong"]).exited(2);

    let (status, len) = (node.status().await, KEPT.len);
    let drive = &status.drives[0];
    assert!(status.memory_hits > 0 && drive.reads > 0);
    let lines = [
        r#"bucket_lookups_total{bucket="stock",result="hit"} 4"#.into(),
        r#"bucket_lookups_total{bucket="stock",result="miss"} 2"#.into(),
        format!(r#"bucket_reads_total{{bucket="stock",tier="memory"}} {}"#, status.memory_hits),
        format!(r#"bucket_reads_total{{bucket="stock",tier="drive"}} {}"#, 3 - status.memory_hits),
        format!(r#"bucket_read_bytes_total{{bucket="lake",tier="origin"}} {len}"#),
        r#"bucket_objects{bucket="stock"} 2"#.into(),
        format!(r#"transport_bytes_total{{transport="tls",direction="sent"}} {}"#, 4 * len),
        format!(r#"transport_bytes_total{{transport="tls",direction="received"}} {len}"#),
        format!(r#"transport_bytes_total{{transport="local",direction="received"}} {KIB}"#),
        format!(r#"drive_bytes_total{{drive="{}",direction="read"}} {}"#, drive.path, drive.read_bytes),
        format!(r#"drive_operations_total{{drive="{}",direction="write"}} {}"#, drive.path, drive.writes),
        r#"requests_total{operation="get"} 5"#.into(),
        r#"refusals_total{reason="token"} 1"#.into(),
        format!("certificate_expiry_time_seconds {}", status.certificate_expires_ms() / 1000),
        "transport_fallbacks_total 0".into(),
    ];
    expect_metrics(&node, &lines).await;

    let (_, text) = http_get(&node.address(2), "/metrics").await;
    let manual = include_str!("../../../docs/telemetry.md");
    for name in text.lines().filter_map(|line| line.strip_prefix("# TYPE headrace_")?.split(' ').next()) {
        assert!(manual.contains(&format!("`{name}`")), "docs/telemetry.md lacks {name}");
    }
    node.client().remove_bucket("stock").await.unwrap();
    eventually("a removed bucket's series go", async || {
        !http_get(&node.address(2), "/metrics").await.1.contains("stock")
    })
    .await;
}

#[tokio::test]
async fn a_real_prometheus_scrapes_every_node() {
    let (etcd, odd_name) = (Etcd::start(), r#"a "node" \ {x}"#);
    let nodes = [odd_name, "plain"].map(|name| Node::spec().etcd(&etcd).flag("--name", name).start());
    Content::new(1, MIB).put(&create_bucket(&nodes[0].client(), "stock").await, "one").await;

    let (folder, ports) = (tempfile::tempdir().unwrap(), Ports::reserve());
    let targets = nodes.each_ref().map(|node| node.address(2));
    let job =
        serde_json::json!({"job_name": "headrace", "scrape_interval": "1s", "static_configs": [{"targets": targets}]});
    std::fs::write(folder.path().join("prometheus.yml"), serde_json::json!({"scrape_configs": [job]}).to_string())
        .unwrap();
    let address = format!("127.0.0.1:{}", ports.first);
    let mut prometheus = command(["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
    prometheus.arg(format!("--web.listen-address={address}")).current_dir(folder.path());
    let _prometheus = Process::spawn("prometheus", prometheus);

    let query = async |query: &str| {
        let (_, reply) = http_get(&address, &format!("/api/v1/query?query={query}")).await;
        serde_json::from_str::<serde_json::Value>(&reply).unwrap_or_default()["data"]["result"].take()
    };
    let expected = [("sum(headrace_ready)", 2), ("sum(headrace_etcd_up)", 2), ("sum(headrace_bucket_objects)", 1)];
    for (sum, value) in expected {
        eventually(sum, async || query(sum).await[0]["value"][1] == value.to_string().as_str()).await;
    }
    let identities = query("headrace_node_info").await;
    assert!(identities.as_array().unwrap().iter().any(|series| series["metric"]["name"] == odd_name), "{identities}");

    let file = folder.path().join("metrics");
    std::fs::write(&file, http_get(&targets[0], "/metrics").await.1).unwrap();
    let mut lint = command(["promtool", "check", "metrics"]);
    headrace_integration_tests::Output::of(lint.stdin(std::fs::File::open(file).unwrap())).exited(0);
}

#[tokio::test]
async fn a_node_is_alive_at_once_but_ready_only_once_it_has_caught_up() {
    let etcd = Etcd::start();
    let spec = Node::spec().etcd(&etcd).flag("--replicas", 2).flag("--lease", "10m");
    let first = spec.clone().start();
    let probe = async |node: &Node, path| http_get(&node.address(2), path).await;
    eventually("the first node is ready", async || probe(&first, "/readyz").await.0 == 200).await;

    first.pause();
    let newcomer = spec.switch("--no-metrics").start();
    assert_eq!(probe(&newcomer, "/livez").await.0, 200);
    assert_eq!(probe(&newcomer, "/readyz").await, (503, "catching up with the cluster\n".into()));
    assert_eq!(probe(&newcomer, "/metrics").await.0, 404);

    first.resume();
    eventually("the newcomer is ready", async || probe(&newcomer, "/readyz").await.0 == 200).await;
    expect_metrics(&first, &[r#"members{state="up"} 2"#, r#"partitions{state="whole"} 16384"#, "fenced 0"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_get_is_one_connected_trace_down_to_origin_and_drive() {
    for protocol in ["http/protobuf", "grpc"] {
        let collector = Collector::start().await;
        let settings = [
            ("OTEL_EXPORTER_OTLP_ENDPOINT", &*collector.url),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
            ("OTEL_EXPORTER_OTLP_HEADERS", "x-key=open-sesame"),
            ("OTEL_BSP_SCHEDULE_DELAY", "50"),
            ("OTEL_METRIC_EXPORT_INTERVAL", "500"),
        ];
        let (mut node, _origin) =
            with_origin(settings.iter().fold(Node::spec(), |spec, (name, value)| spec.env(name, value))).await;
        let cli = settings.iter().fold(node.cli(), |cli, (name, value)| cli.env(name, value));
        // None of these may leave a span.
        stock(&node).await;
        cli.clone().env("OTEL_TRACES_SAMPLER", "always_off").ok(&["stat", "stock/kept"]);

        for (object, deepest) in [("lake/far", "origin fetch"), ("stock/kept", "store read")] {
            KEPT.check(&cli.ok(&["get", object]).stdout);
            let is_whole = || {
                let spans = collector.spans.lock();
                let has = |id: &[u8]| spans.iter().any(|span| span.span_id == id);
                spans.iter().any(|span| span.name == deepest)
                    && spans.iter().all(|span| span.name == "headrace get" || has(&span.parent_span_id))
            };
            eventually("every span has its parent", async || is_whole()).await;
            let spans = std::mem::take(&mut *collector.spans.lock());
            assert_eq!(spans.iter().map(|span| &span.trace_id).collect::<HashSet<_>>().len(), 1, "{spans:#?}");
            let ancestry = |name: &str| {
                let parent = |child: &&Span| spans.iter().find(|span| span.span_id == child.parent_span_id);
                let line = std::iter::successors(spans.iter().find(|span| span.name == name), parent);
                line.map(|span| &*span.name).collect::<Vec<_>>().join(" < ")
            };
            assert_mentions(ancestry(deepest), &["< serve ", "< request <", "< headrace get"]);
            assert_mentions(ancestry("headrace.v1.Cache/GetBucket"), &["< headrace get"]);
        }

        let fetched = || match collector
            .metrics
            .lock()
            .iter()
            .rfind(|it| it.name == "headrace_origin_fetched_bytes_total")?
            .data
            .clone()?
        {
            Data::Sum(sum) => sum.data_points[0].value,
            other => panic!("not a counter: {other:?}"),
        };
        eventually("metrics arrive", async || fetched() == Some(Value::AsDouble(KEPT.len as f64))).await;
        assert!(node.terminate().success());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_with_a_sampler_traces_clients_that_do_not() {
    let collector = Collector::start().await;
    let spec = Node::spec().env("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", format!("{}/v1/traces", collector.url));
    let mut node =
        spec.env("OTEL_EXPORTER_OTLP_HEADERS", "x-key=open-sesame").env("OTEL_TRACES_SAMPLER", "always_on").start();
    stock(&node).await;
    assert!(node.terminate().success());
    let names: Vec<_> = collector.spans.lock().iter().map(|span| span.name.clone()).collect();
    assert_eq!(names, ["store write", "serve put"], "a node sends its last spans as it stops");
    assert!(collector.metrics.lock().is_empty());
}

#[tokio::test]
async fn logs_are_json_lines_and_bad_telemetry_settings_stop_nothing() {
    let (spec, ports) = (Node::spec().flag("--log-format", "json"), Ports::reserve());
    let nowhere = format!("http://127.0.0.1:{}", ports.first);
    let node =
        spec.clone().env("OTEL_EXPORTER_OTLP_ENDPOINT", &nowhere).env("OTEL_EXPORTER_OTLP_PROTOCOL", "pigeon").start();
    stock(&node).await;
    KEPT.check(&node.cli().env("OTEL_EXPORTER_OTLP_ENDPOINT", &nowhere).ok(&["get", "stock/kept"]).stdout);

    let log = node.log() + &spec.drive("/no/such/drive").refused();
    let lines: Vec<serde_json::Value> = log.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    let has = |level: &str, words: &str| {
        lines.iter().any(|line| line["level"] == level && line["message"].as_str().is_some_and(|it| it.contains(words)))
    };
    assert!(
        has("INFO", "serving") && has("WARN", "use http/protobuf or grpc") && has("ERROR", "matches nothing"),
        "{log}"
    );
    assert!(!log.contains(TOKEN));
}

/// An OTLP receiver for both protocols.
#[derive(Clone, Default)]
struct Collector {
    url: String,
    spans: Arc<Mutex<Vec<Span>>>,
    metrics: Arc<Mutex<Vec<Metric>>>,
}

impl Collector {
    async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let collector = Self { url: format!("http://{}", listener.local_addr().unwrap()), ..Self::default() };
        let serving = collector.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let serving = serving.clone();
                let service = service_fn(move |request| serving.clone().receive(request));
                tokio::spawn(
                    auto::Builder::new(TokioExecutor::new())
                        .serve_connection(TokioIo::new(socket), service)
                        .into_owned(),
                );
            }
        });
        collector
    }

    async fn receive(self, request: Request<Incoming>) -> Result<Response<tonic::body::Body>, Infallible> {
        assert_eq!(request.headers()["x-key"], "open-sesame");
        let (path, is_grpc) =
            (request.uri().path().to_owned(), request.headers()["content-type"] == "application/grpc");
        // gRPC puts five bytes before each message.
        let prefix = if is_grpc { 5 } else { 0 };
        let body = request.into_body().collect().await.unwrap().to_bytes().slice(prefix..);
        if path.contains("trace") {
            let scopes = ExportTraceServiceRequest::decode(body)
                .unwrap()
                .resource_spans
                .into_iter()
                .flat_map(|it| it.scope_spans);
            self.spans.lock().extend(scopes.flat_map(|scope| scope.spans));
        } else {
            let scopes = ExportMetricsServiceRequest::decode(body)
                .unwrap()
                .resource_metrics
                .into_iter()
                .flat_map(|it| it.scope_metrics);
            self.metrics.lock().extend(scopes.flat_map(|scope| scope.metrics));
        }
        let status = HeaderMap::from_iter([(tonic::Status::GRPC_STATUS, 0.into())]);
        let reply = Full::new(Bytes::from(vec![0; prefix])).with_trailers(async move { is_grpc.then_some(Ok(status)) });
        Ok(Response::new(tonic::body::Body::new(reply)))
    }
}
