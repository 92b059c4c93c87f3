{{- $name := include "deltad.name" . }}
{{- $self := list . "coordinator" }}
{{- $values := .Values.coordinator }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty .Values.tls.existingSecret) }}
{{- $pools := list }}
{{- range include "deltad.pools" . | splitList " " }}
{{- $pools = append $pools (printf "%s-%s.%s.svc:50052" $name . $.Release.Namespace) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-coordinator
  labels: {{- include "deltad.labels" $self | nindent 4 }}
spec:
  replicas: {{ int $values.replicas }}
  {{- include "deltad.progressDeadline" . | nindent 2 }}
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  selector:
    matchLabels: {{- include "deltad.selector" $self | nindent 6 }}
  template:
    metadata:
      labels: {{- include "deltad.labels" $self | nindent 8 }}
      annotations: {{ toJson $values.podAnnotations }}
    spec:
      {{- include "deltad.podBasics" . | nindent 6 }}
      {{- include "deltad.placement" $values | nindent 6 }}
      {{- include "deltad.awaitModel" . | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "deltad.selector" $self | nindent 14 }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 20 }}
      containers:
        - name: coordinator
          {{- include "deltad.image" . | nindent 10 }}
          command: [deltad, serve]
          args:
            {{- include "deltad.sharedArgs" . | nindent 12 }}
            - {{ printf "--served-model-name=%s" .Values.model.servedName | quote }}
            - --workers={{ join "," $pools }}
            - --http=0.0.0.0:8000
            - --grpc=0.0.0.0:50051
            - --api-key-file=/run/deltad/keys/api-key
            - --admin-key-file=/run/deltad/keys/admin-key
            {{- if .Values.tls.existingSecret }}
            - --tls-cert=/run/deltad/tls/tls.crt
            - --tls-key=/run/deltad/tls/tls.key
            {{- end }}
            {{- if not (kindIs "invalid" $values.disaggregateAbove) }}
            - --disaggregate-above={{ int $values.disaggregateAbove }}
            {{- end }}
            {{- range $values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- include "deltad.env" $values.env | nindent 10 }}
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 50051 }
          startupProbe:
            httpGet: { path: /livez, port: http, scheme: {{ $scheme }} }
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /health, port: http, scheme: {{ $scheme }} }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /livez, port: http, scheme: {{ $scheme }} }
            timeoutSeconds: 5
          lifecycle:
            preStop: # New connections still come until every node has dropped the endpoint.
              exec: { command: [sleep, "5"] }
          resources: {{ toJson $values.resources }}
          {{- include "deltad.confinement" list | nindent 10 }}
          volumeMounts:
            {{- include "deltad.sharedMounts" . | nindent 12 }}
            - { name: keys, mountPath: /run/deltad/keys, readOnly: true }
            {{- if .Values.tls.existingSecret }}
            - { name: tls, mountPath: /run/deltad/tls, readOnly: true }
            {{- end }}
      volumes:
        {{- include "deltad.sharedVolumes" . | nindent 8 }}
        - name: keys
          secret: { secretName: {{ include "deltad.keysSecret" . | quote }}, defaultMode: 0440 }
        {{- with .Values.tls.existingSecret }}
        - name: tls
          secret: { secretName: {{ quote . }}, defaultMode: 0440 }
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "deltad.labels" $self | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "deltad.selector" $self | nindent 4 }}
  ports:
    - { name: http, port: {{ int .Values.service.httpPort }}, targetPort: http }
    - { name: grpc, port: {{ int .Values.service.grpcPort }}, targetPort: grpc }
