# For `promtool test rules`, which `e2e/lint` runs.
rule_files: [../../charts/understudy/monitoring/alerts.yaml]
tests:
  - name: one failover, a short restart and a group without pods alert nobody
    interval: 1m
    input_series:
      - {series: 'understudy_primary{namespace="n", group="g", pod="0"}', values: 1x10 0x50}
      - {series: 'understudy_primary{namespace="n", group="g", pod="1"}', values: 0x11 1x49}
      - {series: 'understudy_term{namespace="n", group="g", pod="0"}', values: 40x10 0 41x49}
      - {series: 'understudy_term{namespace="n", group="g", pod="1"}', values: 40x11 41x49}
      - {series: 'understudy_proxy_rejections_total{namespace="n", group="g"}', values: 0x10 9x50}
      - {series: 'understudy_group_condition{namespace="n", group="off", condition="Ready", reason="NoMembers"}', values: 0x60}
      - {series: 'understudy_group_condition{namespace="n", group="off", condition="Redundant", reason="NoMembers"}', values: 0x60}
      - {series: 'understudy_operator_leading{pod="a"}', values: 1x10 0x50}
      - {series: 'understudy_operator_leading{pod="b"}', values: 0x11 1x49}
      - {series: understudy_operator_reconcile_errors_total, values: 0x10 3x50}
    promql_expr_test:
      - expr: max_over_time(ALERTS{alertstate="firing"}[1h])
        eval_time: 1h
        exp_samples: []
  - name: lasting trouble sets off every alert
    interval: 1m
    input_series:
      - {series: 'understudy_primary{namespace="n", group="g"}', values: 0x60}
      - {series: 'understudy_term{namespace="n", group="g"}', values: 0+1x60}
      - {series: 'understudy_proxy_rejections_total{namespace="n", group="g"}', values: 0+1x60}
      - {series: 'understudy_group_condition{namespace="n", group="g", condition="Ready", reason="AppFailing"}', values: 0x60}
      - {series: 'understudy_group_condition{namespace="n", group="g", condition="Redundant", reason="MembersOutOfSync"}', values: 0x60}
      - {series: understudy_operator_leading, values: 0x60}
      - {series: understudy_operator_reconcile_errors_total, values: 0+1x60}
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 1h
        exp_samples: [{labels: "{}", value: 7}]
    alert_rule_test:
      - alertname: UnderstudyNoPrimary
        eval_time: 2m
        exp_alerts:
          - exp_labels: {namespace: "n", group: g, severity: critical}
            exp_annotations: {summary: "See `kubectl understudy status -n n g`"}
