# For `promtool test rules`: which alerts fire on a healthy cluster, during a restart, and on a sick one.
rule_files: [../../helm/headrace/files/alerts.yaml]
tests:
  - name: a short restart and an idle drive wake nobody
    interval: 1m
    input_series:
      - {series: 'headrace_ready{job="headrace", instance="a"}', values: 1x30 0 0 1x60}
      - {series: 'headrace_members{job="headrace", instance="a", state="absent"}', values: 0x30 1 1 0x60}
      - {series: 'headrace_partitions{job="headrace", instance="a", state="unavailable"}', values: 0x30 5000 5000 0x60}
      - {series: 'headrace_drive_latency_seconds_total{job="headrace", instance="a", direction="read"}', values: 9x90}
      - {series: 'headrace_drive_operations_total{job="headrace", instance="a", direction="read"}', values: 9x90}
      - {series: 'headrace_certificate_expiry_time_seconds{job="headrace", instance="a"}', values: 9000000x90}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[90m])', eval_time: 90m, exp_samples: []}

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'headrace_ready{job="headrace", instance="a"}', values: 0x70}
      - {series: 'headrace_fenced{job="headrace", instance="a"}', values: 1x70}
      - {series: 'headrace_index_up{job="headrace", instance="a"}', values: 0x70}
      - {series: 'headrace_etcd_up{job="headrace", instance="a"}', values: 0x70}
      - {series: 'headrace_warnings{job="headrace", instance="a"}', values: 1x70}
      - {series: 'headrace_members{job="headrace", instance="a", state="absent"}', values: 1x70}
      - {series: 'headrace_partitions{job="headrace", instance="a", state="unavailable"}', values: 9x70}
      - {series: 'headrace_partitions{job="headrace", instance="a", state="degraded"}', values: 9x70}
      - {series: 'headrace_drive_up{job="headrace", instance="a"}', values: 0x70}
      - {series: 'headrace_drive_errors_total{job="headrace", instance="a"}', values: 0+1x70}
      - {series: 'headrace_drive_latency_seconds_total{job="headrace", instance="a", direction="read"}', values: 0+20x70}
      - {series: 'headrace_drive_operations_total{job="headrace", instance="a", direction="read"}', values: 0+100x70}
      - {series: 'headrace_checksum_failures_total{job="headrace", instance="a"}', values: 0+1x70}
      - {series: 'headrace_request_errors_total{job="headrace", instance="a"}', values: 0+10x70}
      - {series: 'headrace_requests_total{job="headrace", instance="a"}', values: 0+100x70}
      - {series: 'headrace_certificate_expiry_time_seconds{job="headrace", instance="a"}', values: 86400x70}
      - {series: 'headrace_transport_fallbacks_total{job="headrace", instance="a"}', values: 0+1x70}
    promql_expr_test:
      # All but HeadraceNoNodes.
      - {expr: 'count(count by (alertname) (ALERTS{alertstate="firing"}))', eval_time: 70m, exp_samples: [{value: 15}]}

  - name: silence is an alert
    alert_rule_test:
      - alertname: HeadraceNoNodes
        eval_time: 6m
        exp_alerts:
          - {exp_labels: {job: headrace, severity: critical}, exp_annotations: {summary: No node reports metrics.}}
