{{- $name := include "kvstore.name" . -}}
# For clients.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "kvstore.labels" . | nindent 4 }}
spec:
  selector: {{- include "kvstore.selector" . | nindent 4 }}
  ports:
    {{- range until (int .Values.processes) }}
    - {name: member-{{ add1 . }}, port: {{ add 7001 . }}, targetPort: member-{{ add1 . }}}
    {{- end }}
---
# For the members, which must find each other before any of them is ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-peers
  labels: {{- include "kvstore.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "kvstore.selector" . | nindent 4 }}
  ports:
    - {name: member-1, port: 7001}
