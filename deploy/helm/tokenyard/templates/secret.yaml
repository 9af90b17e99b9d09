{{- if not .Values.secrets.existingSecret }}
{{- $given := .Values.secrets }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "tokenyard.secretName" .)).data | default dict }}
{{- $data := dict "cluster-secret" $given.clusterSecret "api-keys" (join " " $given.apiKeys) "admin-keys" (join " " $given.adminKeys) }}
{{- range $key, $value := $data }}
{{- $_ := set $data $key (coalesce $value (get $kept $key | b64dec) (randAlphaNum 43)) }}
{{- end }}
{{- $_ := set $data "metrics-key" (get $data "api-keys" | splitList " " | first) }}
{{- with $given.hfToken }}{{ $_ := set $data "hf-token" . }}{{ end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "tokenyard.metadata" (list . "secrets") | nindent 2 }}
data:
  {{- range $key, $value := $data }}
  {{ $key }}: {{ b64enc $value | quote }}
  {{- end }}
{{- end }}
