{{- if not .Values.existingSecret }}
{{- $name := include "kvstore.name" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- $made := dict }}
{{- range list "cluster-secret" "token" "metrics-token" }}
{{- $_ := set $made . (get $kept . | b64dec | default (randAlphaNum 48)) }}
{{- end }}
{{- $entry := "[[token]]\nname = %q\nrole = %q\nvalue = %q\n\n" }}
{{- $tokens := print (printf $entry "app" "write" $made.token) (printf $entry "metrics" "metrics" (get $made "metrics-token")) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "kvstore.labels" . | nindent 4 }}
  annotations:
    # It stays with the volumes, so that clients' tokens still work after a new install.
    helm.sh/resource-policy: keep
data:
  {{- range $key, $value := $made }}
  {{ $key }}: {{ b64enc $value }}
  {{- end }}
  tokens.toml: {{ get $kept "tokens.toml" | default (b64enc $tokens) }}
{{- end }}
