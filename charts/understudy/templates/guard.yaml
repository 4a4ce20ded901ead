# Where the webhook does not act, after an uninstall or in a namespace that is not watched, every
# labelled pod would run the app at once. The API server evaluates this by itself, so it is kept.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}
  labels:
    {{- include "understudy.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    objectSelector:
      matchExpressions:
        - {key: understudy.dev/group, operator: Exists}
  validations:
    - expression: has(object.spec.initContainers) && object.spec.initContainers.exists(c, c.name == 'understudy')
      message: >-
        the pod has the label understudy.dev/group but got no sidecar, so it could be a second copy
        of the app: install Understudy with this namespace among its watchNamespaces, or scale to
        one and remove the label
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .Release.Name }}
  labels:
    {{- include "understudy.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  policyName: {{ .Release.Name }}
  validationActions: [Deny]
