{{- $budgets := dict "node" (eq .Values.workload.kind "StatefulSet") "etcd" .Values.etcd.bundled }}
{{- range $component, $exists := $budgets }}
{{- if and $exists $.Values.workload.disruptionBudget }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "headrace.metadata" (list $ (print "-" $component) $component) | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "headrace.selector" (list $ $component) | nindent 6 }}
{{- end }}
{{- end }}

{{/* (list $ COMPONENT): a NetworkPolicy up to its list of rules. */}}
{{- define "headrace.networkPolicy" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "headrace.metadata" (list (first .) (print "-" (last .)) (last .)) | nindent 2 }}
spec:
  policyTypes: [Ingress]
  podSelector:
    matchLabels:
      {{- include "headrace.selector" . | nindent 6 }}
  ingress:
{{- end }}

{{/* (list $ COMPONENT): those pods as a peer. */}}
{{- define "headrace.peer" }}
{{- dict "podSelector" (dict "matchLabels" (include "headrace.selector" . | fromYaml)) | toJson }}
{{- end }}

{{- if .Values.network.policy.enabled }}
{{- $namespace := list (dict "podSelector" dict) }}
{{- $clients := .Values.network.policy.clients | default $namespace }}
{{- $scrapers := .Values.network.policy.scrapers | default $namespace }}
{{- include "headrace.networkPolicy" (list . "node") }}
    - from: {{ include "headrace.peer" (list . "") | fromJson | append $clients | toJson }}
      ports: [{port: grpc}, {port: data}]
    - from: {{ toJson $scrapers }}
      ports: [{port: metrics}]
{{- if .Values.etcd.bundled }}
{{- include "headrace.networkPolicy" (list . "etcd") }}
    - from: [{{ include "headrace.peer" (list . "node") }}]
      ports: [{port: client}]
    - from: [{{ include "headrace.peer" (list . "etcd") }}]
      ports: [{port: peer}]
    - from: {{ toJson $scrapers }}
      ports: [{port: metrics}]
{{- end }}
{{- if .Values.gateway.enabled }}
{{- include "headrace.networkPolicy" (list . "gateway") }}
    - from: {{ toJson $clients }}
      ports: [{port: s3}]
{{- end }}
{{- end }}
