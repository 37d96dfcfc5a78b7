{{/* The node's pod, for both the DaemonSet and the StatefulSet. */}}

{{- define "headrace.nodePod" -}}
{{- $onHost := eq .Values.workload.kind "DaemonSet" -}}
{{- $port := int .Values.network.port -}}
{{- $hasEtcdSecret := or .Values.etcd.bundled .Values.etcd.existingSecret -}}
{{- $driveFolders := include "headrace.driveFolders" . | fromJsonArray -}}
metadata:
  {{- include "headrace.podMetadata" (list . "node") | nindent 2 }}
spec:
  {{- include "headrace.podSettings" (list . .Values.pod) | nindent 2 }}
  serviceAccountName: {{ include "headrace.name" . }}
  {{- if .Values.network.hostNetwork }}
  hostNetwork: true
  dnsPolicy: ClusterFirstWithHostNet
  {{- end }}
  {{- if .Values.pod.affinity }}
  affinity:
    {{- toYaml .Values.pod.affinity | nindent 4 }}
  {{- else if not $onHost }}
  affinity:
    {{- include "headrace.apart" (list . "node") | nindent 4 }}
  {{- end }}
  {{- with .Values.pod.topologySpreadConstraints }}
  topologySpreadConstraints:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with include "headrace.nodePreparation" . | trim }}
  initContainers:
    {{- . | nindent 4 }}
  {{- end }}
  containers:
    - name: node
      {{- include "headrace.image" . | nindent 6 }}
      # Not through a shell, which would lose CAP_IPC_LOCK.
      command: [headrace-node]
      args:
        {{- include "headrace.nodeArgs" . | nindent 8 }}
      env:
        - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: MACHINE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        - {name: HEADRACE_REPLICAS, valueFrom: {configMapKeyRef: {name: {{ include "headrace.name" . }}-replicas, key: replicas}}}
        {{- include "headrace.clientEnv" (list . "") | nindent 8 }}
        {{- with .Values.etcd.userSecret }}
        - {name: HEADRACE_ETCD_USER, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: username}}}
        - {name: HEADRACE_ETCD_PASSWORD, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: password}}}
        {{- end }}
        {{- with .Values.monitoring.otlpEndpoint }}
        - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }}}
        {{- end }}
        {{- with .Values.pod.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      ports:
        - {name: grpc, containerPort: {{ $port }}}
        - {name: data, containerPort: {{ add $port 1 }}}
        - {name: metrics, containerPort: {{ add $port 2 }}}
      # Patient, since a restart only adds to a busy node's work, and others take over from a hung one anyway.
      livenessProbe:
        httpGet: {path: /livez, port: metrics}
        timeoutSeconds: 10
        failureThreshold: 30
      # A rollout goes on only when this node has caught up.
      readinessProbe:
        httpGet: {path: /readyz, port: metrics}
        periodSeconds: 3
        timeoutSeconds: 3
      terminationMessagePolicy: FallbackToLogsOnError
      resources:
        {{- include "headrace.nodeResources" . | nindent 8 }}
      securityContext:
        {{- include "headrace.nodeSecurity" . | nindent 8 }}
      volumeMounts:
        - {name: data, mountPath: /data}
        {{- if .Values.tls.enabled }}
        {{- include "headrace.secretMount" "tls" | nindent 8 }}
        {{- end }}
        {{- if $hasEtcdSecret }}
        {{- include "headrace.secretMount" "etcd" | nindent 8 }}
        {{- end }}
        {{- if .Values.zone.nodeLabel }}
        - {name: zone, mountPath: /run/zone, readOnly: true}
        {{- end }}
        {{- range $index, $folder := $driveFolders }}
        - {name: drives-{{ $index }}, mountPath: {{ quote $folder }}}
        {{- end }}
        {{- with .Values.pod.volumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with until (int .Values.storage.blockClaims.count) }}
      volumeDevices:
        {{- range . }}
        - {name: drive-{{ . }}, devicePath: /dev/headrace-{{ . }}}
        {{- end }}
      {{- end }}
  volumes:
    {{- if $onHost }}
    - name: data
      hostPath:
        path: {{ printf "%s/%s/%s" .Values.storage.hostPath .Release.Namespace (include "headrace.name" .) | clean | quote }}
        type: DirectoryOrCreate
    {{- end }}
    {{- if .Values.tls.enabled }}
    {{- include "headrace.secretVolume" (list . "tls" "ca.crt" "tls.crt" "tls.key") | nindent 4 }}
    {{- end }}
    {{- if and $hasEtcdSecret .Values.etcd.clientCertificate }}
    {{- include "headrace.secretVolume" (list . "etcd" "ca.crt" "tls.crt" "tls.key") | nindent 4 }}
    {{- else if $hasEtcdSecret }}
    {{- include "headrace.secretVolume" (list . "etcd" "ca.crt") | nindent 4 }}
    {{- end }}
    {{- if .Values.zone.nodeLabel }}
    - {name: zone, emptyDir: {}}
    - name: api
      projected:
        sources:
          - serviceAccountToken: {path: token, expirationSeconds: 600}
          - configMap: {name: kube-root-ca.crt}
    {{- end }}
    {{- range $index, $folder := $driveFolders }}
    - {name: drives-{{ $index }}, hostPath: {path: {{ quote $folder }}, type: Directory}}
    {{- end }}
    {{- with .Values.pod.volumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end -}}

{{/* The machine's folders that hold storage.drives, as JSON. Links under /dev/disk lead elsewhere in /dev. */}}
{{- define "headrace.driveFolders" -}}
{{- $folders := list -}}
{{- range .Values.storage.drives -}}
{{- $folders = append $folders (hasPrefix "/dev/" . | ternary "/dev" (regexFind "^[^*?\\[]*" . | dir)) -}}
{{- end -}}
{{- uniq $folders | toJson -}}
{{- end -}}

{{- define "headrace.nodeArgs" -}}
{{- $onHost := eq .Values.workload.kind "DaemonSet" -}}
{{- $storage := .Values.storage -}}
- --data-dir=/data
- --listen=$(POD_IP):{{ .Values.network.port }}
- --name={{ ternary "$(MACHINE)" "$(POD_NAME)" $onHost }}
- --memory={{ include "headrace.mebibytes" .Values.memory }}MiB
- --grace={{ .Values.grace }}
- --log-format={{ .Values.log.format }}
{{- with .Values.log.filter }}
- {{ print "--log=" . | quote }}
{{- end }}
{{- with .Values.workers }}
- --workers={{ . }}
{{- end }}

{{- if $storage.drives }}
{{- range $storage.drives }}
- {{ print "--drive=" . | quote }}
{{- end }}
{{- else if $storage.blockClaims.count }}
- --drive=/dev/headrace-*
{{- else if $storage.capacity }}
- --capacity={{ include "headrace.mebibytes" $storage.capacity }}MiB
{{- else if not $onHost }}
- --capacity={{ div (mul (include "headrace.claimMebibytes" .) 9) 10 }}MiB
{{- end }}

{{- if .Values.zone.nodeLabel }}
- --zone=@/run/zone/name
{{- else if .Values.zone.name }}
- {{ print "--zone=" .Values.zone.name | quote }}
{{- else if not $onHost }}
# Pods that share a machine fail together.
- --zone=$(MACHINE)
{{- end }}

{{- if .Values.tls.enabled }}
- --tls-cert=/etc/headrace/tls/tls.crt
- --tls-key=/etc/headrace/tls/tls.key
{{- end }}
{{- if .Values.network.trusted }}
- --trusted-network
{{- end }}

{{- with .Values.rdma }}
{{- if .enabled }}
- --rdma-traffic-class={{ .trafficClass }}
{{- with .devices }}
- {{ join "," . | print "--rdma-devices=" | quote }}
{{- end }}
{{- if not (kindIs "invalid" .gidIndex) }}
- --rdma-gid-index={{ .gidIndex }}
{{- end }}
{{- else }}
- --no-rdma
{{- end }}
{{- end }}

- {{ print "--etcd-prefix=" .Values.etcd.prefix | quote }}
{{- if .Values.etcd.bundled }}
{{- range include "headrace.etcdHosts" . | splitList " " }}
- --etcd=https://{{ . }}:2379
{{- end }}
{{- end }}
{{- range .Values.etcd.endpoints }}
- {{ print "--etcd=" . | quote }}
{{- end }}
{{- if or .Values.etcd.bundled .Values.etcd.existingSecret }}
- --etcd-ca=/etc/headrace/etcd/ca.crt
{{- if .Values.etcd.clientCertificate }}
- --etcd-cert=/etc/headrace/etcd/tls.crt
- --etcd-key=/etc/headrace/etcd/tls.key
{{- end }}
{{- end }}
{{- range .Values.pod.args }}
- {{ quote . }}
{{- end }}
{{- end -}}

{{/* The MiB of ordinary memory that a node asks for: 512 for the index and connections, and any arena. */}}
{{- define "headrace.nodeMebibytes" -}}
{{ add 512 (empty .Values.hugePages | ternary (include "headrace.mebibytes" .Values.memory) 0) }}
{{- end -}}

{{- define "headrace.nodeResources" -}}
{{- $limits := deepCopy .Values.rdma.resources -}}
{{- with .Values.hugePages -}}
{{- $_ := set $limits (print "hugepages-" .) (print (include "headrace.mebibytes" $.Values.memory) "Mi") -}}
{{- end -}}
{{- $requests := dict "cpu" "250m" "memory" (print (include "headrace.nodeMebibytes" .) "Mi") -}}
{{- mergeOverwrite (dict "requests" $requests "limits" $limits) .Values.pod.resources | toYaml -}}
{{- end -}}

{{- define "headrace.nodeSecurity" -}}
{{- $security := include "headrace.restricted" . | fromYaml -}}
{{- $root := dict "runAsUser" 0 "runAsNonRoot" false -}}
{{- $_ := set $security "seccompProfile" (dict "type" "Unconfined") -}}
{{- with .Values.security.seccompProfile -}}
{{- $_ := set $security "seccompProfile" (dict "type" "Localhost" "localhostProfile" .) -}}
{{- end -}}
{{- if .Values.security.lockMemory -}}
{{- $_ := set $security.capabilities "add" (list "IPC_LOCK") -}}
{{- end -}}
{{- if include "headrace.privileged" . -}}
{{- $security = merge $root (dict "privileged" true "readOnlyRootFilesystem" true) -}}
{{- else if .Values.storage.blockClaims.count -}}
{{/* Runtimes give a block volume to root. */}}
{{- $security = merge $root $security -}}
{{- end -}}
{{- toYaml $security -}}
{{- end -}}
