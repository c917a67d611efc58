{{- $part := list . "cdc" -}}
# There is one Kafka and one capture, since one binlog orders the changes. While they are down, changes wait in it.
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "hawser.metadata" $part | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ .Release.Name }}-cdc
  selector:
    matchLabels: {{- include "hawser.selector" $part | nindent 6 }}
  template:
    metadata:
      labels: {{- include "hawser.selector" $part | nindent 8 }}
      annotations:
        hawser/properties: |
          # The capture reads this as a file.
          {{- range $name, $value := .Values.capture.properties }}
          {{ $name }}={{ toString $value | replace "\\" "\\\\" }}
          {{- end }}
    spec:
      {{- include "hawser.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: 60
      containers:
        - name: kafka
          {{- include "hawser.container" .Values.images.cdc | nindent 10 }}
          args: [kafka]
          env:
            - {name: HAWSER_LISTEN_HOST, value: 0.0.0.0}
            - {name: HAWSER_KAFKA_HOST, value: {{ .Release.Name }}-cdc}
          ports:
            - {name: kafka, containerPort: 9092}
          startupProbe: {tcpSocket: {port: kafka}, failureThreshold: 180}
          livenessProbe: {tcpSocket: {port: kafka}, failureThreshold: 6}
          resources: {{ toJson .Values.kafka.resources }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/hawser, subPath: kafka}
            - {name: tmp, mountPath: /tmp, subPath: kafka}
        - name: capture
          {{- include "hawser.container" .Values.images.cdc | nindent 10 }}
          args: [capture]
          env:
            - {name: HAWSER_LISTEN_HOST, value: 0.0.0.0}
            - {name: HAWSER_MYSQL_HOST, value: {{ quote .Values.mysql.host }}}
            - {name: HAWSER_MYSQL_PORT, value: {{ quote .Values.mysql.port }}}
            - {name: HAWSER_DATABASES, value: {{ join "," .Values.mysql.databases | quote }}}
            - name: HAWSER_CAPTURE_PASSWORD
              valueFrom: {secretKeyRef: {name: {{ quote .Values.secrets.capture }}, key: hawser_capture_password}}
          ports:
            - {name: connect, containerPort: 8083}
          startupProbe: {tcpSocket: {port: connect}, failureThreshold: 180}
          livenessProbe: {tcpSocket: {port: connect}, failureThreshold: 6}
          resources: {{ toJson .Values.capture.resources }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/hawser, subPath: capture}
            - {name: properties, mountPath: /var/lib/hawser/connector.local.properties, subPath: local}
            - {name: tmp, mountPath: /tmp, subPath: capture}
      volumes:
        - {name: tmp, emptyDir: {sizeLimit: 256Mi}}
        - name: properties
          downwardAPI:
            items:
              - {path: local, fieldRef: {fieldPath: "metadata.annotations['hawser/properties']"}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.kafka.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.kafka.storage }}}
---
apiVersion: v1
kind: Service
metadata: {{- include "hawser.metadata" $part | nindent 2 }}
spec:
  clusterIP: None
  # The capture finds Kafka by this name before the pod is ready.
  publishNotReadyAddresses: true
  selector: {{- include "hawser.selector" $part | nindent 4 }}
  ports:
    - {name: kafka, port: 9092}
    - {name: connect, port: 8083}
