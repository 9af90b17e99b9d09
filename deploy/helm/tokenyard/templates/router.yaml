{{- $this := list . "router" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tokenyard.metadata" $this | nindent 2 }}
spec:
  # Two routers at once would each know a part of the fleet. With none, frontends use the workers that they know.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "tokenyard.selector" $this | nindent 6 }}
  template:
    metadata:
      {{- include "tokenyard.podMetadata" (append $this "") | nindent 6 }}
    spec:
      {{- include "tokenyard.pod" $this | nindent 6 }}
      terminationGracePeriodSeconds: 5
      containers:
        - {{ include "tokenyard.container" $this | indent 10 | trim }}
          args:
            - router
            - "--host={{ include "tokenyard.allAddresses" . }}"
            - --port=7000
            - --metrics-port=7001
            - --log-format={{ .Values.logFormat }}
            - --log-level={{ .Values.logLevel }}
            {{- include "tokenyard.items" .Values.router.extraArgs | indent 12 }}
          ports:
            - {name: zeromq, containerPort: 7000}
            - {name: metrics, containerPort: 7001}
          startupProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            timeoutSeconds: 5
          resources: {{ toJson .Values.router.resources }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tokenyard.metadata" $this | nindent 2 }}
spec:
  selector:
    {{- include "tokenyard.selector" $this | nindent 4 }}
  ports:
    - {name: zeromq, port: 7000, targetPort: zeromq}
    - {name: metrics, port: 7001, targetPort: metrics}
