{{- $name := include "deltad.name" . }}
{{- $tls := .Values.tls }}
{{- $private := and $tls.existingSecret $tls.privateAuthority }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}-test
  labels: {{- include "deltad.labels" (list . "test") | nindent 4 }}
  annotations: { helm.sh/hook: test }
spec:
  {{- include "deltad.podBasics" . | nindent 2 }}
  nodeSelector: {{ toJson .Values.coordinator.nodeSelector }}
  tolerations: {{ toJson .Values.coordinator.tolerations }}
  restartPolicy: Never
  containers:
    - name: generate
      {{- include "deltad.image" . | nindent 6 }}
      command: [deltactl, generate]
      args:
        - --server={{ $name }}.{{ .Release.Namespace }}.svc:{{ int .Values.service.grpcPort }}
        - --api-key-file=/run/deltad/keys/api-key
        {{- if $tls.existingSecret }}
        - --tls-ca={{ $private | empty | ternary "/etc/ssl/certs/ca-certificates.crt" "/run/deltad/tls/ca.crt" }}
        - --tls-server-name={{ $tls.serverName }}
        {{- end }}
        - --max-tokens=32
        - --temperature=0
        - --timings
        - Who are you?
      {{- include "deltad.confinement" list | nindent 6 }}
      volumeMounts:
        - { name: keys, mountPath: /run/deltad/keys, readOnly: true }
        {{- if $private }}
        - { name: tls, mountPath: /run/deltad/tls, readOnly: true }
        {{- end }}
  volumes:
    - name: keys
      secret:
        secretName: {{ include "deltad.keysSecret" . | quote }}
        items: [{ key: api-key, path: api-key }]
        defaultMode: 0440
    {{- if $private }}
    - name: tls
      secret:
        secretName: {{ quote $tls.existingSecret }}
        items: [{ key: ca.crt, path: ca.crt }]
    {{- end }}
