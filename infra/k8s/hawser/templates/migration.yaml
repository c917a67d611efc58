apiVersion: batch/v1
kind: Job
metadata:
  {{- include "hawser.metadata" (list . "migration") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  backoffLimit: 4
  template:
    metadata:
      labels: {{- include "hawser.selector" (list . "migration") | nindent 8 }}
    spec:
      {{- include "hawser.pod" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: migration
          {{- include "hawser.container" .Values.images.shore | nindent 10 }}
          args: [shore, init, --no-token]
          env: {{- include "hawser.settings" . | indent 12 }}
          resources: {{ toJson .Values.api.resources }}
          volumeMounts:
            - {name: secrets, mountPath: /etc/hawser/secrets, readOnly: true}
      volumes:
        - name: secrets
          projected:
            sources:
              - secret: {name: {{ quote .Values.secrets.roles }}}
              - secret: {name: {{ quote .Values.secrets.owner }}}
