{{/* The node's init containers. */}}
{{- define "headrace.nodePreparation" -}}
{{- if and (eq .Values.workload.kind "DaemonSet") (not (include "headrace.privileged" .)) }}
# The kubelet makes a folder on the machine for root, whatever fsGroup says.
- name: own-data
  {{- include "headrace.image" . | nindent 2 }}
  command: [sh, -ec, "chown 65532:65532 /data; chmod 700 /data"]
  securityContext:
    runAsUser: 0
    runAsNonRoot: false
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL], add: [CHOWN, FOWNER]}
  volumeMounts:
    - {name: data, mountPath: /data}
{{- end }}

{{- with .Values.zone.nodeLabel }}
# The downward API does not show a machine's labels. No other container gets this token.
- name: find-zone
  {{- include "headrace.image" $ | nindent 2 }}
  command:
    - sh
    - -ec
    - |
      machine=$(curl -fsS --max-time 10 --retry 5 --retry-all-errors --cacert /run/api/ca.crt \
          --oauth2-bearer "$(cat /run/api/token)" "https://kubernetes.default.svc/api/v1/nodes/$MACHINE?pretty=true")
      echo "$machine" | sed -n '/^    "labels": {/,/}/p' | awk -F'"' -v label="$LABEL" '$2 == label { print $4 }' >/run/zone/name
      grep . /run/zone/name || { echo "$MACHINE has no label $LABEL; add it, or change zone.nodeLabel"; exit 1; }
  env:
    - {name: MACHINE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
    - {name: LABEL, value: {{ quote . }}}
  terminationMessagePolicy: FallbackToLogsOnError
  securityContext:
    {{- include "headrace.restricted" $ | nindent 4 }}
  volumeMounts:
    - {name: api, mountPath: /run/api, readOnly: true}
    - {name: zone, mountPath: /run/zone}
{{- end }}

{{- if .Values.etcd.bundled }}
# A node exits without etcd, and would then sit out the kubelet's back-off.
- name: wait-for-etcd
  {{- include "headrace.image" . | nindent 2 }}
  workingDir: /etc/headrace/etcd
  command:
    - sh
    - -c
    - |
      while sleep 1; do
          for host in {{ include "headrace.etcdHosts" . }}; do
              curl -fsS --max-time 5 --cacert ca.crt --cert tls.crt --key tls.key "https://$host:2379/health" && exit
          done
      done
  securityContext:
    {{- include "headrace.restricted" . | nindent 4 }}
  volumeMounts:
    {{- include "headrace.secretMount" "etcd" | nindent 4 }}
{{- end }}
{{- end -}}
