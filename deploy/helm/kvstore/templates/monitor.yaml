{{- if .Values.monitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "kvstore.name" . }}
  labels:
    {{- include "kvstore.labels" . | nindent 4 }}
    {{- with .Values.monitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  # It makes the job `kvstore`, which the alert rules expect.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "kvstore.selector" . | nindent 6 }}
  podMetricsEndpoints:
    {{- range until (int .Values.processes) }}
    - port: member-{{ add1 . }}
      interval: {{ $.Values.monitor.interval }}
      scheme: {{ include "kvstore.scheme" $ }}
      authorization:
        credentials: {name: {{ include "kvstore.secret" $ | quote }}, key: metrics-token}
      {{- with $.Values.tls.secretName }}
      tlsConfig:
        serverName: {{ include "kvstore.peers" $ }}
        ca:
          secret: {name: {{ quote . }}, key: ca.crt}
      {{- end }}
    {{- end }}
{{- end }}
