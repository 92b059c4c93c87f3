# Million-token contexts on H200s across nodes. Four stages share each prompt, and decode workers
# split the experts in fours, which leaves most of their memory to contexts. Needs LeaderWorkerSet.
model:
  maxModelLen: 1048576
  volume:
    existingClaim: kimi-linear
transport:
  rdmaResource: rdma/hca_shared_devices_a
coordinator:
  replicas: 3
  resources:
    requests: { cpu: "4", memory: 8Gi }
prefill:
  replicas: 2
  stages: 4
  nodeSelector: { nvidia.com/gpu.product: NVIDIA-H200 }
  autoscaling: { enabled: true, maxReplicas: 4, target: "30" }
decode:
  replicas: 2
  expertParallel: 4
  nodeSelector: { nvidia.com/gpu.product: NVIDIA-H200 }
  autoscaling: { enabled: true, maxReplicas: 4 }
savedContexts:
  create: true
  size: 1Ti
drainSeconds: 600 # A million tokens take minutes to prefill.
monitoring:
  serviceMonitor: true
  alerts: true
  dashboard: true
