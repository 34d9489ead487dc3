apiVersion: v1
kind: Service
metadata:
  name: {{ include "afterwrite.name" . }}
  labels: {{- include "afterwrite.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # A sidecar is worth scraping while its database is not ready.
  publishNotReadyAddresses: true
  ports:
    - { name: http, port: 9667, targetPort: 9667 }
  {{- if eq .Values.mode "sidecar" }}
  selector: {{- toYaml .Values.sidecar.podLabels | nindent 4 }}
  {{- else }}
  selector: {{- include "afterwrite.selector" . | nindent 4 }}
  {{- end }}
