# The demo model that is in the CPU image, on any cluster. State moves over the pod network.
device: cpu
model:
  path: /usr/share/deltad/demo
  servedName: deltad-demo
transport:
  kind: tcp
coordinator:
  replicas: 1
  disaggregateAbove: 0 # So that even a greeting crosses between the pools.
  resources:
    requests: { cpu: 250m, memory: 256Mi }
prefill: &pool
  resources:
    requests: { cpu: 500m, memory: 1Gi }
  extraArgs: [--cache-bytes=512M]
decode: *pool
startupSeconds: 60
drainSeconds: 30
