{{- range $use, $volume := dict "model" .Values.model.volume "contexts" .Values.savedContexts }}
{{- if $volume.create }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "deltad.name" $ }}-{{ $use }}
  labels: {{- include "deltad.labels" (list $ $use) | nindent 4 }}
  annotations: { helm.sh/resource-policy: keep }
spec:
  accessModes: [{{ $volume.accessMode }}]
  resources:
    requests: { storage: {{ $volume.size }} }
  {{- with $volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
