{{- if eq .Values.mode "workers" }}
{{- $name := include "afterwrite.name" . }}
{{- $source := include "afterwrite.workerSource" . | fromJson }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "afterwrite.labels" . | nindent 4 }}
spec:
  {{- if not .Values.workers.scaler.enabled }}
  replicas: {{ .Values.workers.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: {{- include "afterwrite.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "afterwrite.labels" . | nindent 8 }}
      annotations: {{- toYaml .Values.workers.podAnnotations | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers: {{- include "afterwrite.container" . | nindent 8 }}
      {{- include "afterwrite.pod" . | nindent 6 }}
      {{- pick .Values.workers "nodeSelector" "tolerations" "affinity" | toYaml | nindent 6 }}
{{- with .Values.workers.maxUnavailable }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "afterwrite.labels" $ | nindent 4 }}
spec:
  maxUnavailable: {{ toJson . }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "afterwrite.selector" $ | nindent 6 }}
{{- end }}
{{- with .Values.workers.scaler }}
{{- if .enabled }}
{{- if gt (int64 .minReplicas) (int64 .maxReplicas) }}{{ fail "workers.scaler.minReplicas is above maxReplicas" }}{{ end }}
{{- $metadata := mergeOverwrite (dict "lagThreshold" (int64 .lag | toString) "excludePersistentLag" "true") $source .metadata }}
{{- range $key := list "bootstrapServers" "consumerGroup" }}
{{- if or (not (get $metadata $key)) (contains "${" (get $metadata $key)) }}
{{- fail (printf "set workers.scaler.metadata.%s, since the configuration does not spell it out" $key) }}
{{- end }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels: {{- include "afterwrite.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: { name: {{ $name }} }
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  triggers:
    - type: kafka
      metadata: {{- toYaml $metadata | nindent 8 }}
      {{- with .authenticationRef }}
      authenticationRef: { name: {{ quote . }} }
      {{- end }}
{{- end }}
{{- end }}
{{- end }}
