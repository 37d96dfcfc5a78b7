# Cloud machines with instance NVMe, here on EKS. Traffic is TLS over TCP.
#
# The glob names instance storage by model, so it never matches a boot or network disk. The drives must be blank: turn
# off whatever formats them at boot. On GKE use local SSDs as raw block storage, /dev/disk/by-id/google-local-nvme-ssd-*.
replicas: 2 # stopping an instance erases its drives
memory: 16Gi

storage:
  drives: ["/dev/disk/by-id/nvme-Amazon_EC2_NVMe_Instance_Storage_*"]

zone:
  nodeLabel: topology.kubernetes.io/zone

network:
  policy:
    enabled: true
    clients:
      - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: training}}
    scrapers:
      - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}

pod:
  nodeSelector: {node.kubernetes.io/instance-type: i4i.8xlarge}
  resources:
    requests: {cpu: 8}

serviceAccount:
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/read-origins

monitoring: {podMonitor: true, alerts: true, dashboard: true}
