{{- if not .Values.auth.existingSecret }}
{{- $name := include "deltad.keysSecret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "deltad.labels" (list . "coordinator") | nindent 4 }}
  {{- if include "deltad.contextsClaim" . }}
  annotations: { helm.sh/resource-policy: keep } # Saved contexts open only with the key that made them.
  {{- end }}
data:
  {{- range list "api-key" "admin-key" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
{{- if not .Values.auth.existingClusterSecret }}
{{- $name := include "deltad.clusterSecret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}
  labels: {{- include "deltad.labels" (list . "cluster") | nindent 4 }}
data:
  {{- if $kept }}
  {{- toYaml $kept | nindent 2 }}
  {{- else }}
  {{- /* The authority's key is dropped, so nothing can sign a second certificate. */}}
  {{- $authority := genCA (printf "%s authority" $name | trunc 64) 3650 }}
  {{- $leaf := genSignedCert "deltad-cluster" nil (list "deltad-cluster") 3650 $authority }}
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $leaf.Cert }}
  tls.key: {{ b64enc $leaf.Key }}
  {{- end }}
{{- end }}
