{{/* These two take the chart's context and a part's name. */}}
{{- define "hawser.selector" -}}
app.kubernetes.io/name: hawser
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "hawser.metadata" -}}
name: {{ (first .).Release.Name }}-{{ last . }}
labels:
  {{- include "hawser.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
{{- end }}

{{- define "hawser.pod" -}}
automountServiceAccountToken: false
# Service links set variables such as HAWSER_GATEWAY_PORT, which Hawser would read as settings.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson .Values.images.pullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}

{{/* Takes an image. */}}
{{- define "hawser.container" -}}
image: {{ printf "%s@%s" .repository .digest | quote }}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "hawser.settings" -}}
{{- $given := dict "secrets_dir" "/etc/hawser/secrets" "tls_cert_file" "/etc/hawser/tls/tls.crt" "tls_key_file" "/etc/hawser/tls/tls.key" }}
{{- $_ := set $given "mysql_dsn" (printf "mysql://hawser@%s:%d" .Values.mysql.host (int .Values.mysql.port)) }}
{{- $_ := set $given "kafka" (printf "%s-cdc:9092" .Release.Name) }}
{{- $_ := set $given "capture_url" (printf "http://%s-cdc:8083" .Release.Name) }}
{{- range $name, $value := mergeOverwrite $given .Values.settings }}
- {name: HAWSER_{{ upper $name }}, value: {{ kindIs "slice" $value | ternary (join "," $value) (toString $value) | quote }}}
{{- end }}
{{- end }}
