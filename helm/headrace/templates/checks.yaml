{{/* Stops the render at values that clash, naming both keys. Each entry is a condition and its message. */}}
{{- $onHost := eq .Values.workload.kind "DaemonSet" }}
{{- $privileged := include "headrace.privileged" . }}
{{- $memory := include "headrace.mebibytes" .Values.memory | int64 }}
{{- $capacity := include "headrace.mebibytes" (.Values.storage.capacity | default "0") | int64 }}
{{- $memoryLimit := dig "limits" "memory" "" .Values.pod.resources }}
{{- $memoryLimit = kindIs "string" $memoryLimit | ternary $memoryLimit (int64 $memoryLimit | toString) }}
{{- $etcdUrls := join "," .Values.etcd.endpoints }}
{{- $problems := list }}
{{- with .Values }}
{{- $checks := list
  (list (lt $memory 64)
    "memory is below the 64Mi that a node needs")
  (list (and .hugePages (mod $memory (include "headrace.mebibytes" (.hugePages | default "2Mi"))))
    "memory must be a multiple of hugePages")
  (list (and .hugePages (contains "hugepages-" (toJson .pod.resources)))
    "hugePages and pod.resources both ask for huge pages; keep only hugePages")
  (list (and $memoryLimit (lt (include "headrace.mebibytes" $memoryLimit | int64) (include "headrace.nodeMebibytes" $ | int64)))
    (printf "pod.resources.limits.memory is below the %sMi that this value of memory needs" (include "headrace.nodeMebibytes" $)))

  (list (and $onHost .workload.pods)
    "workload.pods needs workload.kind=StatefulSet; a DaemonSet follows pod.nodeSelector")
  (list (and (not $onHost) (lt (include "headrace.pods" $ | int) (int .replicas)))
    "workload.pods is less than replicas, the number of nodes that hold each object")
  (list (and $onHost (or .storage.claim.size .storage.claim.storageClass))
    "storage.claim needs workload.kind=StatefulSet; a DaemonSet uses storage.hostPath")
  (list (and $onHost .storage.blockClaims.count)
    "storage.blockClaims.count needs workload.kind=StatefulSet; a DaemonSet uses storage.drives")
  (list (and (not $onHost) .storage.drives)
    "storage.drives needs workload.kind=DaemonSet; a StatefulSet uses storage.blockClaims")
  (list (and .storage.capacity .storage.drives)
    "storage.capacity sizes a cache file, but storage.drives are used whole; unset one")
  (list (and .storage.capacity .storage.blockClaims.count)
    "storage.capacity sizes a cache file, but storage.blockClaims are used whole; unset one")
  (list (and .storage.capacity (lt $capacity 32))
    "storage.capacity is below the 32Mi that a drive needs")
  (list (and (not $onHost) (ge $capacity (include "headrace.claimMebibytes" $ | int64)))
    "storage.capacity leaves the index no room in storage.claim.size")
  (list (and .zone.name .zone.nodeLabel)
    "zone.name and zone.nodeLabel both give the zone; unset one")

  (list (and (not .tls.enabled) (not .network.trusted))
    "tls.enabled=false sends tokens and objects in the clear, so it needs network.trusted=true")
  (list (and (not .tls.enabled) (or .tls.existingSecret .tls.name .gateway.existingSecret))
    "tls.existingSecret, tls.name and gateway.existingSecret need tls.enabled=true")
  (list (and .tls.name (not .tls.existingSecret))
    "tls.name needs tls.existingSecret; a generated certificate names the Service")
  (list (and .network.policy.enabled .network.hostNetwork)
    "network.policy.enabled cannot select pods that have network.hostNetwork; use the machines' firewall")
  (list (and (not .network.policy.enabled) (or .network.policy.clients .network.policy.scrapers))
    "network.policy.clients and network.policy.scrapers restrict nothing without network.policy.enabled=true")
  (list (and $privileged .security.seccompProfile)
    "security.seccompProfile does not bind the privileged pod that devices in storage.drives need")

  (list (and .rdma.enabled (not .network.trusted))
    "rdma.enabled needs network.trusted=true, because RDMA is not encrypted")
  (list (and .rdma.enabled (not .rdma.resources) (not $privileged))
    "rdma.enabled needs rdma.resources, or the pod gets no RDMA device")
  (list (and (not .rdma.enabled) (or .rdma.resources .rdma.devices .rdma.trafficClass (not (kindIs "invalid" .rdma.gidIndex))))
    "rdma.resources, rdma.devices, rdma.gidIndex and rdma.trafficClass need rdma.enabled=true")

  (list (and .etcd.bundled .etcd.endpoints)
    "etcd.endpoints names an external etcd, so it needs etcd.bundled=false")
  (list (and (not .etcd.bundled) (not .etcd.endpoints))
    "etcd.bundled=false needs etcd.endpoints")
  (list (and .etcd.bundled (or .etcd.userSecret (not .etcd.clientCertificate)))
    "etcd.userSecret and etcd.clientCertificate=false need etcd.bundled=false; the bundled etcd admits by certificate")
  (list (and (contains "https://" $etcdUrls) (not .etcd.existingSecret))
    "https in etcd.endpoints needs etcd.existingSecret, with the CA that signed etcd's certificate")
  (list (and (contains "http://" $etcdUrls) .etcd.existingSecret)
    "etcd.existingSecret needs https in all of etcd.endpoints")
  (list (and (contains "http://" $etcdUrls) (not .network.trusted))
    "http in etcd.endpoints is not encrypted, so it needs network.trusted=true")

  (list (and .monitoring.alerts (not .monitoring.podMonitor))
    "monitoring.alerts needs monitoring.podMonitor=true, whose job the rules select")
}}
{{- range $checks }}
{{- if first . }}{{ $problems = append $problems (last .) }}{{ end }}
{{- end }}
{{- end }}

{{- $fixed := dict
  "workload.kind" .Values.workload.kind
  "etcd.prefix" .Values.etcd.prefix
  "etcd.members" (ternary (toString .Values.etcd.members) "" .Values.etcd.bundled)
}}
{{- range $key, $installed := (lookup "v1" "ConfigMap" .Release.Namespace (print (include "headrace.name" .) "-fixed")).data }}
{{- $wanted := get $fixed $key }}
{{- if and $installed $wanted (ne $installed $wanted) }}
{{- $problems = append $problems (printf "%s was fixed at %s when this release was installed; keep that, or install another release" $key $installed) }}
{{- end }}
{{- end }}

{{- if $problems }}{{ join "\n" $problems | fail }}{{ end }}
# The values that an upgrade must not change.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "headrace.metadata" (list . "-fixed" "") | nindent 2 }}
data:
  {{- toYaml $fixed | nindent 2 }}
