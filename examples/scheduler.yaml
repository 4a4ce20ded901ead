# A job runner that must never run twice at once. It has no ports and no data.
apiVersion: understudy.dev/v1alpha1
kind: ReplicationGroup
metadata: {name: scheduler}
spec: {}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: scheduler}
spec:
  replicas: 2
  selector: {matchLabels: {app: scheduler}}
  template:
    metadata:
      labels: {app: scheduler, understudy.dev/group: scheduler}
    spec:
      securityContext: {runAsUser: 1000, runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway,
           labelSelector: {matchLabels: {app: scheduler}}}
      containers:
        - name: scheduler
          image: busybox:1
          # The term only rises, so whatever the job writes to can use it as a fencing token.
          command: [sh, -c, 'while true; do echo "running the job in term $UNDERSTUDY_TERM"; sleep 1; done']
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
