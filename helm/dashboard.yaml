# The Grafana dashboard, as rows of panels. generate.py turns it into headrace/files/dashboard.json.
# In a query, $nodes selects the chosen cluster and nodes, and $rate is Grafana's interval for rates.
Health:
  - {title: Ready nodes, stat: true, query: "sum(headrace_ready{job=\"$job\"})"}
  - {title: Absent nodes, stat: true, bad: true, query: "max(headrace_members{$nodes, state=\"absent\"})"}
  - {title: Fenced nodes, stat: true, bad: true, query: "sum(headrace_fenced{$nodes})"}
  - {title: Unavailable partitions, stat: true, bad: true, query: "max(headrace_partitions{$nodes, state=\"unavailable\"})"}
  - {title: Drives down, stat: true, bad: true, query: "sum(1 - headrace_drive_up{$nodes})"}
  - {title: Checksum failures, stat: true, bad: true, query: "sum(increase(headrace_checksum_failures_total{$nodes}[$__range]))"}
Traffic:
  - title: Bytes by transport
    unit: binBps
    query: sum by (transport, direction) (rate(headrace_transport_bytes_total{$nodes}[$rate]))
  - title: Requests
    unit: reqps
    query: sum by (operation) (rate(headrace_requests_total{$nodes}[$rate]))
  - title: Request time, 99th percentile
    unit: s
    query: histogram_quantile(0.99, sum by (operation, le) (rate(headrace_request_duration_seconds_bucket{$nodes}[$rate])))
  - title: Errors
    unit: reqps
    query: sum by (kind) (rate(headrace_request_errors_total{$nodes}[$rate]))
  - title: Refused connections
    unit: ops
    query: sum by (reason) (rate(headrace_refusals_total{$nodes}[$rate]))
  - title: Fallbacks to TCP
    unit: ops
    query: sum by (instance) (rate(headrace_transport_fallbacks_total{$nodes}[$rate]))
Buckets:
  - title: Hit rate
    unit: percentunit
    query: >-
      sum by (bucket) (rate(headrace_bucket_lookups_total{$nodes, result="hit"}[$rate]))
      / sum by (bucket) (rate(headrace_bucket_lookups_total{$nodes}[$rate]))
  - title: Bytes read, by tier
    unit: binBps
    query: sum by (bucket, tier) (rate(headrace_bucket_read_bytes_total{$nodes}[$rate]))
  - title: Space used, with replicas
    unit: bytes
    query: sum by (bucket) (headrace_bucket_used_bytes{$nodes})
Drives:
  - title: IOPS
    unit: iops
    query: sum by (instance, drive, direction) (rate(headrace_drive_operations_total{$nodes}[$rate]))
  - title: Throughput
    unit: binBps
    query: sum by (instance, drive, direction) (rate(headrace_drive_bytes_total{$nodes}[$rate]))
  - title: Mean latency
    unit: s
    query: >-
      sum by (instance, drive, direction) (rate(headrace_drive_latency_seconds_total{$nodes}[$rate]))
      / sum by (instance, drive, direction) (rate(headrace_drive_operations_total{$nodes}[$rate]))
  - title: Mean queue depth
    query: sum by (instance, drive) (rate(headrace_drive_latency_seconds_total{$nodes}[$rate]))
  - title: Space used
    unit: percentunit
    query: max by (instance, drive) (headrace_drive_used_bytes{$nodes} / headrace_drive_capacity_bytes{$nodes})
  - title: Drive writes per day
    query: >-
      sum by (instance, drive) (increase(headrace_drive_bytes_total{$nodes, direction="write"}[1d]))
      / max by (instance, drive) (headrace_drive_capacity_bytes{$nodes})
Nodes:
  - title: CPU cores
    query: sum by (instance) (rate(headrace_cpu_seconds_total{$nodes}[$rate]))
  - title: Memory tier used
    unit: percentunit
    query: max by (instance) (headrace_memory_tier_used_bytes{$nodes} / headrace_memory_tier_capacity_bytes{$nodes})
  - title: Sessions
    query: sum by (instance) (headrace_sessions{$nodes})
  - title: Eviction
    unit: binBps
    query: sum by (instance) (rate(headrace_evicted_bytes_total{$nodes}[$rate]))
  - title: Repair
    unit: binBps
    query: sum by (instance) (rate(headrace_repair_bytes_total{$nodes}[$rate]))
  - title: Partitions
    query: max by (state) (headrace_partitions{$nodes})
