{{- with .Values.tls.issuer }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "toolway.metadata" (list $ "links") | nindent 2 }}
spec:
  secretName: {{ include "toolway.tlsSecret" $ }}
  issuerRef: {{ toJson . }}
  # A pod reads its certificate when it starts, so each has at least half a year to be restarted in.
  duration: 8760h
  renewBefore: 4380h
  privateKey: {algorithm: ECDSA, size: 256}
  usages: [digital signature, server auth, client auth]
  commonName: localhost
  dnsNames:
    - "*.{{ include "toolway.name" $ }}-control.{{ include "toolway.domain" $ }}"
    - "*.{{ include "toolway.name" $ }}-retrieval.{{ include "toolway.domain" $ }}"
    {{- with $.Values.worker.relay.host }}
    - {{ quote . }}
    {{- end }}
    # For `kubectl port-forward`.
    - localhost
{{- end }}
