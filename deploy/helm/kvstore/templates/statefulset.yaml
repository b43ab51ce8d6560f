{{- $name := include "kvstore.name" . }}
{{- $peers := include "kvstore.peers" . }}
{{- $founders := min 3 .Values.replicas | int }}
{{- $memory := dict "limits" (dict "memory" (printf "%dGi" (int .Values.processes))) }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "kvstore.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  serviceName: {{ $name }}-peers
  # Founders become ready together. An update still takes one pod at a time, and so one zone.
  podManagementPolicy: Parallel
  updateStrategy: {type: RollingUpdate}
  minReadySeconds: {{ .Values.minReadySeconds }}
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Retain, whenScaled: Retain}
  selector:
    matchLabels: {{- include "kvstore.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvstore.selector" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "kvstore.pod" . | nindent 6 }}
      serviceAccountName: {{ $name }}
      terminationGracePeriodSeconds: 90
      affinity: {{ toJson .Values.affinity }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          labelSelector:
            matchLabels: {{- include "kvstore.selector" . | nindent 14 }}
        {{- with .Values.zoneLabel }}
        - topologyKey: {{ quote . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "kvstore.selector" $ | nindent 14 }}
        {{- end }}
      initContainers:
        - name: zone
          {{- include "kvstore.container" . | nindent 10 }}
          command: [python, -c, {{ .Files.Get "scripts/zone.py" | toJson }}]
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: ZONE_LABEL, value: {{ quote .Values.zoneLabel }}}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 64Mi}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: api, mountPath: /api, readOnly: true}
      containers:
        - name: kvstore
          {{- include "kvstore.container" . | nindent 10 }}
          command: [sh, -ec, 'zone=`cat /data/zone`; exec kvstore node --zone "$zone"']
          env:
            - {name: KVSTORE_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: KVSTORE_DATA_DIR, value: /data/host}
            - {name: KVSTORE_PROCESSES, value: {{ quote .Values.processes }}}
            - {name: KVSTORE_ADVERTISE, value: "$(KVSTORE_NAME).{{ $peers }}:7001"}
            # The first pods are named too, so that no others can found a cluster without them.
            - name: KVSTORE_JOIN
              value: "{{ range until $founders }}{{ $name }}-{{ . }}.{{ $peers }}:7001,{{ end }}{{ $peers }}:7001"
            - {name: KVSTORE_EXPECT, value: {{ quote $founders }}}
            - {name: KVSTORE_TOKENS_FILE, value: /secrets/tokens.toml}
            - {name: KVSTORE_URL, value: "{{ include "kvstore.scheme" . }}://$(KVSTORE_ADVERTISE)"}
            {{- include "kvstore.credentialVariables" . | nindent 12 }}
            {{- if .Values.tls.secretName }}
            - {name: KVSTORE_TLS_CERT, value: /tls/tls.crt}
            - {name: KVSTORE_TLS_KEY, value: /tls/tls.key}
            {{- end }}
            {{- range $flag, $value := .Values.flags }}
            - {name: KVSTORE_{{ $flag | upper | replace "-" "_" }}, value: {{ toJson $value | trimAll "\"" | quote }}}
            {{- end }}
          ports:
            {{- range until (int .Values.processes) }}
            - {name: member-{{ add1 . }}, containerPort: {{ add 7001 . }}}
            {{- end }}
          # A node that salvages damaged files opens its port only afterwards.
          startupProbe:
            httpGet: {path: /healthz, port: member-1, scheme: {{ include "kvstore.scheme" . | upper }}}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 1800
          livenessProbe:
            httpGet: {path: /healthz, port: member-1, scheme: {{ include "kvstore.scheme" . | upper }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            {{- if eq (int .Values.processes) 1 }}
            httpGet: {path: /readyz, port: member-1, scheme: {{ include "kvstore.scheme" . | upper }}}
            {{- else }}
            exec:
              command: [python, -c, {{ .Files.Get "scripts/ready.py" | toJson }}]
            {{- end }}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ merge (deepCopy .Values.resources) $memory | toJson }}
          volumeMounts:
            - {name: data, mountPath: /data}
            {{- include "kvstore.credentialMounts" . | nindent 12 }}
      volumes:
        {{- include "kvstore.credentialVolumes" . | nindent 8 }}
        - name: api
          projected:
            sources:
              - serviceAccountToken: {path: token, expirationSeconds: 600}
              - configMap: {name: kube-root-ca.crt}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.storage.size }}}
