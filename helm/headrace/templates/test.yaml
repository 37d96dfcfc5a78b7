# `helm test`: stores objects in a temporary bucket, compares what comes back, and asks every node for its status.
apiVersion: v1
kind: Pod
metadata:
  {{- include "headrace.metadata" (list . "-test" "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "headrace.podSettings" (list . .Values.pod) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "headrace.image" . | nindent 6 }}
      command: [sh, -ec, "headrace bench --working-set 8MiB --depth 2 --duration 1s --compare-every 1; headrace status"]
      env:
        {{- include "headrace.clientEnv" (list . "") | nindent 8 }}
      securityContext:
        {{- include "headrace.restricted" . | nindent 8 }}
      {{- if .Values.tls.enabled }}
      volumeMounts:
        {{- include "headrace.secretMount" "tls" | nindent 8 }}
  volumes:
    {{- include "headrace.secretVolume" (list . "tls" "ca.crt") | nindent 4 }}
      {{- end }}
