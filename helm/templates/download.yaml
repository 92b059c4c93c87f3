{{- define "deltad.downloadPod" -}}
{{- $download := .Values.model.download -}}
metadata:
  labels: {{- include "deltad.selector" (list . "download") | nindent 4 }}
spec:
  {{- include "deltad.podBasics" . | nindent 2 }}
  nodeSelector: {{ toJson .Values.coordinator.nodeSelector }}
  tolerations: {{ toJson .Values.coordinator.tolerations }}
  restartPolicy: OnFailure
  containers:
    - name: download
      image: {{ quote $download.image }}
      command:
        - sh
        - -ec
        - |
          [ ! -e "$4" ] || exit 0
          python3 -m venv /tmp/hub
          /tmp/hub/bin/pip install --quiet --no-cache-dir 'huggingface_hub>=1,<2'
          /tmp/hub/bin/hf download "$1" --revision "$2" --local-dir "$3"
          touch "$4"
        - sh
      args: {{ list $download.repo $download.revision .Values.model.path (include "deltad.downloadMark" .) | toJson }}
      env:
        - { name: HOME, value: /tmp }
        {{- with $download.tokenSecret }}
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef: { name: {{ quote . }}, key: token }
        {{- end }}
      resources:
        requests: { cpu: "1", memory: 2Gi }
      {{- include "deltad.confinement" list | nindent 6 }}
      volumeMounts:
        - { name: model, mountPath: /models }
        - { name: tmp, mountPath: /tmp }
  volumes:
    - name: model
      persistentVolumeClaim: { claimName: {{ include "deltad.modelClaim" . | quote }} }
    - name: tmp
      emptyDir: {}
{{- end }}
{{- if .Values.model.download.enabled }}
{{- $pod := include "deltad.downloadPod" . }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- /* A Job's pod cannot change, so another pod makes another Job. */}}
  name: {{ include "deltad.name" . }}-download-{{ sha256sum $pod | trunc 8 }}
  labels: {{- include "deltad.labels" (list . "download") | nindent 4 }}
spec:
  template: {{- $pod | nindent 4 }}
{{- end }}
