# The comment above a value describes it, and a line that starts with @schema narrows it.
# After a change, run helm/generate.py to rewrite values.schema.json and README.md.

# How many nodes hold each object; this is not the number of pods. An upgrade changes it while the cluster serves.
# @schema {minimum: 1, maximum: 3}
replicas: 1
# Each node's memory for transfers and for the chunks that are read most.
# @schema size
memory: 1Gi
# Takes `memory` from the machine's reserved pages of this size, `2Mi` or `1Gi`. Empty uses transparent huge pages.
# @schema {enum: ["", 2Mi, 1Gi]}
hugePages: ""
# Threads that move payload. By default half the cores, up to 16.
# @schema {type: [integer, "null"], minimum: 1}
workers: null
# How long an absent node keeps its place, before its share is rebuilt elsewhere.
# @schema {pattern: "^([0-9]+ ?(s|m|min|h|d) ?)+$"}
grace: 10m

image:
  # Where you pushed the image that the Dockerfile builds.
  # @schema {minLength: 1}
  repository: headrace
  # By default the chart's `appVersion`.
  tag: ""
  # When to pull it.
  # @schema {enum: [Always, IfNotPresent, Never]}
  pullPolicy: IfNotPresent
  # Names of Secrets for the registry.
  # @schema {items: {type: string}}
  pullSecrets: []

workload:
  # A `DaemonSet` on each machine's own storage, or a `StatefulSet` on volume claims. Fixed at install.
  # @schema {enum: [DaemonSet, StatefulSet]}
  kind: DaemonSet
  # A StatefulSet's number of nodes, by default 3.
  # @schema {type: [integer, "null"], minimum: 1}
  pods: null
  # Lets evictions take only one pod at a time from each StatefulSet. They never take a DaemonSet's.
  disruptionBudget: true

storage:
  # A DaemonSet keeps its index, and its cache file, in `NAMESPACE/NAME` under this folder of the machine.
  # @schema {pattern: "^/"}
  hostPath: /var/lib/headrace
  # The size of the cache file, where there are no drives. By default 10Gi, or 90% of a claim.
  # @schema optionalSize
  capacity: ""
  # For a DaemonSet: globs of the machine's blank devices, or of files that user 65532 owns. Any under `/dev` make the pod privileged.
  # @schema {items: {type: string, pattern: "^/[^/*?\\[,]+/[^,]+$"}}
  drives: []
  claim:
    # For a StatefulSet: the volume for the index and the cache file, by default 100Gi.
    # @schema optionalSize
    size: ""
    # Its storage class, if not the default one.
    storageClass: ""
  blockClaims:
    # For a StatefulSet: how many raw block volumes each node gets, in place of a cache file.
    # @schema {minimum: 0}
    count: 0
    # The size of each.
    # @schema size
    size: 100Gi
    # Their storage class, if not the default one.
    storageClass: ""

zone:
  # The label of Kubernetes nodes that names their zone or rack, such as `topology.kubernetes.io/zone`. Replicas go to different zones.
  # @schema {pattern: "^[A-Za-z0-9._/-]*$"}
  nodeLabel: ""
  # One zone for all of this release's nodes, where several releases make one cluster.
  name: ""

network:
  # The gRPC port. Data and metrics take the next two.
  # @schema {minimum: 1024, maximum: 65533}
  port: 7400
  # Runs the nodes in the machines' own network.
  hostNetwork: false
  # Declares that only trusted hosts can reach or observe the network, which allows RDMA and plain TCP.
  trusted: false
  # The cluster's DNS suffix.
  # @schema {minLength: 1}
  clusterDomain: cluster.local
  policy:
    # Admits only the peers below to nodes and gateway, and only the nodes to etcd.
    enabled: false
    # NetworkPolicy peers that may use the cache. By default the pods of this namespace.
    # @schema {items: {type: object}}
    clients: []
    # NetworkPolicy peers that may read metrics. By default the pods of this namespace.
    # @schema {items: {type: object}}
    scrapers: []

rdma:
  # Serves RDMA too. It is never encrypted, so it needs `network.trusted`.
  enabled: false
  # What to ask of the RDMA device plugin, such as `{rdma/hca_shared: 1}`.
  resources: {}
  # The NICs to use, such as `[mlx5_0, "mlx5_1:2"]`. By default all that work.
  # @schema {items: {type: string}}
  devices: []
  # The entry of each NIC's GID table. By default it is chosen by address.
  # @schema {type: [integer, "null"], minimum: 0, maximum: 255}
  gidIndex: null
  # The traffic class on RoCE: four times the DSCP value of the switches' lossless class.
  # @schema {minimum: 0, maximum: 255}
  trafficClass: 0

token:
  # A Secret whose key `token` holds the token with every right. By default one is generated.
  existingSecret: ""

tls:
  # Encrypts both planes and the gateway. Turning it off needs `network.trusted`.
  enabled: true
  # A Secret with the nodes' `tls.crt`, `tls.key` and `ca.crt`. By default one is generated, valid for ten years.
  existingSecret: ""
  # The name in that certificate. By default the Service's, `NAME.NAMESPACE.svc`.
  name: ""

security:
  # Gives the node `CAP_IPC_LOCK`, to pass the locked-memory limit. Without it reads cost more CPU.
  lockMemory: true
  # A seccomp profile on the machines that allows io_uring. Without one the node is unconfined, because the runtimes' default forbids io_uring.
  seccompProfile: ""

etcd:
  # Runs an etcd that admits only this release's certificate.
  bundled: true
  # The URLs of an external etcd.
  # @schema {items: {type: string, pattern: "^https?://[^,]+$"}}
  endpoints: []
  # Where in etcd this cluster keeps its keys. Fixed at install.
  # @schema {minLength: 1}
  prefix: /headrace
  # A Secret with `ca.crt`, `tls.crt` and `tls.key` for etcd. For the bundled one it is generated by default.
  existingSecret: ""
  # Whether nodes show that certificate to etcd. If not, the Secret needs only `ca.crt`.
  clientCertificate: true
  # A Secret with the `username` and `password` for an external etcd.
  userSecret: ""
  # The bundled etcd's number of members. Fixed at install.
  # @schema {enum: [1, 3, 5]}
  members: 3
  # Its image.
  # @schema {minLength: 1}
  image: gcr.io/etcd-development/etcd:v3.5.21
  claim:
    # The volume of each member.
    # @schema size
    size: 4Gi
    # Its storage class, if not the default one.
    storageClass: ""
  # Each member's resources.
  # @schema {type: object}
  resources:
    requests: {cpu: 100m, memory: 512Mi}
  # The machines that it may run on.
  nodeSelector: {}
  # The taints that it tolerates.
  tolerations: []

gateway:
  # Runs the S3 gateway.
  enabled: false
  # Its number of pods.
  # @schema {minimum: 1}
  pods: 2
  # Its port.
  # @schema {minimum: 1024, maximum: 65535}
  port: 7480
  # The type of its Service.
  # @schema {enum: [ClusterIP, NodePort, LoadBalancer]}
  serviceType: ClusterIP
  # A Secret with its `tls.crt` and `tls.key`. By default one is generated, with a CA of its own.
  existingSecret: ""
  # A Secret whose key `token` may read every bucket, which is all that it needs. By default it has the token with every right.
  tokenSecret: ""
  # Each pod's resources.
  # @schema {type: object}
  resources:
    requests: {cpu: 100m, memory: 768Mi}
  # The machines that it may run on.
  nodeSelector: {}
  # The taints that it tolerates.
  tolerations: []

log:
  # A level, or a filter such as `info,headrace_store=debug`. Empty leaves the node's default.
  filter: ""
  # The form of each line.
  # @schema {enum: [json, text]}
  format: json

monitoring:
  # Creates a PodMonitor, for the Prometheus Operator.
  podMonitor: false
  # Creates a PrometheusRule with the alerts. It needs `monitoring.podMonitor`.
  alerts: false
  # Labels by which your Prometheus selects those two.
  labels: {}
  # Creates a ConfigMap with the dashboard, labelled for Grafana's sidecar.
  dashboard: false
  # Where nodes send metrics and traces over OTLP. Other `OTEL_*` settings go in `pod.env`.
  # @schema {pattern: "^(https?://.+)?$"}
  otlpEndpoint: ""

pod:
  # The node's resources, over the requests that the chart derives from `memory`, `hugePages` and `rdma.resources`.
  resources: {}
  # The machines that run a node.
  nodeSelector: {}
  # The taints that nodes tolerate.
  tolerations: []
  # The nodes' affinity. By default a StatefulSet's pods prefer different machines.
  affinity: {}
  # How a StatefulSet's pods are spread.
  topologySpreadConstraints: []
  # The priority class of all pods.
  priorityClassName: ""
  # Annotations of all pods. Changing one replaces them, one at a time.
  annotations: {}
  # Labels of all pods.
  labels: {}
  # More variables for the node, such as an origin's credentials.
  # @schema {items: {type: object}}
  env: []
  # More flags for the node.
  # @schema {items: {type: string}}
  args: []
  # More volumes, such as a file origin.
  # @schema {items: {type: object}}
  volumes: []
  # Where the node mounts them.
  # @schema {items: {type: object}}
  volumeMounts: []

serviceAccount:
  # Annotations of the nodes' ServiceAccount, such as the cloud role that may read an origin.
  annotations: {}

# The start of every resource's name. By default the release's name, with `-headrace` unless it has that word.
# @schema {pattern: "^([a-z]([a-z0-9-]*[a-z0-9])?)?$", maxLength: 40}
fullnameOverride: ""
