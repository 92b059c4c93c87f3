{{/* A worker's pod. Takes (list $ ROLE). */}}
{{- define "deltad.workerPod" -}}
{{- $root := first . }}
{{- $role := last . }}
{{- $pool := get $root.Values $role }}
{{- $model := $root.Values.model }}
{{- $transport := $root.Values.transport }}
{{- $contexts := include "deltad.contextsClaim" $root }}
{{- $rdma := eq $transport.kind "rdma" }}
{{- $limits := dict }}
{{- if eq $root.Values.device "cuda" }}{{ $_ := set $limits $root.Values.gpuResource 1 }}{{ end }}
{{- if $rdma }}{{ $_ := set $limits $transport.rdmaResource 1 }}{{ end -}}
metadata:
  labels: {{- include "deltad.labels" . | nindent 4 }}
  annotations: {{ toJson $pool.podAnnotations }}
spec:
  {{- include "deltad.podBasics" $root | nindent 2 }}
  {{- include "deltad.placement" $pool | nindent 2 }}
  {{- include "deltad.awaitModel" $root | nindent 2 }}
  {{- with $root.Values.runtimeClassName }}
  runtimeClassName: {{ quote . }}
  {{- end }}
  terminationGracePeriodSeconds: {{ add $root.Values.drainSeconds 20 }}
  containers:
    - name: worker
      {{- include "deltad.image" $root | nindent 6 }}
      command:
        {{- if $rdma }}
        # Kubernetes grants a non-root process no capability, so the image has a launcher that
        # passes IPC_LOCK on. That clears the library path, where some clouds put the driver.
        - /usr/libexec/deltad/setpriv
        - --inh-caps=+ipc_lock
        - --ambient-caps=+ipc_lock
        - env
        - {{ printf "LD_LIBRARY_PATH=%s" ($pool.env.LD_LIBRARY_PATH | default "/usr/local/nvidia/lib64") | quote }}
        {{- end }}
        - deltad-worker
      args:
        {{- include "deltad.sharedArgs" $root | nindent 8 }}
        - --role={{ $role }}
        - --listen=0.0.0.0:50052
        - --health=0.0.0.0:8001
        - --device={{ $root.Values.device }}
        - --transport={{ $transport.kind }}
        {{- with $transport.interface | default (ternary "" "eth0" $rdma) }}
        - {{ printf "--transport-interface=%s" . | quote }}
        {{- end }}
        {{- if gt (int $pool.expertParallel) 1 }}
        - --expert-parallel={{ int $pool.expertParallel }}
        {{- else if gt (int $pool.stages) 1 }}
        - --prefill-stages={{ int $pool.stages }}
        {{- end }}
        {{- if include "deltad.isGrouped" $pool }}
        - --group-leader=$(LWS_LEADER_ADDRESS):50053
        - --group-rank=$(LWS_WORKER_INDEX)
        {{- /* Sooner than the start-up probe, so that the log names the rank that is absent. */}}
        - --group-timeout={{ div $root.Values.startupSeconds 2 }}
        {{- end }}
        {{- if eq $model.quantization "fp8" }}
        - --quantization=fp8
        {{- end }}
        {{- if eq $model.kvCacheDtype "fp8" }}
        - --kv-cache-dtype=fp8
        {{- end }}
        {{- if $model.syntheticWeights }}
        - --synthetic-weights
        {{- end }}
        {{- if $contexts }}
        - --state-dir=/var/lib/deltad/contexts
        {{- end }}
        {{- range $pool.extraArgs }}
        - {{ quote . }}
        {{- end }}
      {{- include "deltad.env" $pool.env | nindent 6 }}
      ports:
        - { name: worker, containerPort: 50052 }
        - { name: health, containerPort: 8001 }
      startupProbe:
        httpGet: { path: /health, port: health }
        periodSeconds: 2
        failureThreshold: {{ div $root.Values.startupSeconds 2 }}
      readinessProbe:
        httpGet: { path: /health, port: health }
        periodSeconds: 2
      livenessProbe: # Fails when a step is overdue, and not while a long prefill moves on.
        httpGet: { path: /livez, port: health }
        timeoutSeconds: 5
      resources: {{ merge (deepCopy $pool.resources) (dict "limits" $limits) | toJson }}
      {{- include "deltad.confinement" (ternary (list "IPC_LOCK") list $rdma) | nindent 6 }}
      volumeMounts:
        {{- include "deltad.sharedMounts" $root | nindent 8 }}
        - { name: shm, mountPath: /dev/shm }
        {{- if $contexts }}
        - { name: contexts, mountPath: /var/lib/deltad }
        {{- end }}
  volumes:
    {{- include "deltad.sharedVolumes" $root | nindent 4 }}
    - name: shm
      emptyDir: { medium: Memory, sizeLimit: {{ $pool.sharedMemory }} }
    {{- with $contexts }}
    - name: contexts
      persistentVolumeClaim: { claimName: {{ quote . }} }
    {{- end }}
{{- end }}
