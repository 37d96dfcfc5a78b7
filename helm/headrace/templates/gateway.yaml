{{- if .Values.gateway.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "headrace.metadata" (list . "-gateway" "gateway") | nindent 2 }}
spec:
  replicas: {{ .Values.gateway.pods }}
  selector:
    matchLabels:
      {{- include "headrace.selector" (list . "gateway") | nindent 6 }}
  template:
    metadata:
      {{- include "headrace.podMetadata" (list . "gateway") | nindent 6 }}
    spec:
      {{- include "headrace.podSettings" (list . .Values.gateway) | nindent 6 }}
      affinity:
        {{- include "headrace.apart" (list . "gateway") | nindent 8 }}
      containers:
        - name: gateway
          {{- include "headrace.image" . | nindent 10 }}
          command: [headrace, s3-gateway]
          args:
            - --listen=0.0.0.0:{{ .Values.gateway.port }}
            {{- if .Values.tls.enabled }}
            - --tls-cert=/etc/headrace/gateway/tls.crt
            - --tls-key=/etc/headrace/gateway/tls.key
            {{- else }}
            - --trusted-network
            {{- end }}
          env:
            {{- include "headrace.clientEnv" (list . .Values.gateway.tokenSecret) | nindent 12 }}
          ports:
            - {name: s3, containerPort: {{ .Values.gateway.port }}}
          readinessProbe:
            tcpSocket: {port: s3}
            periodSeconds: 3
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml .Values.gateway.resources | nindent 12 }}
          securityContext:
            {{- include "headrace.restricted" . | nindent 12 }}
          {{- if .Values.tls.enabled }}
          volumeMounts:
            {{- include "headrace.secretMount" "tls" | nindent 12 }}
            {{- include "headrace.secretMount" "gateway" | nindent 12 }}
      volumes:
        {{- include "headrace.secretVolume" (list . "tls" "ca.crt") | nindent 8 }}
        {{- include "headrace.secretVolume" (list . "gateway" "tls.crt" "tls.key") | nindent 8 }}
          {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "headrace.metadata" (list . "-gateway" "gateway") | nindent 2 }}
spec:
  type: {{ .Values.gateway.serviceType }}
  selector:
    {{- include "headrace.selector" (list . "gateway") | nindent 4 }}
  ports:
    - {name: s3, port: {{ .Values.gateway.port }}}
{{- end }}
