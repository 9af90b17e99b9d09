{{- $name := include "tokenyard.name" . }}
{{- $this := list . "head" }}
{{- $config := include "tokenyard.supervisorConfig" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tokenyard.metadata" (list . "supervisor") | nindent 2 }}
data:
  config.toml: |
    {{- $config | nindent 4 }}
  checksum: {{ list (include "tokenyard.restartsFor" (list . $config)) .Values.secrets.hfToken | toJson | sha256sum | quote }}
{{- if not .Values.head.stateVolume }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "tokenyard.metadata" $this | nindent 2 }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.head.stateStorageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: 1Gi}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tokenyard.metadata" $this | nindent 2 }}
spec:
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
      terminationGracePeriodSeconds: 30
      containers:
        - {{ include "tokenyard.container" $this | indent 10 | trim }}
          args:
            - node
            - --head
            - --port=6379
            - --state-dir=/var/lib/tokenyard
            - --num-cpus=0
            - --num-gpus=0
            {{- include "tokenyard.nodeArgs" . | nindent 12 }}
            {{- include "tokenyard.items" .Values.head.extraArgs | indent 12 }}
          ports:
            - {name: gcs, containerPort: 6379}
          startupProbe:
            tcpSocket: {port: gcs}
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            tcpSocket: {port: gcs}
            timeoutSeconds: 5
            failureThreshold: 12
          resources: {{ toJson .Values.head.resources }}
          volumeMounts:
            - {name: home, mountPath: /home/tokenyard}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            - {name: state, mountPath: /var/lib/tokenyard}
        - {{ include "tokenyard.container" (list . "supervisor" "head") | indent 10 | trim }}
            {{- include "tokenyard.fromSecret" (list . "HF_TOKEN" "hf-token") | nindent 12 }}
            - name: CHECKSUM_AT_START
              valueFrom:
                configMapKeyRef: {name: {{ $name }}-supervisor, key: checksum}
          args:
            - supervisor
            - --config=/etc/tokenyard/config.toml
            - --router={{ $name }}-router:7000
            - --ray-address={{ .Values.ipv6 | ternary "[$(POD_IP)]" "$(POD_IP)" }}:6379
            {{- include "tokenyard.items" .Values.supervisor.extraArgs | indent 12 }}
          # New settings need no new head. The mounted file follows the ConfigMap and the variable does not, so this
          # restarts the supervisor alone, which adopts the workers.
          livenessProbe:
            exec:
              command: [sh, -c, 'grep -qx "$CHECKSUM_AT_START" /etc/tokenyard/checksum']
            timeoutSeconds: 5
          resources: {{ toJson .Values.supervisor.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/tokenyard, readOnly: true}
            - {name: home, mountPath: /home/tokenyard}
            - {name: tmp, mountPath: /tmp}
            {{- include "tokenyard.items" .Values.extraVolumeMounts | indent 12 }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}-supervisor}}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}  # Ray's sockets are here.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 256Mi}}
        {{- $claim := dict "persistentVolumeClaim" (dict "claimName" (print $name "-head")) }}
        - {{ merge (dict "name" "state") (.Values.head.stateVolume | default $claim) | toJson }}
        {{- include "tokenyard.items" .Values.extraVolumes | indent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tokenyard.metadata" $this | nindent 2 }}
spec:
  # The name stands for the address under which Ray knows the head, even while the supervisor is restarting.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "tokenyard.selector" $this | nindent 4 }}
  ports:
    - {name: gcs, port: 6379, targetPort: gcs}
