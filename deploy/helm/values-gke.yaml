# For GKE Standard nodes whose driver GKE installs.

# GKE hands the driver only to pods that request a GPU, so this one takes it from the node.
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
