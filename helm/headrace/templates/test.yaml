# `helm test`: stores objects in a temporary bucket, compares what comes back, and asks every node for its status.
apiVersion: v1
kind: Pod
metadata:
  {{- include "headrace.metadata" (list . "-test" "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "headrace.commandPod" (list . "test" "headrace bench --working-set 8MiB --depth 2 --duration 1s --compare-every 1; headrace status") | nindent 2 }}
