# Prometheus alert rules for nodes that are scraped as job="headrace". The chart puts in its own job's name.
# docs/operations.md says what to do about each.
groups:
  - name: headrace
    rules:
      - alert: HeadraceNoNodes
        expr: absent(headrace_ready{job="headrace"})
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No node reports metrics."}
      - alert: HeadracePartitionsUnavailable
        expr: max by (job) (headrace_partitions{job="headrace", state="unavailable"}) > 0
        for: 3m
        labels: {severity: critical}
        annotations: {summary: "{{ $value }} of 16384 partitions have no owner that serves them."}
      - alert: HeadraceNodeFenced
        expr: headrace_fenced{job="headrace"} == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} reaches neither etcd nor most nodes, and serves no mutable keys."}
      - alert: HeadraceIndexDown
        expr: headrace_index_up{job="headrace"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot write its index, and has stopped serving."}
      - alert: HeadraceNodeAbsent
        expr: max by (job) (headrace_members{job="headrace", state="absent"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} nodes are absent."}
      - alert: HeadraceNodeNotReady
        expr: headrace_ready{job="headrace"} == 0 or up{job="headrace"} == 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has not been ready for 30 minutes."}
      - alert: HeadracePartitionsDegraded
        expr: max by (job) (headrace_partitions{job="headrace", state="degraded"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} of 16384 partitions lack a replica."}
      - alert: HeadraceEtcdUnreachable
        expr: count by (job) (headrace_etcd_up{job="headrace"} == 0)
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} nodes cannot use etcd."}
      - alert: HeadraceDriveDown
        expr: headrace_drive_up{job="headrace"} == 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has lost the drive {{ $labels.drive }}."}
      - alert: HeadraceDriveErrors
        expr: sum by (job, instance, drive) (increase(headrace_drive_errors_total{job="headrace"}[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.drive }} on {{ $labels.instance }} fails reads or writes."}
      - alert: HeadraceDriveSlow
        expr: |
          rate(headrace_drive_latency_seconds_total{job="headrace", direction="read"}[5m])
            / rate(headrace_drive_operations_total{job="headrace", direction="read"}[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Reads of {{ $labels.drive }} on {{ $labels.instance }} take {{ $value | humanizeDuration }}."}
      - alert: HeadraceChecksumFailures
        expr: increase(headrace_checksum_failures_total{job="headrace"}[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has dropped damaged chunks."}
      - alert: HeadraceRequestErrors
        expr: |
          sum by (job) (rate(headrace_request_errors_total{job="headrace"}[5m]))
            / sum by (job) (rate(headrace_requests_total{job="headrace"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $value | humanizePercentage }} of requests fail."}
      - alert: HeadraceCertificateExpiring
        expr: min by (job) (headrace_certificate_expiry_time_seconds{job="headrace"}) - time() < 14 * 86400
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "The nodes' certificate has {{ $value | humanizeDuration }} left."}
      - alert: HeadraceTransportFallbacks
        expr: increase(headrace_transport_fallbacks_total{job="headrace"}[15m]) > 0
        for: 30m
        labels: {severity: info}
        annotations: {summary: "Clients of {{ $labels.instance }} keep falling back to TCP."}
      - alert: HeadraceNodeWarnings
        expr: headrace_warnings{job="headrace"} > 0
        for: 15m
        labels: {severity: info}
        annotations: {summary: "{{ $labels.instance }} lacks something that would make it faster."}
