# The nodes read this as they start, so a change restarts none. It counts only when they make the cluster.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "headrace.metadata" (list . "-replicas" "") | nindent 2 }}
data:
  replicas: {{ quote .Values.replicas }}
---
# Tells the running cluster. It tries for four minutes, since the same upgrade may be restarting or adding nodes.
{{- $set := printf "headrace cluster set --replicas %d" (int .Values.replicas) }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "headrace.metadata" (list . "-replicas" "replicas") | nindent 2 }}
  annotations:
    helm.sh/hook: post-upgrade,post-rollback
    # One that has failed stays, with the reason in its log.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "headrace.commandPod" (list . "replicas" (printf "timeout 240 sh -c 'until %s; do sleep 5; done'" $set)) | nindent 2 }}
