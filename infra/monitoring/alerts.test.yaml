# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'hawser_alerts_active{instance="a", kind="rule_blocked", severity="critical", rule="orders"}', values: 0 2 2 0}
      - {series: 'hawser_alerts_active{instance="b", kind="rule_blocked", severity="critical", rule="orders"}', values: 0 2 2 0}
      - {series: 'up{job="hawser", instance="a"}', values: 1 0+0x20}
      - {series: 'up{job="hawser", instance="b"}', values: 1+0x5 0+0x15}
      - {series: hawser_review_age_seconds, values: 2 3 63+60x5}
      - {series: hawser_alerts_undelivered, values: 0 1+0x15}
    alert_rule_test:
      - {alertname: HawserAlert, eval_time: 0m}
      - alertname: HawserAlert
        eval_time: 2m
        exp_alerts:
          - exp_labels: {kind: rule_blocked, severity: critical, rule: orders}
            exp_annotations: {summary: "2 active: rule_blocked orders", runbook: "docs/alerts.md#rule_blocked"}
      - {alertname: HawserAlert, eval_time: 3m}
      - {alertname: HawserUnreachable, eval_time: 5m}
      - alertname: HawserUnreachable
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No replica of the api role gives metrics.
              runbook: docs/alerts.md#when-hawser-cannot-tell
      - {alertname: HawserNoWorker, eval_time: 1m}
      - alertname: HawserNoWorker
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No worker is running, so nothing is applied and no alert is reviewed.
              runbook: docs/alerts.md#when-hawser-cannot-tell
      - {alertname: HawserWebhookFailing, eval_time: 9m}
      - alertname: HawserWebhookFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The webhook does not take alerts.
              runbook: docs/alerts.md#when-hawser-cannot-tell
