{{/* Names, labels and sizes. A template that takes a list has the root context first. */}}

{{/* Short enough for the longest suffix and a StatefulSet's revision hash. */}}
{{- define "headrace.name" -}}
{{- $name := contains "headrace" .Release.Name | ternary .Release.Name (print .Release.Name "-headrace") -}}
{{- .Values.fullnameOverride | default $name | replace "." "-" | trunc 40 | trimSuffix "-" -}}
{{- end -}}

{{- define "headrace.host" -}}
{{ include "headrace.name" . }}.{{ .Release.Namespace }}.svc
{{- end -}}

{{- define "headrace.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{/* (list $ COMPONENT); an empty component selects them all. */}}
{{- define "headrace.selector" -}}
app.kubernetes.io/name: headrace
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- with last . }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end -}}

{{/* (list $ SUFFIX COMPONENT) */}}
{{- define "headrace.metadata" -}}
{{- $root := first . -}}
name: {{ include "headrace.name" $root }}{{ index . 1 }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "headrace.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end -}}

{{/* (list $ KEY): the Secret named by KEY.existingSecret, or else the generated one. */}}
{{- define "headrace.secret" -}}
{{- $root := first . -}}
{{- $suffix := get (dict "token" "token" "tls" "tls" "etcd" "etcd-tls" "gateway" "gateway-tls") (last .) -}}
{{- (get $root.Values (last .)).existingSecret | default (printf "%s-%s" (include "headrace.name" $root) $suffix) -}}
{{- end -}}

{{- define "headrace.etcdDomain" -}}
{{ include "headrace.name" . }}-etcd.{{ .Release.Namespace }}.svc.{{ .Values.network.clusterDomain }}
{{- end -}}

{{/* The bundled etcd's hosts, separated by spaces. */}}
{{- define "headrace.etcdHosts" -}}
{{- range $member := until (int .Values.etcd.members) -}}
{{ if $member }} {{ end }}{{ include "headrace.name" $ }}-etcd-{{ $member }}.{{ include "headrace.etcdDomain" $ }}
{{- end -}}
{{- end -}}

{{/* A size in whole MiB. As in Kubernetes, Gi is a power of two and G a power of ten. */}}
{{- define "headrace.mebibytes" -}}
{{- $unit := regexFind "[KMGT]I?" (upper .) -}}
{{- $bytes := dict "" 1 "K" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "KI" 1024 "MI" 1048576 "GI" 1073741824 "TI" 1099511627776 -}}
{{- divf (mulf (regexFind "[0-9.]+" .) (get $bytes $unit)) 1048576 | floor | int64 -}}
{{- end -}}

{{- define "headrace.claimMebibytes" -}}
{{ include "headrace.mebibytes" (.Values.storage.claim.size | default "100Gi") }}
{{- end -}}

{{- define "headrace.pods" -}}
{{ .Values.workload.pods | default 3 }}
{{- end -}}

{{/* Not empty if the node opens the machine's devices, which only a privileged pod may. */}}
{{- define "headrace.privileged" -}}
{{- range .Values.storage.drives }}{{ if hasPrefix "/dev/" . }}true{{ end }}{{ end -}}
{{- end -}}
