{{/* A template that needs a role takes (list $ ROLE). */}}

{{- define "toolway.name" -}}
{{- ternary .Release.Name (printf "%s-toolway" .Release.Name) (contains "toolway" .Release.Name) | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{- define "toolway.domain" -}}
{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{- define "toolway.publicUrl" -}}
{{- if .Values.publicUrl -}}
{{ .Values.publicUrl }}
{{- else if .Values.ingress.host -}}
https://{{ .Values.ingress.host }}
{{- else -}}
http{{ if .Values.worker.tlsSecretName }}s{{ end }}://{{ include "toolway.name" . }}.{{ include "toolway.domain" . }}:8400
{{- end -}}
{{- end }}

{{- define "toolway.controlReplicas" -}}
{{ if .Values.etcd.endpoints }}{{ .Values.control.replicas }}{{ else }}1{{ end }}
{{- end }}

{{/* Each by its own name, so that a member can leave one that has lost its store. */}}
{{- define "toolway.controls" -}}
{{- $name := printf "%s-control" (include "toolway.name" .) -}}
{{- range until (include "toolway.controlReplicas" . | int) -}}
{{ if . }},{{ end }}{{ $name }}-{{ . }}.{{ $name }}.{{ include "toolway.domain" $ }}:8401
{{- end -}}
{{- end }}

{{- define "toolway.tlsSecret" -}}
{{- if ne (len (compact (list .Values.tls.issuer .Values.tls.secretName .Values.tls.plaintext))) 1 -}}
{{ fail "Set exactly one of tls.issuer, tls.secretName and tls.plaintext." }}
{{- else if .Values.tls.issuer -}}
{{ include "toolway.name" . }}-links
{{- else -}}
{{ .Values.tls.secretName }}
{{- end -}}
{{- end }}

{{- define "toolway.selector" -}}
app.kubernetes.io/name: toolway
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "toolway.metadata" -}}
name: {{ include "toolway.name" (first .) }}-{{ last . }}
labels:
  {{- include "toolway.selector" . | nindent 2 }}
{{- end }}

{{/* A pod's template, up to the keys `containers` and `volumes`. */}}
{{- define "toolway.pod" -}}
{{- $values := (first .).Values -}}
{{- $own := get $values (last .) -}}
metadata:
  labels:
    {{- include "toolway.selector" . | nindent 4 }}
  annotations:
    {{- toYaml (merge (dict) $own.podAnnotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "9464")) | nindent 4 }}
spec:
  {{- toYaml (mergeOverwrite (include "toolway.podDefaults" . | fromYaml) $own.podSpec) | nindent 2 }}
{{- end }}

{{/* Service links are off, since they would set variables that start with TOOLWAY_. */}}
{{- define "toolway.podDefaults" -}}
enableServiceLinks: false
automountServiceAccountToken: false
imagePullSecrets: {{ toJson (first .).Values.image.pullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "toolway.selector" . | nindent 8 }}
{{- end }}

{{/* What every container has. It ends inside `volumeMounts`, which a role may add to. */}}
{{- define "toolway.container" -}}
{{- $root := first . -}}
{{- $own := get $root.Values (last .) -}}
{{- $image := $root.Values.image -}}
name: {{ last . }}
image: "{{ required "Set image.repository to where you pushed the image." $image.repository }}:{{ $own.imageTag | default $image.tag | default $root.Chart.AppVersion }}"
imagePullPolicy: {{ $image.pullPolicy }}
resources: {{ toJson $own.resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: data, mountPath: /var/lib/toolway}
  {{- if include "toolway.tlsSecret" $root }}
  - {name: links, mountPath: /etc/toolway/links, readOnly: true}
  {{- end }}
{{- end }}

{{- define "toolway.volumes" -}}
- {name: tmp, emptyDir: {}}
{{- with include "toolway.tlsSecret" . }}
- {name: links, secret: {secretName: {{ quote . }}}}
{{- end }}
{{- end }}

{{- define "toolway.args" -}}
{{- $root := first . -}}
- --metrics-listen=0.0.0.0:9464
{{- if include "toolway.tlsSecret" $root }}
- --tls-cert=/etc/toolway/links/tls.crt
- --tls-key=/etc/toolway/links/tls.key
- --tls-ca=/etc/toolway/links/ca.crt
{{- else }}
- --plaintext
{{- end }}
{{- range (get $root.Values (last .)).args }}
- {{ quote . }}
{{- end }}
{{- end }}

{{/* Takes (list $ ROLE KEYS). A role gets only those keys of the Secret. */}}
{{- define "toolway.env" -}}
{{- $values := (first .).Values -}}
- {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
- {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
{{- range last . }}
- name: {{ . }}
  valueFrom:
    secretKeyRef: {name: {{ quote $values.secretName }}, key: {{ . }}, optional: {{ eq . "TOOLWAY_READ_ONLY_TOKEN" }}}
{{- end }}
{{- range concat $values.env (get $values (index . 1)).env }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* The kubelet's gRPC probe cannot speak TLS. */}}
{{- define "toolway.portProbes" -}}
startupProbe: {tcpSocket: {port: grpc}, periodSeconds: 2, failureThreshold: 90}
readinessProbe: {tcpSocket: {port: grpc}, periodSeconds: 5}
livenessProbe: {tcpSocket: {port: grpc}, periodSeconds: 10, failureThreshold: 6}
{{- end }}

{{- define "toolway.claim" -}}
volumeClaimTemplates:
  - metadata: {name: data}
    spec:
      accessModes: [ReadWriteOnce]
      {{- with .className }}
      storageClassName: {{ quote . }}
      {{- end }}
      resources: {requests: {storage: {{ quote .size }}}}
{{- end }}

{{/* Gives each pod of a StatefulSet a name, from its very start. */}}
{{- define "toolway.headless" -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "toolway.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "toolway.selector" . | nindent 4 }}
{{- end }}
