{{- $name := include "tokenyard.name" . }}
{{- $this := list . "frontend" }}
{{- $frontend := .Values.frontend }}
{{- $files := merge (dict "config.toml" (include "tokenyard.frontendConfig" .)) $frontend.files }}
{{- $restartsFor := include "tokenyard.restartsFor" (list . $files) }}
{{- $scheme := empty $frontend.tlsSecret | ternary "HTTP" "HTTPS" }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tokenyard.metadata" $this | nindent 2 }}
data:
  {{- toYaml $files | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tokenyard.metadata" $this | nindent 2 }}
spec:
  {{- if not $frontend.autoscaling.enabled }}
  replicas: {{ $frontend.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "tokenyard.selector" $this | nindent 6 }}
  template:
    metadata:
      {{- include "tokenyard.podMetadata" (append $this (list $restartsFor .Values.secrets)) | nindent 6 }}
    spec:
      {{- include "tokenyard.pod" $this | nindent 6 }}
      # A frontend gives its open streams 300 s.
      terminationGracePeriodSeconds: {{ add $frontend.preStopSeconds 315 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "tokenyard.selector" $this | nindent 14 }}
      containers:
        - {{ include "tokenyard.container" $this | indent 10 | trim }}
            {{- include "tokenyard.fromSecret" (list . "TOKENYARD_API_KEY" "api-keys") | nindent 12 }}
            {{- include "tokenyard.fromSecret" (list . "TOKENYARD_ADMIN_KEY" "admin-keys") | nindent 12 }}
            {{- include "tokenyard.fromSecret" (list . "HF_TOKEN" "hf-token") | nindent 12 }}
          args:
            - frontend
            - --config=/etc/tokenyard/config.toml
            - --router={{ $name }}-router:7000
            - "--host={{ include "tokenyard.allAddresses" . }}"
            - --port=8000
            {{- if $frontend.tlsSecret }}
            - --ssl-certfile=/etc/tls/tls.crt
            - --ssl-keyfile=/etc/tls/tls.key
            {{- end }}
            {{- include "tokenyard.items" $frontend.extraArgs | indent 12 }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /live, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /live, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ quote $frontend.preStopSeconds }}]
          resources: {{ toJson $frontend.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/tokenyard, readOnly: true}
            - {name: home, mountPath: /home/tokenyard}
            - {name: tmp, mountPath: /tmp}
            {{- if $frontend.tlsSecret }}
            - {name: tls, mountPath: /etc/tls, readOnly: true}
            {{- end }}
            {{- include "tokenyard.items" .Values.extraVolumeMounts | indent 12 }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}-frontend}}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- with $frontend.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- include "tokenyard.items" .Values.extraVolumes | indent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tokenyard.metadata" $this | nindent 2 }}
  annotations: {{ toJson $frontend.service.annotations }}
spec:
  type: {{ $frontend.service.type }}
  selector:
    {{- include "tokenyard.selector" $this | nindent 4 }}
  ports:
    - {name: http, port: {{ $frontend.service.port }}, targetPort: http}
{{- if $frontend.autoscaling.enabled }}
{{- if gt (int $frontend.replicas) (int $frontend.autoscaling.maxReplicas) }}
{{- fail "frontend.replicas is above frontend.autoscaling.maxReplicas. Raise the second, or turn autoscaling off." }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "tokenyard.metadata" $this | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-frontend}
  minReplicas: {{ $frontend.replicas }}
  maxReplicas: {{ $frontend.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $frontend.autoscaling.targetCpuPercent }}}
{{- end }}
