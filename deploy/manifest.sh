#!/bin/sh
# Prints the plain manifest. After a change to the chart: deploy/manifest.sh >deploy/kubernetes.yaml
set -eu
chart=$(dirname "$0")/helm/topo-exporter
daemonset=$(helm template topo-exporter "$chart" --namespace topo-exporter \
    --set image.repository=localhost/topo-exporter --show-only templates/daemonset.yaml)
cat <<MANIFEST
# Generated from the Helm chart by deploy/manifest.sh. Replace the image with the one that you pushed.
apiVersion: v1
kind: Namespace
metadata:
  name: topo-exporter
  labels:
    # hostPID and the kubelet's socket are outside the baseline profile.
    pod-security.kubernetes.io/enforce: privileged
MANIFEST
printf '%s\n' "$daemonset" | grep -Ev '^# Source:|app\.kubernetes\.io/managed-by:'
