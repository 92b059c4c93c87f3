{{/* Short enough for the labels that a group's StatefulSets derive from it. */}}
{{- define "deltad.name" -}}
{{- $name := ternary .Release.Name (printf "%s-deltad" .Release.Name) (contains "deltad" .Release.Name) -}}
{{- if gt (len $name) 32 -}}
{{- $name = printf "%s-%s" (trunc 25 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{/* These two take (list $ COMPONENT). */}}
{{- define "deltad.selector" -}}
app.kubernetes.io/name: deltad
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "deltad.labels" -}}
{{ include "deltad.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* The pools that have workers, separated by spaces. */}}
{{- define "deltad.pools" -}}
{{ if gt (int .Values.prefill.replicas) 0 }}prefill {{ end }}decode
{{- end }}

{{/* These two take a pool's values. */}}
{{- define "deltad.groupSize" -}}
{{ max .expertParallel (.stages | default 1) }}
{{- end }}

{{- define "deltad.isGrouped" -}}
{{ if gt (include "deltad.groupSize" . | int) 1 }}true{{ end }}
{{- end }}

{{/* What runs a pool. A LeaderWorkerSet makes a Service of its own name. Takes (list $ ROLE). */}}
{{- define "deltad.workload" -}}
{{- $name := printf "%s-%s" (include "deltad.name" (first .)) (last .) -}}
{{- if include "deltad.isGrouped" (get (first .).Values (last .)) -}}
{ apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, name: {{ $name }}-group }
{{- else -}}
{ apiVersion: apps/v1, kind: Deployment, name: {{ $name }} }
{{- end }}
{{- end }}

{{/*
A pool's spec.replicas, or nothing to leave it to the autoscaler. Takes (list $ ROLE).
A count that the last release gave cannot just be left out: Kubernetes would reset it to 1. So the
live count is repeated: under server-side apply until the autoscaler owns the field, and otherwise
for good. The annotation says that the last release gave none.
*/}}
{{- define "deltad.replicas" -}}
{{- $pool := get (first .).Values (last .) -}}
{{- $workload := include "deltad.workload" . | fromYaml -}}
{{- if not $pool.autoscaling.enabled -}}
{{ int $pool.replicas }}
{{- else -}}
{{- with lookup $workload.apiVersion $workload.kind (first .).Release.Namespace $workload.name -}}
{{- $given := not (dig "annotations" "deltad/replicas" "" .metadata) -}}
{{- range .metadata.managedFields -}}
{{- if and (eq .manager "helm") (eq .operation "Apply") -}}
{{- $given = hasKey (dig "f:spec" dict .fieldsV1) "f:replicas" -}}
{{- end -}}
{{- end -}}
{{- if $given }}{{ .spec.replicas }}{{ end -}}
{{- end -}}
{{- end -}}
{{- end }}

{{- define "deltad.keysSecret" -}}
{{ .Values.auth.existingSecret | default (printf "%s-keys" (include "deltad.name" .)) }}
{{- end }}

{{- define "deltad.clusterSecret" -}}
{{ .Values.auth.existingClusterSecret | default (printf "%s-cluster" (include "deltad.name" .)) }}
{{- end }}

{{/* Empty if the model is in the image. */}}
{{- define "deltad.modelClaim" -}}
{{ ternary (printf "%s-model" (include "deltad.name" .)) .Values.model.volume.existingClaim .Values.model.volume.create }}
{{- end }}

{{/* Empty if contexts cannot be saved. */}}
{{- define "deltad.contextsClaim" -}}
{{ ternary (printf "%s-contexts" (include "deltad.name" .)) .Values.savedContexts.existingClaim .Values.savedContexts.create }}
{{- end }}

{{/* The file that the download leaves when it is whole. */}}
{{- define "deltad.downloadMark" -}}
{{- $download := .Values.model.download -}}
{{ clean .Values.model.path }}/.downloaded-{{ printf "%s@%s" $download.repo $download.revision | sha256sum | trunc 12 }}
{{- end }}

{{- define "deltad.podBasics" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes the capabilities to add. */}}
{{- define "deltad.confinement" -}}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- with . }}
    add: {{ toJson . }}
    {{- end }}
{{- end }}

{{- define "deltad.image" -}}
{{- $tag := .Values.image.tag | default (printf "%s-%s" .Chart.AppVersion .Values.device) -}}
image: {{ printf "%s:%s" .Values.image.repository $tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Takes the values of the coordinators or of a pool. */}}
{{- define "deltad.placement" -}}
nodeSelector: {{ toJson .nodeSelector }}
tolerations: {{ toJson .tolerations }}
affinity: {{ toJson .affinity }}
{{- end }}

{{/* After this a rollout counts as failed. Kubernetes would allow ten minutes. */}}
{{- define "deltad.progressDeadline" -}}
{{- $download := ternary 7200 0 .Values.model.download.enabled -}}
progressDeadlineSeconds: {{ add 600 $download .Values.drainSeconds .Values.startupSeconds }}
{{- end }}

{{/* Takes a map. */}}
{{- define "deltad.env" -}}
{{- with . -}}
env:
  {{- range $name, $value := . }}
  - { name: {{ quote $name }}, value: {{ quote $value }} }
  {{- end }}
{{- end }}
{{- end }}

{{/* What coordinators and workers share: arguments, mounts, volumes, and the wait for the model. */}}
{{- define "deltad.sharedArgs" -}}
- {{ printf "--model=%s" .Values.model.path | quote }}
{{- with .Values.model.maxModelLen }}
- --max-model-len={{ int . }}
{{- end }}
- --cluster-cert=/run/deltad/cluster/tls.crt
- --cluster-key=/run/deltad/cluster/tls.key
- --cluster-ca=/run/deltad/cluster/ca.crt
- --grace-period={{ int .Values.drainSeconds }}
- --log-level={{ .Values.logs.level }}
- --log-format={{ .Values.logs.format }}
{{- end }}

{{- define "deltad.sharedMounts" -}}
- { name: cluster, mountPath: /run/deltad/cluster, readOnly: true }
- { name: tmp, mountPath: /tmp }
{{- if include "deltad.modelClaim" . }}
- { name: model, mountPath: /models, readOnly: true }
{{- end }}
{{- end }}

{{- define "deltad.sharedVolumes" -}}
- name: cluster
  secret: { secretName: {{ include "deltad.clusterSecret" . | quote }}, defaultMode: 0440 }
- name: tmp
  emptyDir: {}
{{- with include "deltad.modelClaim" . }}
- name: model
  persistentVolumeClaim: { claimName: {{ quote . }}, readOnly: true }
{{- end }}
{{- end }}

{{- define "deltad.awaitModel" -}}
{{- if .Values.model.download.enabled -}}
initContainers:
  - name: await-model
    {{- include "deltad.image" . | nindent 4 }}
    command:
      - sh
      - -c
      - trap 'exit 1' TERM; echo "waiting for the download Job"; until [ -e "$1" ]; do sleep 2; done
      - sh
    args: [{{ include "deltad.downloadMark" . | quote }}]
    volumeMounts:
      - { name: model, mountPath: /models, readOnly: true }
    {{- include "deltad.confinement" list | nindent 4 }}
{{- end }}
{{- end }}
