{{- $role := list . "retrieval" -}}
{{- $name := printf "%s-retrieval" (include "toolway.name" .) -}}
{{ include "toolway.headless" $role }}
  ports:
    - {name: grpc, port: 8402, appProtocol: tcp}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "toolway.metadata" $role | nindent 2 }}
spec:
  serviceName: {{ $name }}
  replicas: {{ .Values.retrieval.replicas }}
  podManagementPolicy: Parallel
  # Time to build its index, before the next replica is replaced.
  minReadySeconds: 30
  selector:
    matchLabels:
      {{- include "toolway.selector" $role | nindent 6 }}
  template:
    {{- include "toolway.pod" $role | nindent 4 }}
      containers:
        - {{ include "toolway.container" $role | indent 10 | trim }}
          args:
            - retrieval
            - --listen=0.0.0.0:8402
            - --advertise=$(POD_NAME).{{ $name }}.{{ include "toolway.domain" . }}
            - --control={{ include "toolway.controls" . }}
            - {{ print "--public-url=" (include "toolway.publicUrl" .) | quote }}
            {{- include "toolway.args" $role | nindent 12 }}
          env:
            {{- include "toolway.env" (append $role (list "TOOLWAY_RETRIEVAL_TOKEN")) | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 8402}
            - {name: metrics, containerPort: 9464}
          {{- include "toolway.portProbes" . | nindent 10 }}
      volumes:
        {{- include "toolway.volumes" . | nindent 8 }}
  {{- if .Values.retrieval.storage.size }}
  {{- include "toolway.claim" .Values.retrieval.storage | nindent 2 }}
  {{- else }}
        - {name: data, emptyDir: {}}
  {{- end }}
