# GPU machines on premises, with raw NVMe drives and a RoCE network. RDMA is not encrypted; all else still is.
#
# Each machine needs the two labels below, 16,384 huge pages (sysctl vm.nr_hugepages, then restart the kubelet), and a
# device plugin that offers rdma/hca_shared. Put your drives' model in the glob.
replicas: 2
memory: 32Gi
hugePages: 2Mi

storage:
  drives: ["/dev/disk/by-id/nvme-MODEL*"]

zone:
  nodeLabel: example.com/rack

network:
  hostNetwork: true # a RoCE address belongs to the machine's interface
  trusted: true

rdma:
  enabled: true
  resources: {rdma/hca_shared: 1}
  trafficClass: 104 # DSCP 26

pod:
  nodeSelector: {example.com/headrace: "true"}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
  resources:
    requests: {cpu: 8}
