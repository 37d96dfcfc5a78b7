{{- $storage := .Values.storage -}}
apiVersion: apps/v1
kind: {{ .Values.workload.kind }}
metadata:
  {{- include "headrace.metadata" (list . "" "node") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "headrace.selector" (list . "node") | nindent 6 }}
  {{- if eq .Values.workload.kind "DaemonSet" }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  {{- else }}
  replicas: {{ include "headrace.pods" . }}
  serviceName: {{ include "headrace.name" . }}
  # After a full stop, a node may need the others to become ready. Upgrades still take one pod at a time.
  podManagementPolicy: Parallel
  volumeClaimTemplates:
    {{- include "headrace.claim" (list "data" "Filesystem" (include "headrace.claimMebibytes" .) $storage.claim.storageClass) | nindent 4 }}
    {{- with $claims := $storage.blockClaims }}
    {{- range until (int .count) }}
    {{- include "headrace.claim" (list (print "drive-" .) "Block" (include "headrace.mebibytes" $claims.size) $claims.storageClass) | nindent 4 }}
    {{- end }}
    {{- end }}
  {{- end }}
  template:
    {{- include "headrace.nodePod" . | nindent 4 }}
---
# Headless, because a client asks any node for the map and then dials the owners itself.
apiVersion: v1
kind: Service
metadata:
  {{- include "headrace.metadata" (list . "" "node") | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "headrace.selector" (list . "node") | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.network.port }}}
    - {name: data, port: {{ add .Values.network.port 1 }}}
    - {name: metrics, port: {{ add .Values.network.port 2 }}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "headrace.metadata" (list . "" "node") | nindent 2 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
{{- if .Values.zone.nodeLabel }}
{{- $role := printf "%s.%s" (include "headrace.name" .) .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "headrace.name" . }}, namespace: {{ quote .Release.Namespace }}}
{{- end }}
