{{- range list "control" "retrieval" "worker" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "toolway.metadata" (list $ .) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "toolway.selector" (list $ .) | nindent 6 }}
{{- end }}
