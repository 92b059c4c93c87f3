{{- range $role := include "deltad.pools" . | splitList " " }}
{{- $self := list $ $role }}
{{- $pool := get $.Values $role }}
{{- $workload := include "deltad.workload" $self | fromYaml }}
{{- $replicas := include "deltad.replicas" $self }}
---
apiVersion: {{ $workload.apiVersion }}
kind: {{ $workload.kind }}
metadata:
  name: {{ $workload.name }}
  labels: {{- include "deltad.labels" $self | nindent 4 }}
  {{- if not $replicas }}
  annotations: { deltad/replicas: autoscaled }
  {{- end }}
spec:
  {{- with $replicas }}
  replicas: {{ . }}
  {{- end }}
  {{- /* With no surge, since a new pod needs the GPU that an old one holds. */}}
  {{- if include "deltad.isGrouped" $pool }}
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: { maxSurge: 0, maxUnavailable: 1 }
  leaderWorkerTemplate:
    size: {{ include "deltad.groupSize" $pool }}
    # The ranks end together by themselves. New pods would lose the logs that say why.
    restartPolicy: None
    workerTemplate: {{- include "deltad.workerPod" $self | nindent 6 }}
  {{- else }}
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  {{- include "deltad.progressDeadline" $ | nindent 2 }}
  minReadySeconds: 10 # For the coordinators to find a worker before the next one is replaced.
  selector:
    matchLabels: {{- include "deltad.selector" $self | nindent 6 }}
  template: {{- include "deltad.workerPod" $self | nindent 4 }}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "deltad.name" $ }}-{{ $role }}
  labels: {{- include "deltad.labels" $self | nindent 4 }}
spec:
  clusterIP: None # The name stands for every worker that is ready.
  selector: {{- include "deltad.selector" $self | nindent 4 }}
  ports:
    - { name: worker, port: 50052 }
{{- end }}
