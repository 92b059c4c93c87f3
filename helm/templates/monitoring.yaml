{{- $name := include "deltad.name" . }}
{{- $monitoring := .Values.monitoring }}
{{- $labels := merge (include "deltad.labels" (list . "monitoring") | fromYaml) $monitoring.labels }}
{{- if $monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "deltad.selector" (list . "coordinator") | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: 15s
      {{- with .Values.tls.existingSecret }}
      scheme: https
      tlsConfig:
        serverName: {{ quote $.Values.tls.serverName }}
        {{- if $.Values.tls.privateAuthority }}
        ca:
          secret: { name: {{ quote . }}, key: ca.crt }
        {{- end }}
      {{- end }}
{{- end }}
{{- if $monitoring.alerts }}
{{- $ours := printf "{namespace=%q,service=%q}" .Release.Namespace $name }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  groups:
    - name: {{ $name }}
      rules:
        - alert: DeltadDown
          expr: absent(up{{ $ours }} == 1)
          for: 2m
          labels: { severity: critical }
          annotations: { summary: No coordinator of {{ $name }} answers. }
        - alert: DeltadNoWorkers
          expr: sum(deltad_workers{{ $ours }}) == 0
          for: 5m
          labels: { severity: critical }
          annotations: { summary: No worker of {{ $name }} is in service. }
        - alert: DeltadDamagedState
          expr: sum(increase(deltad_digest_failures_total{{ $ours }}[15m])) > 0
          labels: { severity: critical }
          annotations: { summary: State arrived damaged and was redone. Suspect a link or a GPU. }
        - alert: DeltadRecoveries
          expr: sum(increase(deltad_recoveries_total{{ $ours }}[5m])) > 0
          for: 15m
          labels: { severity: warning }
          annotations: { summary: Workers or hand-offs keep failing. Run deltactl doctor. }
        - alert: DeltadPrefillBacklog
          expr: max(deltad_prefill_backlog_seconds{{ $ours }}) > 30
          for: 10m
          labels: { severity: warning }
          annotations: { summary: Prompts wait for prefill. Add prefill workers. }
        - alert: DeltadCacheFull
          expr: max(vllm:kv_cache_usage_perc{{ $ours }}) > 0.95
          for: 10m
          labels: { severity: warning }
          annotations: { summary: Requests wait for memory. Add decode workers. }
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{ merge (deepCopy $labels) (dict "grafana_dashboard" "1") | toJson }}
data:
  deltad.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
