# A controller with a pool of workers, made of four copies of one program.
#
# The primary is the controller. It takes a batch, and sends each word as a job to its own sidecar,
# which gives it to the replica with the lowest load factor. If the controller dies, a worker takes
# its place; with no worker left, the controller does the jobs itself.
#
#   kubectl apply -f examples/workers.yaml
#   kubectl run client -qi --rm --restart=Never --image=busybox:1 -- \
#     wget -qO- --post-data 'one two three' http://pool:8080/cgi-bin/batch
#   kubectl understudy status pool
apiVersion: understudy.dev/v1alpha1
kind: ReplicationGroup
metadata:
  name: pool
spec:
  standby: Hot
  ports:
    - {name: http, port: 8080}
---
apiVersion: understudy.dev/v1alpha1
kind: LoadBalancingPolicy
metadata:
  name: pool
spec:
  group: pool
  method: LoadFactor
  routes:
    - {pathPrefix: /cgi-bin/job, to: Workers}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: pool
data:
  # The sidecar listens on 28080 for the app's 8080. A GET is repeated if its worker dies.
  batch: |
    #!/bin/sh
    printf 'Content-Type: text/plain\r\n\r\n'
    echo "controller $(hostname)"
    for word in $(head -c "$CONTENT_LENGTH" | tr -cs 'a-z0-9' ' '); do
      wget -qO- "http://127.0.0.1:28080/cgi-bin/job?$word" &
    done
    wait
  job: |
    #!/bin/sh
    sleep 1
    printf 'Content-Type: text/plain\r\n\r\n'
    echo "worker $(hostname) $QUERY_STRING $(printf %s "$QUERY_STRING" | sha256sum | head -c 8)"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pool
spec:
  replicas: 4
  selector:
    matchLabels: {app: pool}
  template:
    metadata:
      labels: {app: pool, understudy.dev/group: pool}
    spec:
      securityContext:
        runAsUser: 1000
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: app
          image: busybox:1
          command: [httpd, -f, -p, "8080", -h, /www]
          ports:
            - {name: http, containerPort: 8080}
          volumeMounts:
            - {name: scripts, mountPath: /www/cgi-bin}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - name: scripts
          configMap: {name: pool, defaultMode: 0555}
