# Gitea as it comes, with its SQLite database, repositories and sessions on one volume.
# Clients use gitea:3000, and the first user to register becomes the administrator.
apiVersion: understudy.dev/v1alpha1
kind: ReplicationGroup
metadata: {name: gitea}
spec:
  ports: [{name: http, port: 3000}]
  files: [{path: /var/lib/gitea}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: gitea}
data:
  app.ini: |
    RUN_USER = git
    [server]
    DISABLE_SSH = true
    [database]
    DB_TYPE = sqlite3
    SQLITE_JOURNAL_MODE = WAL
    [session]
    PROVIDER = file
    [security]
    INSTALL_LOCK = true
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: gitea}
spec:
  replicas: 3
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: gitea}}
  template:
    metadata:
      labels: {app: gitea, understudy.dev/group: gitea}
    spec:
      securityContext: {runAsUser: 1000, fsGroup: 1000, runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway,
           labelSelector: {matchLabels: {app: gitea}}}
      volumes: [{name: defaults, configMap: {name: gitea}}]
      containers:
        - name: gitea
          image: gitea/gitea:1.25-rootless
          # Gitea adds its secrets to its settings, so those are kept with its data.
          command:
            - sh
            - -ec
            - |
              if [ ! -e "$GITEA_APP_INI" ]; then
                key=$(gitea generate secret SECRET_KEY)
                { cat /defaults/app.ini; echo "SECRET_KEY = $key"; } >"$GITEA_APP_INI.new"
                mv "$GITEA_APP_INI.new" "$GITEA_APP_INI"
              fi
              exec gitea web --config "$GITEA_APP_INI"
          env:
            - {name: USER, value: git}
            - {name: HOME, value: /var/lib/gitea/git}
            - {name: GITEA_WORK_DIR, value: /var/lib/gitea}
            - {name: GITEA_APP_INI, value: /var/lib/gitea/app.ini}
          volumeMounts:
            - {name: data, mountPath: /var/lib/gitea}
            - {name: defaults, mountPath: /defaults}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 10Gi}}}
