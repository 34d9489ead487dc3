{{/* It leaves room for what a StatefulSet adds to its name. */}}
{{- define "afterwrite.name" -}}
{{- ternary .Release.Name (printf "%s-afterwrite" .Release.Name) (contains "afterwrite" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "afterwrite.selector" -}}
app.kubernetes.io/name: afterwrite
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "afterwrite.labels" -}}
{{ include "afterwrite.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The configuration as a table, in lower case since its keys take any. Text that is no TOML stops the release here, and not in the pod. */}}
{{- define "afterwrite.config" -}}
{{- $config := fromToml .Values.config -}}
{{- if $config.Error }}{{ fail (printf "config is not valid TOML: %s" $config.Error) }}{{ end -}}
{{- toJson $config | lower -}}
{{- end }}

{{- define "afterwrite.scheme" -}}
{{- ternary "HTTP" "HTTPS" (empty (dig "admin" "tls" "" (include "afterwrite.config" . | fromJson))) -}}
{{- end }}
