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

{{/* The brokers and the group of the workers' first source, as KEDA names them. A source or a stream without a state_topic stops the release, since its points would be lost with a pod. */}}
{{- define "afterwrite.workerSource" -}}
{{- $found := list -}}
{{- range $section, $tables := fromToml .Values.config -}}
{{- if has (lower $section) (list "sources" "streams") -}}
{{- range $name, $table := $tables -}}
{{- $keys := dict -}}
{{- range $key, $value := $table }}{{ $_ := set $keys (lower $key) $value }}{{ end -}}
{{- if not $keys.state_topic }}{{ fail (printf "%s.%s needs a state_topic, since workers have no lasting volume" $section $name) }}{{ end -}}
{{- $brokers := list -}}
{{- range $broker := splitList "," (join "," (default list $keys.brokers)) | compact -}}
{{- $brokers = append $brokers (ternary (trim $broker) (printf "%s:9092" (trim $broker)) (regexMatch ":[0-9]+ *$" $broker)) -}}
{{- end -}}
{{- $found = append $found (dict "bootstrapServers" (join "," $brokers) "consumerGroup" (default (printf "afterwrite-%s" $name) $keys.group)) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- if not $found }}{{ fail "config needs a Kafka source with a state_topic" }}{{ end -}}
{{- first $found | toJson -}}
{{- end }}

{{- define "afterwrite.scheme" -}}
{{- ternary "HTTP" "HTTPS" (empty (dig "admin" "tls" "" (include "afterwrite.config" . | fromJson))) -}}
{{- end }}

{{/* The job of our targets. AfterwriteDown knows them by this word, which a long name has lost. */}}
{{- define "afterwrite.job" -}}
{{- $name := include "afterwrite.name" . -}}
{{- ternary $name (printf "%s-afterwrite" $name) (contains "afterwrite" $name) -}}
{{- end }}

{{/* shutdown_timeout in whole seconds. One that comes from a variable cannot be read here, and counts as the default. */}}
{{- define "afterwrite.shutdownSeconds" -}}
{{- $text := dig "shutdown_timeout" "" (include "afterwrite.config" . | fromJson) | toString -}}
{{- $units := dict "ms|msec|millis" 0.001 "s|secs?|seconds?" 1 "m|mins?|minutes?" 60 "h|hrs?|hours?" 3600 "d|days?" 86400 -}}
{{- $seconds := 0 -}}
{{- range $part := regexFindAll "[0-9.]+ *[a-z]+" (ternary "" $text (contains "${" $text)) -1 -}}
{{- range $names, $unit := $units -}}
{{- if regexMatch (printf "[0-9. ](%s)$" $names) $part -}}
{{- $seconds = addf $seconds (mulf (regexFind "[0-9.]+" $part) $unit) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- ceil $seconds | int64 | default 8 -}}
{{- end }}

{{/* The pod's containers share this time. A sidecar is told to stop only once the database has, and gets what is left. */}}
{{- define "afterwrite.gracePeriod" -}}
{{- $ours := include "afterwrite.shutdownSeconds" . | int64 -}}
{{- $given := int64 .Values.terminationGracePeriodSeconds -}}
{{- if $given -}}
{{- if le $given $ours }}{{ fail (printf "terminationGracePeriodSeconds must be above shutdown_timeout, which is %ds" $ours) }}{{ end -}}
{{- $given -}}
{{- else if eq .Values.mode "sidecar" -}}
{{- $database := lookup "apps/v1" "StatefulSet" .Release.Namespace .Values.sidecar.statefulSet -}}
{{- max (add $ours 120) (dig "spec" "template" "spec" "terminationGracePeriodSeconds" 0 $database) -}}
{{- else -}}
{{- add $ours 22 -}}
{{- end -}}
{{- end }}

{{/* The rule file. With our own ServiceMonitor, AfterwriteMissing can know how many targets there should be. */}}
{{- define "afterwrite.rules" -}}
{{- $file := .Files.Get "files/alerts.yaml" | fromYaml -}}
{{- $isSidecar := eq .Values.mode "sidecar" -}}
{{- $set := ternary .Values.sidecar.statefulSet (include "afterwrite.name" .) $isSidecar -}}
{{- $job := include "afterwrite.job" . -}}
{{- range $rule := (first $file.groups).rules -}}
{{- if and $.Values.serviceMonitor.enabled (eq $rule.alert "AfterwriteMissing") -}}
{{- $found := printf "count(up{namespace=%q, job=%q}) or vector(0)" $.Release.Namespace $job -}}
{{- $wanted := printf "max(kube_statefulset_replicas{namespace=%q, statefulset=%q}) or vector(%d)" $.Release.Namespace $set (ternary 1 $.Values.standalone.replicas $isSidecar | int64) -}}
{{- if eq $.Values.mode "workers" -}}
{{- $least := ternary $.Values.workers.scaler.minReplicas $.Values.workers.replicas $.Values.workers.scaler.enabled -}}
{{- $wanted = printf "max(kube_deployment_spec_replicas{namespace=%q, deployment=%q}) or vector(%d)" $.Release.Namespace $set (int64 $least) -}}
{{- end -}}
{{- $_ := set $rule "expr" (printf "(%s) < (%s)" $found $wanted) -}}
{{- $_ := set $rule.labels "namespace" $.Release.Namespace -}}
{{- $_ := set $rule.labels "job" $job -}}
{{- $_ := set $rule.annotations "summary" (printf "Prometheus finds only {{ $value }} of the pods of %s" $set) -}}
{{- end -}}
{{- end -}}
{{- toYaml $file -}}
{{- end }}
