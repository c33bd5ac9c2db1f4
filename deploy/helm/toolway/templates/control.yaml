{{- $role := list . "control" -}}
{{- $etcd := .Values.etcd -}}
{{ include "toolway.headless" $role }}
  ports:
    - {name: grpc, port: 8401, appProtocol: tcp}
    - {name: console, port: 8403, appProtocol: tcp}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "toolway.metadata" $role | nindent 2 }}
spec:
  serviceName: {{ include "toolway.name" . }}-control
  replicas: {{ include "toolway.controlReplicas" . }}
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels:
      {{- include "toolway.selector" $role | nindent 6 }}
  template:
    {{- include "toolway.pod" $role | nindent 4 }}
      containers:
        - {{ include "toolway.container" $role | indent 10 | trim }}
            {{- if $etcd.tlsSecretName }}
            - {name: etcd, mountPath: /etc/toolway/etcd, readOnly: true}
            {{- end }}
          args:
            - control
            - --listen=0.0.0.0:8401
            - --console-listen={{ if .Values.control.consoleUrl }}0.0.0.0{{ else }}127.0.0.1{{ end }}:8403
            - --advertise=$(POD_NAME).{{ include "toolway.name" . }}-control.{{ include "toolway.domain" . }}
            - --audit-log=-
            {{- with .Values.control.consoleUrl }}
            - {{ print "--console-url=" . | quote }}
            {{- end }}
            {{- with $etcd.endpoints }}
            - {{ print "--etcd=" (join "," .) | quote }}
            - {{ print "--etcd-prefix=" $etcd.prefix | quote }}
            {{- end }}
            {{- if $etcd.tlsSecretName }}
            - --etcd-ca=/etc/toolway/etcd/ca.crt
            {{- if $etcd.clientCertificate }}
            - --etcd-cert=/etc/toolway/etcd/tls.crt
            - --etcd-key=/etc/toolway/etcd/tls.key
            {{- end }}
            {{- end }}
            {{- include "toolway.args" $role | nindent 12 }}
          env:
            {{- $keys := list "TOOLWAY_ADMIN_TOKEN" "TOOLWAY_READ_ONLY_TOKEN" "TOOLWAY_CLUSTER_TOKEN" "TOOLWAY_RETRIEVAL_TOKEN" "TOOLWAY_SECRET_KEY" }}
            {{- include "toolway.env" (append $role $keys) | nindent 12 }}
            {{- with .Values.history.secretName }}
            - {name: TOOLWAY_HISTORY, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: url}}}
            {{- end }}
            {{- with $etcd.authSecretName }}
            - {name: TOOLWAY_ETCD_USER, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: username}}}
            - {name: TOOLWAY_ETCD_PASSWORD, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: password}}}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 8401}
            - {name: console, containerPort: 8403}
            - {name: metrics, containerPort: 9464}
          {{- include "toolway.portProbes" . | nindent 10 }}
      volumes:
        {{- include "toolway.volumes" . | nindent 8 }}
        {{- with $etcd.tlsSecretName }}
        - {name: etcd, secret: {secretName: {{ quote . }}}}
        {{- end }}
  {{- if and $etcd.endpoints .Values.history.secretName }}
        - {name: data, emptyDir: {}}
  {{- else }}
  {{- include "toolway.claim" .Values.control.storage | nindent 2 }}
  {{- end }}
