{{- range $role, $port := dict "gateway" 8443 "api" 8444 "worker" 0 }}
{{- $values := index $.Values $role }}
{{- $part := list $ $role }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "hawser.metadata" $part | nindent 2 }}
spec:
  {{- if not $values.autoscaling.enabled }}
  replicas: {{ $values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "hawser.selector" $part | nindent 6 }}
  template:
    metadata:
      labels: {{- include "hawser.selector" $part | nindent 8 }}
    spec:
      {{- include "hawser.pod" $ | nindent 6 }}
      terminationGracePeriodSeconds: {{ add 45 (int $.Values.settings.drain_seconds) }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "hawser.selector" $part | nindent 14 }}
      containers:
        - name: {{ $role }}
          {{- include "hawser.container" $.Values.images.shore | nindent 10 }}
          args: [serve, {{ $role }}]
          env: {{- include "hawser.settings" $ | indent 12 }}
          ports:
            - {name: health, containerPort: 8080}
            {{- if $port }}
            - {name: https, containerPort: {{ $port }}}
            {{- end }}
          startupProbe: {httpGet: {path: /healthz, port: health}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /healthz, port: health}, timeoutSeconds: 10, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: health}, periodSeconds: 5, timeoutSeconds: 5}
          resources: {{ toJson $values.resources }}
          volumeMounts:
            - {name: secrets, mountPath: /etc/hawser/secrets, readOnly: true}
            {{- if $port }}
            - {name: tls, mountPath: /etc/hawser/tls, readOnly: true}
            {{- else }}
            # For temporary files only, while rules with `follows` have a backlog.
            - {name: temporary, mountPath: /var/lib/hawser}
            {{- end }}
      volumes:
        - {name: secrets, secret: {secretName: {{ quote $.Values.secrets.roles }}}}
        {{- if $port }}
        - {name: tls, secret: {secretName: {{ quote $.Values.secrets.tls }}}}
        {{- else }}
        - {name: temporary, emptyDir: {}}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "hawser.metadata" $part | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "hawser.selector" $part | nindent 6 }}
{{- if $values.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "hawser.metadata" $part | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $.Release.Name }}-{{ $role }}}
  minReplicas: {{ $values.replicas }}
  maxReplicas: {{ max $values.replicas $values.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: {{ $values.autoscaling.cpuPercent }}}}
{{- end }}
{{- with $values.service }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "hawser.metadata" $part | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  type: {{ .type }}
  selector: {{- include "hawser.selector" $part | nindent 4 }}
  ports:
    - {name: https, port: {{ .port }}, targetPort: https}
{{- end }}
{{- end }}
