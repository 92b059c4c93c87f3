# One prefill and one decode worker on 80 GB GPUs, which the model fits with FP8 experts.
model:
  quantization: fp8
  maxModelLen: 262144
  volume:
    create: true # Needs a default storage class with ReadWriteMany.
  download:
    enabled: true
transport:
  rdmaResource: rdma/hca_shared_devices_a
