{{- $name := include "deltad.name" . }}
{{- $model := .Values.model }}
{{- $transport := .Values.transport }}
{{- $contexts := include "deltad.contextsClaim" . }}
{{- $rdma := eq $transport.kind "rdma" }}
{{- range $role := include "deltad.pools" . | splitList " " }}
{{- $self := list $ $role }}
{{- $pool := get $.Values $role }}
{{- $limits := dict }}
{{- if eq $.Values.device "cuda" }}{{ $_ := set $limits $.Values.gpuResource 1 }}{{ end }}
{{- if $rdma }}{{ $_ := set $limits $transport.rdmaResource 1 }}{{ end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-{{ $role }}
  labels: {{- include "deltad.labels" $self | nindent 4 }}
spec:
  {{- if not $pool.autoscaling.enabled }}
  replicas: {{ int $pool.replicas }}
  {{- end }}
  strategy: # A new pod needs the GPU that an old one holds.
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  {{- include "deltad.progressDeadline" $ | nindent 2 }}
  minReadySeconds: 10 # For the coordinators to find a worker before the next one is replaced.
  selector:
    matchLabels: {{- include "deltad.selector" $self | nindent 6 }}
  template:
    metadata:
      labels: {{- include "deltad.labels" $self | nindent 8 }}
      annotations: {{ toJson $pool.podAnnotations }}
    spec:
      {{- include "deltad.podBasics" $ | nindent 6 }}
      {{- include "deltad.placement" $pool | nindent 6 }}
      {{- include "deltad.awaitModel" $ | nindent 6 }}
      {{- with $.Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add $.Values.drainSeconds 20 }}
      containers:
        - name: worker
          {{- include "deltad.image" $ | nindent 10 }}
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
            {{- include "deltad.sharedArgs" $ | nindent 12 }}
            - --role={{ $role }}
            - --listen=0.0.0.0:50052
            - --health=0.0.0.0:8001
            - --device={{ $.Values.device }}
            - --transport={{ $transport.kind }}
            {{- with $transport.interface | default (ternary "" "eth0" $rdma) }}
            - {{ printf "--transport-interface=%s" . | quote }}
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
          {{- include "deltad.env" $pool.env | nindent 10 }}
          ports:
            - { name: worker, containerPort: 50052 }
            - { name: health, containerPort: 8001 }
          startupProbe:
            httpGet: { path: /health, port: health }
            periodSeconds: 2
            failureThreshold: {{ div $.Values.startupSeconds 2 }}
          readinessProbe:
            httpGet: { path: /health, port: health }
            periodSeconds: 2
          livenessProbe: # Fails when a step is overdue, and not while a long prefill moves on.
            httpGet: { path: /livez, port: health }
            timeoutSeconds: 5
          resources: {{ merge (deepCopy $pool.resources) (dict "limits" $limits) | toJson }}
          {{- include "deltad.confinement" (ternary (list "IPC_LOCK") list $rdma) | nindent 10 }}
          volumeMounts:
            {{- include "deltad.sharedMounts" $ | nindent 12 }}
            - { name: shm, mountPath: /dev/shm }
            {{- if $contexts }}
            - { name: contexts, mountPath: /var/lib/deltad }
            {{- end }}
      volumes:
        {{- include "deltad.sharedVolumes" $ | nindent 8 }}
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: {{ $pool.sharedMemory }} }
        {{- with $contexts }}
        - name: contexts
          persistentVolumeClaim: { claimName: {{ quote . }} }
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-{{ $role }}
  labels: {{- include "deltad.labels" $self | nindent 4 }}
spec:
  clusterIP: None # The name stands for every worker that is ready.
  selector: {{- include "deltad.selector" $self | nindent 4 }}
  ports:
    - { name: worker, port: 50052 }
{{- end }}
