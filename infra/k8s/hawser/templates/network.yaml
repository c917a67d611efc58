{{- $roles := list }}
{{- range list "api" "worker" }}
{{- $roles = append $roles (dict "podSelector" (dict "matchLabels" (include "hawser.selector" (list $ .) | fromYaml))) }}
{{- end }}
{{- $gateway := list (dict "ports" (list (dict "port" "https"))) }}
{{- $api := list (dict "ports" (list (dict "port" "https")) "from" .Values.api.allowFrom) }}
{{- /* Kafka and Connect ask for no password, so this is their only guard. */}}
{{- range $name, $ingress := dict "gateway" $gateway "api" $api "worker" list "cdc" (list (dict "from" $roles)) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "hawser.metadata" (list $ $name) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "hawser.selector" (list $ $name) | nindent 6 }}
  policyTypes: [Ingress]
  ingress: {{ toJson $ingress }}
{{- end }}
