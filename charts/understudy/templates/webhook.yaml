apiVersion: v1
kind: Service
metadata:
  {{- include "understudy.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "understudy.selector" . | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
---
# The operator fills in caBundle. Leaving it out here keeps every render the same.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ .Release.Name }}
  labels:
    {{- include "understudy.labels" . | nindent 4 }}
webhooks:
  - name: inject.understudy.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    # A labelled pod that started without its sidecar would be a second copy of the app.
    failurePolicy: Fail
    timeoutSeconds: 5
    clientConfig:
      service: {name: {{ .Release.Name }}, namespace: {{ .Release.Namespace }}, path: /inject}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
    objectSelector:
      matchExpressions:
        - {key: understudy.dev/group, operator: Exists}
    {{- with .Values.watchNamespaces }}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
    {{- end }}
