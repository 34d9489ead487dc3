{{- if eq .Values.mode "standalone" }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "afterwrite.name" . }}
  labels: {{- include "afterwrite.labels" . | nindent 4 }}
spec:
  serviceName: {{ include "afterwrite.name" . }}
  replicas: {{ .Values.standalone.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "afterwrite.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "afterwrite.labels" . | nindent 8 }}
      annotations: {{- toYaml .Values.standalone.podAnnotations | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers: {{- include "afterwrite.container" . | nindent 8 }}
      {{- include "afterwrite.pod" . | nindent 6 }}
      {{- pick .Values.standalone "nodeSelector" "tolerations" "affinity" | toYaml | nindent 6 }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.standalone.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ quote .Values.standalone.storage.size }}
{{- end }}
