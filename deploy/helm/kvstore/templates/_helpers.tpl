{{/* Short enough that a member's name, with its two numbers, has at most 64 characters. */}}
{{- define "kvstore.name" -}}
{{- ternary .Release.Name (printf "%s-kvstore" .Release.Name) (contains "kvstore" .Release.Name) | trunc 50 | trimSuffix "-" -}}
{{- end }}

{{- define "kvstore.selector" -}}
app.kubernetes.io/name: kvstore
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvstore.labels" -}}
{{ include "kvstore.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The name of all pods together. Each pod's own name lies under it. */}}
{{- define "kvstore.peers" -}}
{{ include "kvstore.name" . }}-peers.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{- define "kvstore.secret" -}}
{{ .Values.existingSecret | default (include "kvstore.name" .) }}
{{- end }}

{{- define "kvstore.scheme" -}}
{{ if .Values.tls.secretName }}https{{ else }}http{{ end }}
{{- end }}

{{- define "kvstore.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (toString (.Values.image.tag | default .Chart.AppVersion)) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "kvstore.pod" -}}
automountServiceAccountToken: false
# The variables that Kubernetes makes up for a service named kvstore would look like flags.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}

{{- define "kvstore.credentialVolumes" -}}
- name: secrets
  secret: {secretName: {{ include "kvstore.secret" . | quote }}, defaultMode: 288}
{{- with .Values.tls.secretName }}
- name: tls
  secret: {secretName: {{ quote . }}, defaultMode: 288}
{{- end }}
{{- end }}

{{- define "kvstore.credentialMounts" -}}
- {name: secrets, mountPath: /secrets, readOnly: true}
{{- if .Values.tls.secretName }}
- {name: tls, mountPath: /tls, readOnly: true}
{{- end }}
{{- end }}

{{/* Both nodes and commands read these. */}}
{{- define "kvstore.credentialVariables" -}}
- {name: KVSTORE_SECRET_FILE, value: /secrets/cluster-secret}
{{- if .Values.tls.secretName }}
- {name: KVSTORE_TLS_CA, value: /tls/ca.crt}
{{- end }}
{{- end }}
