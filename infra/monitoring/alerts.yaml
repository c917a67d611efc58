# Prometheus alert rules. They expect the api role's /metrics under the job name `hawser`.
groups:
  - name: hawser
    rules:
      # Hawser decides when each kind opens and clears. Every replica gives the same figures, hence `max`.
      - alert: HawserAlert
        expr: max by (kind, severity, rule) (hawser_alerts_active) > 0
        annotations:
          summary: "{{ $value }} active: {{ $labels.kind }} {{ $labels.rule }}"
          runbook: "docs/alerts.md#{{ $labels.kind }}"

      # These cover the failures that Hawser cannot report itself.
      - alert: HawserUnreachable
        expr: absent(up{job="hawser"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of the api role gives metrics.
          runbook: docs/alerts.md#when-hawser-cannot-tell
      - alert: HawserNoWorker
        expr: min(hawser_review_age_seconds) > 60
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No worker is running, so nothing is applied and no alert is reviewed.
          runbook: docs/alerts.md#when-hawser-cannot-tell
      - alert: HawserWebhookFailing
        expr: max(hawser_alerts_undelivered) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The webhook does not take alerts.
          runbook: docs/alerts.md#when-hawser-cannot-tell
