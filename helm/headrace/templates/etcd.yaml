{{- if .Values.etcd.bundled }}
{{- $domain := include "headrace.etcdDomain" . }}
{{- $members := list }}
{{- range include "headrace.etcdHosts" . | splitList " " }}
{{- $members = append $members (printf "%s=https://%s:2380" (splitList "." . | first) .) }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "headrace.metadata" (list . "-etcd" "etcd") | nindent 2 }}
spec:
  replicas: {{ .Values.etcd.members }}
  serviceName: {{ include "headrace.name" . }}-etcd
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "headrace.selector" (list . "etcd") | nindent 6 }}
  volumeClaimTemplates:
    {{- include "headrace.claim" (list "data" "Filesystem" (include "headrace.mebibytes" .Values.etcd.claim.size) .Values.etcd.claim.storageClass) | nindent 4 }}
  template:
    metadata:
      {{- include "headrace.podMetadata" (list . "etcd") | nindent 6 }}
    spec:
      {{- include "headrace.podSettings" (list . .Values.etcd) | nindent 6 }}
      affinity:
        {{- include "headrace.apart" (list . "etcd") | nindent 8 }}
      containers:
        - name: etcd
          image: {{ quote .Values.etcd.image }}
          command: [etcd]
          args:
            - --name=$(POD_NAME)
            - --data-dir=/data/etcd
            - --listen-client-urls=https://0.0.0.0:2379
            - --listen-peer-urls=https://0.0.0.0:2380
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --advertise-client-urls=https://$(POD_NAME).{{ $domain }}:2379
            - --initial-advertise-peer-urls=https://$(POD_NAME).{{ $domain }}:2380
            - --initial-cluster={{ join "," $members }}
            - --initial-cluster-token={{ $domain }}
            # Slower than etcd's own, for network disks and members in different zones. It still allows the nodes' 5 s lease.
            - --heartbeat-interval=500
            - --election-timeout=2500
            # Each map is kept until it is compacted.
            - --auto-compaction-mode=periodic
            - --auto-compaction-retention=10s
            # The log is freed only at a snapshot, and an entry with a map has up to 500 KiB.
            - --snapshot-count=100
            - --max-snapshots=2
            {{- range list "" "peer-" }}
            - --{{ . }}client-cert-auth
            - --{{ . }}trusted-ca-file=/etc/headrace/etcd/ca.crt
            - --{{ . }}cert-file=/etc/headrace/etcd/tls.crt
            - --{{ . }}key-file=/etc/headrace/etcd/tls.key
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            # How much of the log stays in memory. A variable, since an etcd that lacks the flag then still starts.
            - {name: ETCD_EXPERIMENTAL_SNAPSHOT_CATCHUP_ENTRIES, value: "100"}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: metrics, containerPort: 2381}
          readinessProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 3
            timeoutSeconds: 3
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml .Values.etcd.resources | nindent 12 }}
          securityContext:
            {{- include "headrace.restricted" . | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            {{- include "headrace.secretMount" "etcd" | nindent 12 }}
      volumes:
        {{- include "headrace.secretVolume" (list . "etcd" "ca.crt" "tls.crt" "tls.key") | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "headrace.metadata" (list . "-etcd" "etcd") | nindent 2 }}
spec:
  clusterIP: None
  # Members must find each other before any is ready.
  publishNotReadyAddresses: true
  selector:
    {{- include "headrace.selector" (list . "etcd") | nindent 4 }}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
{{- end }}
