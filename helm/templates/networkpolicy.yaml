{{- define "deltad.anyWorker" -}}
matchLabels:
  app.kubernetes.io/name: deltad
  app.kubernetes.io/instance: {{ quote .Release.Name }}
matchExpressions:
  - { key: app.kubernetes.io/component, operator: In, values: [prefill, decode] }
{{- end }}
{{- if .Values.networkPolicy.enabled }}
{{- $name := include "deltad.name" . }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-workers
  labels: {{- include "deltad.labels" (list . "cluster") | nindent 4 }}
spec:
  podSelector: {{- include "deltad.anyWorker" . | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "deltad.selector" (list . "coordinator") | nindent 14 }}
      ports: [{ port: 50052 }]
    - from:
        - podSelector: {{- include "deltad.anyWorker" . | nindent 12 }}
      {{- /* UCX picks its own TCP ports. */}}
      {{- if ne .Values.transport.kind "tcp" }}
      ports: [{ port: 50052 }]
      {{- end }}
{{- range $role := include "deltad.pools" . | splitList " " }}
{{- if include "deltad.isGrouped" (get $.Values $role) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-{{ $role }}-group
  labels: {{- include "deltad.labels" (list $ $role) | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "deltad.selector" (list $ $role) | nindent 6 }}
  policyTypes: [Ingress]
  ingress: # Any port: beside the leader's 50053, NCCL picks its own.
    - from:
        - podSelector:
            matchLabels: {{- include "deltad.selector" (list $ $role) | nindent 14 }}
{{- end }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-coordinator
  labels: {{- include "deltad.labels" (list . "coordinator") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "deltad.selector" (list . "coordinator") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 8000 }, { port: 50051 }]
      {{- with .Values.networkPolicy.clients }}
      from:
        {{- toYaml . | nindent 8 }}
        - podSelector:
            matchLabels: {{- include "deltad.selector" (list $ "test") | nindent 14 }}
      {{- end }}
{{- end }}
