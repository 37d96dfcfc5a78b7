{{/* What the pods of all components share. */}}

{{/* (list $ COMPONENT) */}}
{{- define "headrace.podMetadata" -}}
{{- $pod := (first .).Values.pod -}}
labels:
  {{- merge (include "headrace.selector" . | fromYaml) $pod.labels | toYaml | nindent 2 }}
{{- with $pod.annotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{/* (list $ VALUES), where VALUES has nodeSelector and tolerations. */}}
{{- define "headrace.podSettings" -}}
{{- $values := (first .).Values -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsUser: 65532
  runAsGroup: 65532
  runAsNonRoot: true
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
nodeSelector:
  {{- merge (dict "kubernetes.io/os" "linux") (last .).nodeSelector | toYaml | nindent 2 }}
{{- with (last .).tolerations }}
tolerations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $values.pod.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end -}}

{{- define "headrace.restricted" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end -}}

{{/* (list $ COMPONENT) */}}
{{- define "headrace.apart" -}}
podAntiAffinity:
  preferredDuringSchedulingIgnoredDuringExecution:
    {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
    - weight: 100
      podAffinityTerm:
        topologyKey: {{ . }}
        labelSelector:
          matchLabels:
            {{- include "headrace.selector" $ | nindent 12 }}
    {{- end }}
{{- end -}}

{{/* (list $ TOKEN_SECRET): what the CLI needs to reach this release, by default as root. It goes with the volume tls. */}}
{{- define "headrace.clientEnv" -}}
{{- $token := last . | default (include "headrace.secret" (list (first .) "token")) -}}
{{- with first . -}}
- name: HEADRACE_ENDPOINT
  value: "{{ include "headrace.host" . }}:{{ .Values.network.port }}"
- name: HEADRACE_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ quote $token }}, key: token}
{{- if .Values.tls.enabled }}
- {name: HEADRACE_TLS_CA, value: /etc/headrace/tls/ca.crt}
- {name: HEADRACE_TLS_NAME, value: {{ .Values.tls.name | default (include "headrace.host" .) | quote }}}
{{- end }}
{{- end }}
{{- end -}}

{{/* (list $ NAME SCRIPT): the spec of a pod that runs the CLI once, as root. */}}
{{- define "headrace.commandPod" -}}
{{- $chart := first . -}}
{{- include "headrace.podSettings" (list $chart $chart.Values.pod) }}
restartPolicy: Never
containers:
  - name: {{ index . 1 }}
    {{- include "headrace.image" $chart | nindent 4 }}
    command: [sh, -ec, {{ last . | quote }}]
    env:
      {{- include "headrace.clientEnv" (list $chart "") | nindent 6 }}
    terminationMessagePolicy: FallbackToLogsOnError
    securityContext:
      {{- include "headrace.restricted" $chart | nindent 6 }}
    {{- if $chart.Values.tls.enabled }}
    volumeMounts:
      {{- include "headrace.secretMount" "tls" | nindent 6 }}
volumes:
  {{- include "headrace.secretVolume" (list $chart "tls" "ca.crt") | nindent 2 }}
    {{- end }}
{{- end -}}

{{/* (list $ KEY FILE...): a volume named KEY with those files of its Secret. A missing one stops the pod, by name. */}}
{{- define "headrace.secretVolume" -}}
- name: {{ index . 1 }}
  secret:
    secretName: {{ include "headrace.secret" (slice . 0 2) | quote }}
    defaultMode: 288 # 0440
    items:
      {{- range slice . 2 }}
      - {key: {{ . }}, path: {{ . }}}
      {{- end }}
{{- end -}}

{{/* Mounts such a volume as a folder, so that a renewed certificate appears in it. */}}
{{- define "headrace.secretMount" -}}
- {name: {{ . }}, mountPath: /etc/headrace/{{ . }}, readOnly: true}
{{- end -}}

{{/* (list NAME MODE MEBIBYTES STORAGE_CLASS) */}}
{{- define "headrace.claim" -}}
- metadata:
    name: {{ first . }}
  spec:
    accessModes: [ReadWriteOnce]
    volumeMode: {{ index . 1 }}
    resources:
      requests: {storage: {{ index . 2 }}Mi}
    {{- with last . }}
    storageClassName: {{ quote . }}
    {{- end }}
{{- end -}}
