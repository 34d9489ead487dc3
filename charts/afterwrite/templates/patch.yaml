{{- if eq .Values.mode "sidecar" }}
# The database's StatefulSet is not this release's to change, so the change is kept here for kubectl.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "afterwrite.name" . }}-patch
  labels: {{- include "afterwrite.labels" . | nindent 4 }}
data:
  patch: |
    spec:
      template:
        spec:
          initContainers: {{- include "afterwrite.container" . | nindent 12 }}
          {{- include "afterwrite.pod" . | nindent 10 }}
{{- end }}
