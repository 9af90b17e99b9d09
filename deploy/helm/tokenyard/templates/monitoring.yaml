{{- $monitoring := .Values.monitoring }}
{{- /* The dashboard and the rules tell one fleet from another by its job. */}}
{{- $job := printf "%s/%s" .Release.Namespace (include "tokenyard.name" .) }}
{{- if $monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "tokenyard.monitoringMetadata" (list . "metrics") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "tokenyard.releaseSelector" . | nindent 6 }}
  endpoints:
    {{- range $component, $port := dict "frontend" "http" "router" "metrics" }}
    - port: {{ $port }}
      interval: {{ $monitoring.interval }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ quote $job }}}
        - {action: replace, targetLabel: component, replacement: {{ $component }}}
      {{- if eq $component "frontend" }}
      authorization:
        credentials: {name: {{ include "tokenyard.secretName" $ }}, key: metrics-key}
      {{- if $.Values.frontend.tlsSecret }}
      {{- if not $monitoring.tlsConfig }}
      {{- fail "Prometheus scrapes pods by address. Set monitoring.tlsConfig.serverName to a name in frontend.tlsSecret's certificate." }}
      {{- end }}
      scheme: https
      tlsConfig: {{ toJson $monitoring.tlsConfig }}
      {{- end }}
      {{- end }}
    {{- end }}
{{- end }}
{{- if $monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "tokenyard.monitoringMetadata" (list . "alerts") | nindent 2 }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | replace `job="tokenyard"` (printf "job=%q" $job) | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tokenyard.monitoringMetadata" (list . "dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  tokenyard.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
