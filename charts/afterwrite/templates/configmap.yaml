apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "afterwrite.name" . }}
  labels: {{- include "afterwrite.labels" . | nindent 4 }}
data: {{- merge (dict "afterwrite.toml" .Values.config) .Values.files | toYaml | nindent 2 }}
