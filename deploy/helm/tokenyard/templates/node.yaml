{{- $this := list . "node" }}
{{- $node := .Values.node }}
{{- $gpus := eq .Values.device "cuda" | ternary (int $node.gpus) 0 }}
{{- $resources := deepCopy $node.resources }}
{{- if $gpus }}{{ $_ := merge $resources (dict "limits" (dict "nvidia.com/gpu" $gpus)) }}{{ end }}
{{- /* A request or a limit in node.resources outranks cacheSize. */}}
{{- if and $node.cacheSize (not $node.cacheVolume) (not (dig "limits" "ephemeral-storage" "" $resources)) }}
{{- $_ := merge $resources (dict "requests" (dict "ephemeral-storage" $node.cacheSize)) }}
{{- end }}
{{- $variables := list }}{{ range $node.env }}{{ $variables = append $variables .name }}{{ end }}
{{- if and (eq (toString $node.maxSurge) "0") (eq (toString $node.maxUnavailable) "0") }}
{{- fail "node.maxSurge and node.maxUnavailable are both 0, so no update could begin. Raise one of them." }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tokenyard.metadata" $this | nindent 2 }}
spec:
  {{- if not (kindIs "invalid" $node.replicas) }}
  replicas: {{ $node.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxSurge: {{ $node.maxSurge }}, maxUnavailable: {{ $node.maxUnavailable }}}
  progressDeadlineSeconds: {{ add $node.drainSeconds $node.warmUpSeconds 600 }}
  selector:
    matchLabels:
      {{- include "tokenyard.selector" $this | nindent 6 }}
  template:
    metadata:
      {{- include "tokenyard.podMetadata" (append $this .Values.secrets.hfToken) | nindent 6 }}
    spec:
      {{- include "tokenyard.pod" $this | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $node.drainSeconds 30 }}
      containers:
        - {{ include "tokenyard.container" $this | indent 10 | trim }}
            {{- include "tokenyard.fromSecret" (list . "HF_TOKEN" "hf-token") | nindent 12 }}
            - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: {{ quote $node.drainSeconds }}}
            {{- if and $gpus $node.libraryPath (not (has "LD_LIBRARY_PATH" $variables)) }}
            - {name: LD_LIBRARY_PATH, value: {{ quote $node.libraryPath }}}
            {{- end }}
          args:
            - node
            - --address={{ include "tokenyard.name" . }}-head:6379
            - --num-gpus={{ $gpus }}
            {{- include "tokenyard.nodeArgs" . | nindent 12 }}
            {{- include "tokenyard.items" $node.extraArgs | indent 12 }}
          ports:
            - {name: raylet, containerPort: 6380}
          # There is no liveness probe: a node exits when its raylet does, and the supervisor replaces frozen workers.
          readinessProbe:
            tcpSocket: {port: raylet}
            initialDelaySeconds: {{ $node.warmUpSeconds }}
            timeoutSeconds: 5
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: home, mountPath: /home/tokenyard}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- include "tokenyard.items" .Values.extraVolumeMounts | indent 12 }}
      volumes:
        - {{ merge (dict "name" "home") ($node.cacheVolume | default (dict "emptyDir" dict)) | toJson }}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ $node.sharedMemory }}}}
        {{- include "tokenyard.items" .Values.extraVolumes | indent 8 }}
