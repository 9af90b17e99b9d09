{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
# Ray and the workers listen on ports of their own choosing, so the release's pods may reach all of each other's.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tokenyard.metadata" (list . "internal") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tokenyard.releaseSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "tokenyard.releaseSelector" . | nindent 14 }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tokenyard.metadata" (list . "frontend") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tokenyard.selector" (list . "frontend") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      {{- with $policy.clients }}
      from: {{ concat . $policy.scrapers | toJson }}
      {{- end }}
{{- with $policy.scrapers }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tokenyard.metadata" (list $ "router") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "tokenyard.selector" (list $ "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7001}]
      from: {{ toJson . }}
{{- end }}
{{- end }}
