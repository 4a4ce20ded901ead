# A Prometheus rule file. `monitoring.alerts` installs it as a PrometheusRule.
groups:
  - name: understudy
    rules:
      # From the members themselves, so it needs no operator.
      - alert: UnderstudyNoPrimary
        expr: max by (namespace, group) (understudy_primary) == 0
        for: 1m
        labels: {severity: critical}
        annotations: &group
          summary: "See `kubectl understudy status -n {{ $labels.namespace }} {{ $labels.group }}`"
      - alert: UnderstudyGroupNotReady
        expr: max by (namespace, group) (understudy_group_condition{condition="Ready", reason!="NoMembers"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations: *group
      # A group that is scaled to nothing is left in peace.
      - alert: UnderstudyGroupDegraded
        expr: >-
          max by (namespace, group, condition) (understudy_group_condition{condition!="Ready"}) == 0
          unless on (namespace, group) understudy_group_condition{reason="NoMembers"}
        for: 30m
        labels: {severity: warning}
        annotations: *group
      - alert: UnderstudyPrimaryFlapping
        expr: changes(max by (namespace, group) (understudy_term)[30m:1m]) > 5
        labels: {severity: warning}
        annotations: *group
      # Malformed requests are the clients' trouble.
      - alert: UnderstudyRequestsRejected
        expr: sum by (namespace, group) (rate(understudy_proxy_rejections_total{reason!~"BrokenBody|Host|TransferCoding|Connect"}[2m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: *group
      - alert: UnderstudyOperatorDown
        expr: absent(understudy_operator_leading == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No operator is active, so members cannot be replaced and credentials are not renewed
      - alert: UnderstudyOperatorFailing
        expr: sum(rate(understudy_operator_reconcile_errors_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The operator keeps failing to reconcile; its log names the group and the cause
