{{/* One item for `containers` or, as a sidecar, for `initContainers`. */}}
{{- define "afterwrite.container" -}}
{{- $isSidecar := eq .Values.mode "sidecar" -}}
{{- if and .Values.sidecar.writableFolder (not .Values.sidecar.dataVolume) -}}
{{- fail "set sidecar.dataVolume: Cassandra's image takes over all files on its own volume" -}}
{{- end -}}
{{- $scheme := include "afterwrite.scheme" . -}}
- name: afterwrite
  image: {{ printf "%s:%s" .Values.image.repository (default .Chart.AppVersion .Values.image.tag) | quote }}
  imagePullPolicy: {{ .Values.image.pullPolicy }}
  {{- if $isSidecar }}
  # It starts before the database and stops after it, which deletes its log as it shuts down.
  restartPolicy: Always
  {{- end }}
  args: [run]
  ports:
    - { name: afterwrite, containerPort: 9667 }
  env:
    - name: POD_NAME
      valueFrom: { fieldRef: { fieldPath: metadata.name } }
    - { name: AFTERWRITE_CONFIG, value: /etc/afterwrite/afterwrite.toml }
    - { name: AFTERWRITE__DATA_DIR, value: /var/lib/afterwrite }
    - { name: AFTERWRITE__TRIGGER_ROOT_DIR, value: /etc/afterwrite }
    - { name: AFTERWRITE__ADMIN__LISTEN, value: {{ printf "%s:9667" .Values.listenAddress | quote }} }
    {{- /* A Deployment's pod never comes back under its name, so the group must not wait for it. */}}
    {{- if ne .Values.mode "workers" }}
    - { name: AFTERWRITE__INSTANCE_ID, value: {{ printf "$(POD_NAME).%s" .Release.Namespace | quote }} }
    {{- end }}
    {{- range $name, $from := .Values.secretEnv }}
    - name: {{ quote $name }}
      valueFrom: { secretKeyRef: { name: {{ quote $from.secret }}, key: {{ quote $from.key }} } }
    {{- end }}
  startupProbe:
    httpGet: { path: /readyz, port: 9667, scheme: {{ $scheme }} }
    periodSeconds: 1
    failureThreshold: 600
  readinessProbe:
    httpGet: { path: /readyz, port: 9667, scheme: {{ $scheme }} }
    timeoutSeconds: 5
  livenessProbe:
    httpGet: { path: /healthz, port: 9667, scheme: {{ $scheme }} }
    timeoutSeconds: 5
    failureThreshold: 6
  resources: {{- toYaml .Values.resources | nindent 4 }}
  securityContext: {{- toYaml .Values.securityContext | nindent 4 }}
  volumeMounts:
    # A whole folder, since a mount with subPath would not follow the ConfigMap.
    - { name: afterwrite-config, mountPath: /etc/afterwrite, readOnly: true }
    {{- if $isSidecar }}
    {{- with .Values.sidecar }}
    - { name: {{ default .databaseVolume .dataVolume | quote }}, mountPath: /var/lib/afterwrite, subPath: afterwrite }
    - { name: {{ quote .databaseVolume }}, mountPath: {{ quote .databasePath }}, readOnly: true }
    {{- if .writableFolder }}
    - { name: {{ quote .databaseVolume }}, mountPath: {{ printf "%s/%s" .databasePath .writableFolder | quote }}, subPath: {{ quote .writableFolder }} }
    {{- end }}
    {{- end }}
    {{- else }}
    - { name: data, mountPath: /var/lib/afterwrite }
    {{- end }}
    {{- range $number, $secret := .Values.secretFiles }}
    - { name: afterwrite-secret-{{ $number }}, mountPath: {{ printf "/etc/secrets/%s" $secret | quote }}, readOnly: true }
    {{- end }}
{{- end }}

{{/* Items for `volumes`. */}}
{{- define "afterwrite.volumes" -}}
- name: afterwrite-config
  configMap: { name: {{ include "afterwrite.name" . }} }
{{- if eq .Values.mode "workers" }}
- name: data
  emptyDir: {}
{{- end }}
{{- range $number, $secret := .Values.secretFiles }}
- name: afterwrite-secret-{{ $number }}
  secret: { secretName: {{ quote $secret }} }
{{- end }}
{{- end }}

{{/* What all uses put into a pod's spec, beside the container. */}}
{{- define "afterwrite.pod" -}}
terminationGracePeriodSeconds: {{ include "afterwrite.gracePeriod" . }}
volumes: {{- include "afterwrite.volumes" . | nindent 2 }}
{{- with .Values.fsGroup }}
securityContext: { fsGroup: {{ int64 . }}, fsGroupChangePolicy: OnRootMismatch }
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
