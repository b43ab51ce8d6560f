# Runs before the StatefulSet changes. If it fails, Helm changes nothing.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "kvstore.name" . }}-drain
  labels: {{- include "kvstore.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-upgrade,pre-rollback
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: # Not those of the members, or the services would lead to it.
        app.kubernetes.io/name: kvstore-drain
        app.kubernetes.io/instance: {{ quote .Release.Name }}
    spec:
      {{- include "kvstore.pod" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: drain
          {{- include "kvstore.container" . | nindent 10 }}
          command: [python, -c, {{ .Files.Get "scripts/drain.py" | toJson }}]
          env:
            - {name: SET_NAME, value: {{ include "kvstore.name" . }}}
            - {name: PEERS, value: {{ include "kvstore.peers" . }}}
            - {name: SCHEME, value: {{ include "kvstore.scheme" . }}}
            - {name: REPLICAS, value: {{ quote .Values.replicas }}}
            - {name: PROCESSES, value: {{ quote .Values.processes }}}
            {{- include "kvstore.credentialVariables" . | nindent 12 }}
          resources:
            requests: {cpu: 10m, memory: 128Mi}
            limits: {memory: 256Mi}
          volumeMounts: {{- include "kvstore.credentialMounts" . | nindent 12 }}
      volumes:
        # A first install that failed may have left no secret, and must not block the upgrade that mends it.
        {{- include "kvstore.credentialVolumes" . | replace "defaultMode" "optional: true, defaultMode" | nindent 8 }}
