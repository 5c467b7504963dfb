# For GKE Standard nodes whose driver GKE installs.

# GKE gives the driver only to pods that request a GPU, so the exporter mounts it from the node.
privilege: full
hostDriver:
  path: /home/kubernetes/bin/nvidia
  library: lib64/libnvidia-ml.so.1

affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - key: cloud.google.com/gke-accelerator
              operator: Exists
