apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "kvstore.name" . }}
  labels: {{- include "kvstore.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "kvstore.selector" . | nindent 6 }}
