# Three pods take turns at a job, with kazoo's own Lock and no ZooKeeper ensemble.
# Build the Dockerfile beside this file, and put your name for the image below.
apiVersion: understudy.dev/v1alpha1
kind: ReplicationGroup
metadata: {name: workers}
spec:
  standby: Hot
  sessions: {zookeeper: true}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: workers}
spec:
  replicas: 3
  selector: {matchLabels: {app: workers}}
  template:
    metadata: {labels: {app: workers, understudy.dev/group: workers}}
    spec:
      securityContext: {runAsUser: 1000, runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: worker
          image: local.test/kazoo-lock:1
          command: [python, /lock.py]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
