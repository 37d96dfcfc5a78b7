{{- $monitoring := .Values.monitoring }}
{{- $job := printf "%s/%s" .Release.Namespace (include "headrace.name" .) }}
{{- if $monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "headrace.metadata" (list . "" "node") | nindent 2 }}
    {{- with $monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "headrace.selector" (list . "node") | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ quote $job }}}
        # The node's name, which unlike its address outlives the pod.
        - action: replace
          targetLabel: instance
          sourceLabels: [__meta_kubernetes_pod_{{ eq .Values.workload.kind "DaemonSet" | ternary "node_name" "name" }}]
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "headrace.metadata" (list . "" "node") | nindent 2 }}
    {{- with $monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "job=\"headrace\"" (printf "job=%q" $job) | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "headrace.metadata" (list . "-dashboard" "") | nindent 2 }}
    grafana_dashboard: "1"
data:
  headrace.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
