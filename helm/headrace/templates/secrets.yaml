{{/* Each Secret is generated once; an upgrade finds it in the cluster and keeps it. */}}

{{/* (list $ KEY NAMES): the token, or for NAMES a certificate from a CA of its own, whose key is thrown away. */}}
{{- define "headrace.generatedSecret" }}
{{- $root := first . }}
{{- $name := include "headrace.secret" (initial .) }}
{{- if not (get $root.Values (index . 1)).existingSecret }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "headrace.metadata" (list $root (trimPrefix (include "headrace.name" $root) $name) "") | nindent 2 }}
type: {{ empty (last .) | ternary "Opaque" "kubernetes.io/tls" }}
data:
  {{- $kept := (lookup "v1" "Secret" $root.Release.Namespace $name).data }}
  {{- if $kept }}
  {{- toYaml $kept | nindent 2 }}
  {{- else if last . }}
  {{- $authority := genCAWithKey (print $name " CA") 3650 (genPrivateKey "ecdsa") }}
  {{- $certificate := genSignedCertWithKey $name nil (last .) 3650 $authority (genPrivateKey "ecdsa") }}
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $certificate.Cert }}
  tls.key: {{ b64enc $certificate.Key }}
  {{- else }}
  token: {{ randAlphaNum 32 | b64enc }}
  {{- end }}
{{- end }}
{{- end }}

{{/* (list $ SERVICE): every name by which pods reach it, as JSON. */}}
{{- define "headrace.serviceNames" }}
{{- $short := printf "%s.%s" (last .) (first .).Release.Namespace }}
{{- list (print $short ".svc") (print $short ".svc." (first .).Values.network.clusterDomain) $short (last .) | toJson }}
{{- end }}

{{- $name := include "headrace.name" . }}
{{- include "headrace.generatedSecret" (list . "token" list) }}
{{- if .Values.tls.enabled }}
{{- include "headrace.generatedSecret" (list . "tls" (include "headrace.serviceNames" (list . $name) | fromJsonArray)) }}
{{- if .Values.gateway.enabled }}
{{- $names := include "headrace.serviceNames" (list . (print $name "-gateway")) | fromJsonArray }}
{{- include "headrace.generatedSecret" (list . "gateway" (append $names "localhost")) }}
{{- end }}
{{- end }}
{{- if .Values.etcd.bundled }}
{{- include "headrace.generatedSecret" (list . "etcd" (include "headrace.etcdHosts" . | splitList " " | compact)) }}
{{- end }}
