{{/* Templates that are about one component take (list $ "its name"). */}}

{{/* Short enough for a component's name to follow it in a DNS label. */}}
{{- define "tokenyard.name" -}}
{{ contains "tokenyard" .Release.Name | ternary .Release.Name (print .Release.Name "-tokenyard") | trunc 52 | trimSuffix "-" }}
{{- end }}

{{- define "tokenyard.secretName" -}}
{{ .Values.secrets.existingSecret | default (print (include "tokenyard.name" .) "-secrets") }}
{{- end }}

{{- define "tokenyard.releaseSelector" -}}
app.kubernetes.io/name: tokenyard
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Also all of a pod's labels: with the chart's version among them, every new chart would replace the head. */}}
{{- define "tokenyard.selector" -}}
{{ include "tokenyard.releaseSelector" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "tokenyard.metadata" -}}
{{- $ := first . -}}
name: {{ include "tokenyard.name" $ }}-{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "tokenyard.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
{{- end }}

{{- define "tokenyard.monitoringMetadata" -}}
{{ include "tokenyard.metadata" . }}
  {{- with (first .).Values.monitoring.labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* A pod's metadata. The third item is whatever else, besides its spec, must replace the pod when it changes. */}}
{{- define "tokenyard.podMetadata" -}}
{{- $ := first . }}{{ $component := index . 1 -}}
labels:
  {{- include "tokenyard.selector" (list $ $component) | nindent 2 }}
annotations:
  checksum/settings: {{ list $.Values.secrets.clusterSecret (last .) | toJson | sha256sum | quote }}
  {{- with (get $.Values $component).podAnnotations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "tokenyard.pod" -}}
{{- $ := first . -}}
automountServiceAccountToken: false
{{- /* Or a Service named tokenyard would set TOKENYARD_PORT. */}}
enableServiceLinks: false
{{- /* The supervisor finds its Ray node among the processes. Everywhere, this gives a process 1 that reaps orphans. */}}
shareProcessNamespace: true
securityContext: {{ toJson $.Values.podSecurityContext }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key, $value := pick (get $.Values (last .)) "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}

{{/* Ends inside `env`, so that more variables can follow. A third item names the component whose `env` to take. */}}
{{- define "tokenyard.container" -}}
{{- $ := first . }}{{ $image := $.Values.image -}}
name: {{ index . 1 }}
image: {{ printf "%s:%s" $image.repository ($image.tag | default (print $.Chart.AppVersion "-" $.Values.device)) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
securityContext: {{ toJson $.Values.securityContext }}
terminationMessagePolicy: FallbackToLogsOnError
command: [tokenyard]
env:
  - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  {{- include "tokenyard.fromSecret" (list $ "TOKENYARD_SECRET" "cluster-secret") | nindent 2 }}
  {{- range (get $.Values (last .)).env }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "tokenyard.fromSecret" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef:
      name: {{ include "tokenyard.secretName" (first .) }}
      key: {{ last . }}
      optional: {{ has (last .) (list "hf-token" "admin-keys") }}
{{- end }}

{{/* Further items for a list. */}}
{{- define "tokenyard.items" -}}
{{- range . }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "tokenyard.allAddresses" -}}
{{ .Values.ipv6 | ternary "::" "0.0.0.0" }}
{{- end }}

{{/* Of a component's files, which are the second item, the part whose change restarts it. No reload changes the log. */}}
{{- define "tokenyard.restartsFor" -}}
{{- $values := (first .).Values -}}
{{ eq $values.applyChanges "reload" | ternary (list $values.logFormat $values.logLevel) (last .) | toJson }}
{{- end }}

{{/* What every Ray node is started with. */}}
{{- define "tokenyard.nodeArgs" -}}
- --node-ip-address=$(POD_IP)
- --node-manager-port=6380
- --block
{{- end }}

{{/* The file for `--config`. The second item is the flags of one component. JSON's values are TOML's too. */}}
{{- define "tokenyard.config" -}}
{{- $values := (first .).Values }}
{{- $flags := dict "log-format" $values.logFormat "log-level" $values.logLevel }}
{{- range $name, $value := mergeOverwrite $flags (deepCopy $values.flags) (last .) }}
{{ $name }} = {{ toJson $value }}
{{- end }}
{{- range $values.models | default (list (dict "model" $values.model)) }}

[[models]]
{{- range $name, $value := . }}
{{ $name }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "tokenyard.frontendConfig" -}}
{{ include "tokenyard.config" (list . .Values.frontend.flags) | trim }}
{{- end }}

{{/* Left to itself, the supervisor would choose the device and the number of workers from the nodes that have joined. */}}
{{- define "tokenyard.supervisorConfig" -}}
{{- $flags := mergeOverwrite (dict "device" .Values.device) (deepCopy .Values.flags) .Values.supervisor.flags }}
{{- if not (pick $flags "workers" "min-workers" "data-parallel-size") }}{{ $_ := set $flags "workers" 1 }}{{ end }}
{{- include "tokenyard.config" (list . $flags) | trim }}
{{- end }}
