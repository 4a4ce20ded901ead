# A web server that runs on one of three pods. Each pod takes traffic for it.
apiVersion: understudy.dev/v1alpha1
kind: ReplicationGroup
metadata: {name: hello}
spec:
  ports: [{name: http, port: 8080}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: hello}
spec:
  replicas: 3
  selector: {matchLabels: {app: hello}}
  template:
    metadata:
      labels: {app: hello, understudy.dev/group: hello}
    spec:
      securityContext: {runAsUser: 1000, runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway,
           labelSelector: {matchLabels: {app: hello}}}
      containers:
        - name: web
          image: busybox:1
          command: [sh, -c, 'echo "Hello from $HOSTNAME" >/tmp/index.html; exec httpd -f -p 8080 -h /tmp']
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
