# For nodes that NVIDIA's GPU Operator manages.

# The Operator's runtime class injects the driver. If you use the Operator's NRI plugin, there is no
# such class: see docs/kubernetes.md.
runtimeClassName: nvidia

env:
  # With Dynamic Resource Allocation, these pods of the Operator hold admin-access claims on GPUs
  # that they do not use.
  TOPO_GPU_IGNORE_WORKLOADS: nvidia-dcgm-*,nvidia-dra-validator-*

# The Operator sets this label on GPU nodes, even if its own DCGM exporter is off, and changes it
# during a driver upgrade or a MIG change. That removes the exporter's pod, which releases the
# driver. The next pod gets the new driver's library.
nodeSelector:
  nvidia.com/gpu.deploy.dcgm-exporter: "true"
