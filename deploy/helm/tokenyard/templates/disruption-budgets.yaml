{{- range $component, $most := .Values.disruptionBudgets }}
{{- if not (kindIs "invalid" $most) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "tokenyard.metadata" (list $ $component) | nindent 2 }}
spec:
  maxUnavailable: {{ $most }}
  selector:
    matchLabels:
      {{- include "tokenyard.selector" (list $ $component) | nindent 6 }}
{{- end }}
{{- end }}
