{{- $name := include "deltad.name" . }}
{{- $pools := include "deltad.pools" . | splitList " " }}
{{- range append $pools "coordinator" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-{{ . }}
  labels: {{- include "deltad.labels" (list $ .) | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "deltad.selector" (list $ .) | nindent 6 }}
{{- end }}
{{- range $role := $pools }}
{{- $pool := get $.Values $role }}
{{- if $pool.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}-{{ $role }}
  labels: {{- include "deltad.labels" (list $ $role) | nindent 4 }}
spec:
  scaleTargetRef: {{ include "deltad.workload" (list $ $role) }}
  minReplicas: {{ int $pool.replicas }}
  maxReplicas: {{ int $pool.autoscaling.maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: {{ quote $pool.autoscaling.metric }}
          selector:
            matchLabels: { service: {{ $name }} }
        target: { type: Value, value: {{ quote $pool.autoscaling.target }} }
  behavior: # A worker takes minutes to start, and takes its cache with it when it goes.
    scaleUp:
      policies: [{ type: Pods, value: 1, periodSeconds: 120 }]
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{ type: Pods, value: 1, periodSeconds: 300 }]
{{- end }}
{{- end }}
