# Redis copies its own data, and hooks tell it which role to take. Clients use redis:6379.
apiVersion: understudy.dev/v1alpha1
kind: ReplicationGroup
metadata: {name: redis}
spec:
  standby: Hot
  ports: [{name: redis, port: 6379, protocol: TCP}]
  hooks:
    promote: [sh, -c, 'redis-cli -e REPLICAOF NO ONE && redis-cli -e CLIENT UNPAUSE']
    follow: [sh, -c, 'redis-cli -e REPLICAOF "$UNDERSTUDY_PRIMARY_IP" 6379 && redis-cli -e CLIENT UNPAUSE']
    demote: [redis-cli, -e, CLIENT, PAUSE, "60000", WRITE]
    position: [sh, -c, 'redis-cli INFO replication | sed -n "s/^master_repl_offset://p"']
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: redis}
spec:
  replicas: 3
  selector: {matchLabels: {app: redis}}
  template:
    metadata:
      labels: {app: redis, understudy.dev/group: redis}
    spec:
      securityContext: {runAsUser: 999, runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway,
           labelSelector: {matchLabels: {app: redis}}}
      containers:
        - name: redis
          image: redis:7
          # Give it a password before you keep anything of value in it.
          command: [redis-server, --protected-mode, "no", --dir, /tmp, --save, "", --repl-diskless-sync-delay, "0"]
          livenessProbe: {exec: {command: [redis-cli, PING]}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
