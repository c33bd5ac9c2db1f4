{{- $role := list . "worker" -}}
{{- $worker := .Values.worker -}}
{{- $scheme := ternary "HTTP" "HTTPS" (empty $worker.tlsSecretName) -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "toolway.name" . }}
  labels:
    {{- include "toolway.selector" $role | nindent 4 }}
  annotations: {{ toJson $worker.service.annotations }}
spec:
  type: {{ $worker.service.type }}
  selector:
    {{- include "toolway.selector" $role | nindent 4 }}
  ports:
    - {name: mcp, port: 8400, targetPort: mcp, appProtocol: {{ lower $scheme }}}
{{- if $worker.relay.host }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "toolway.name" . }}-relay
  labels:
    {{- include "toolway.selector" $role | nindent 4 }}
  annotations: {{ toJson $worker.relay.service.annotations }}
spec:
  type: {{ $worker.relay.service.type }}
  # A new pod gets its links before it gets calls.
  publishNotReadyAddresses: true
  selector:
    {{- include "toolway.selector" $role | nindent 4 }}
  ports:
    - {name: relay, port: 8405, targetPort: relay}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "toolway.metadata" $role | nindent 2 }}
spec:
  {{- if not $worker.autoscaling.enabled }}
  replicas: {{ $worker.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels:
      {{- include "toolway.selector" $role | nindent 6 }}
  template:
    {{- include "toolway.pod" $role | nindent 4 }}
      # The pause before SIGTERM, the drain, and the handing over of sessions.
      terminationGracePeriodSeconds: {{ add 5 $worker.drainSeconds 15 }}
      containers:
        - {{ include "toolway.container" $role | indent 10 | trim }}
            {{- if $worker.tlsSecretName }}
            - {name: public, mountPath: /etc/toolway/public, readOnly: true}
            {{- end }}
          args:
            - worker
            - --listen=0.0.0.0:8400
            - --peer-listen=0.0.0.0:8404
            - --advertise=$(POD_IP)
            {{- with $worker.relay.host }}
            - --relay-listen=0.0.0.0:8405
            - --relay-advertise={{ . }}
            {{- end }}
            - --control={{ include "toolway.controls" . }}
            - {{ print "--public-url=" (include "toolway.publicUrl" .) | quote }}
            - --drain-seconds={{ $worker.drainSeconds }}
            - --audit-log=-
            {{- if $worker.tlsSecretName }}
            - --listen-cert=/etc/toolway/public/tls.crt
            - --listen-key=/etc/toolway/public/tls.key
            {{- end }}
            {{- include "toolway.args" $role | nindent 12 }}
          env:
            {{- include "toolway.env" (append $role (list "TOOLWAY_CLUSTER_TOKEN")) | nindent 12 }}
          ports:
            - {name: mcp, containerPort: 8400}
            - {name: peer, containerPort: 8404}
            {{- if $worker.relay.host }}
            - {name: relay, containerPort: 8405}
            {{- end }}
            - {name: metrics, containerPort: 9464}
          startupProbe:
            {httpGet: {path: /healthz, port: mcp, scheme: {{ $scheme }}}, periodSeconds: 1, failureThreshold: 120}
          readinessProbe:
            {httpGet: {path: /readyz, port: mcp, scheme: {{ $scheme }}}, periodSeconds: 2, timeoutSeconds: 3}
          livenessProbe:
            {httpGet: {path: /healthz, port: mcp, scheme: {{ $scheme }}}, timeoutSeconds: 5, failureThreshold: 6}
          # Nodes go on routing to a pod for a moment after it leaves its Service.
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}}
      volumes:
        {{- include "toolway.volumes" . | nindent 8 }}
        - {name: data, emptyDir: {}}
        {{- with $worker.tlsSecretName }}
        - {name: public, secret: {secretName: {{ quote . }}}}
        {{- end }}
{{- if $worker.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "toolway.metadata" $role | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "toolway.name" . }}-worker}
  minReplicas: {{ $worker.autoscaling.min }}
  maxReplicas: {{ $worker.autoscaling.max }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $worker.autoscaling.cpuPercent }}}
  # Each worker that ends hands its sessions to the others.
  behavior:
    scaleDown:
      policies: [{type: Pods, value: 1, periodSeconds: 60}]
{{- end }}
