{{- if .Values.networkPolicy.operator }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "understudy.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "understudy.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # No selector can name the API server.
    - ports: [{port: 8443}, {port: 8080}]
{{- end }}
{{- range .Values.networkPolicy.memberNamespaces }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-members
  namespace: {{ quote . }}
  labels:
    {{- include "understudy.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchExpressions: [{key: understudy.dev/member, operator: Exists}]
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions: [{key: understudy.dev/member, operator: Exists}]
      ports: [{port: 7302}, {port: 7303}, {port: 7304}, {port: 7305}]
    - ports: [{port: 7301}]
{{- end }}
