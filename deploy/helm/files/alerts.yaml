# Prometheus alerting rules. See docs/operations.md for how to respond to each alert.
groups:
  - name: tocsin
    rules:
      - alert: TocsinDown
        expr: up{job=~".*tocsin.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} of {{ $labels.job }} is not responding."
      - alert: TocsinStuck
        expr: max by (component) (max_over_time(tocsin_stuck[5m])) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.component }} has spent over two minutes on one batch."
      - alert: TocsinTaskUnhealthy
        expr: max by (component, task) (tocsin_task_unhealthy) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.task }} in {{ $labels.component }} is unhealthy."
      - alert: TocsinRecordsDeferred
        expr: max by (component) (tocsin_deferred_records) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.component }} is repeatedly retrying {{ $value | humanize }} records."
      - alert: TocsinRecordsLost
        # `increase` misses a loss that a new process reports before its first scrape.
        expr: |
          sum by (group, topic) (
            increase(tocsin_lost_records_total[1h]) > 0
            or (tocsin_lost_records_total > 0 unless tocsin_lost_records_total offset 1h)
          )
        labels: {severity: critical}
        annotations:
          summary: "Kafka deleted records of {{ $labels.topic }} before {{ $labels.group }} read them."
      - alert: TocsinSourceFailing
        expr: max(tocsin_sources_failing) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} Kafka sources cannot be read."
      - alert: TocsinOutage
        expr: |
          sum by (component) (rate(tocsin_outages_total[2m])) > 0
          or min by (component) (tocsin_measured) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.component }} cannot reach PostgreSQL or Kafka."
      - alert: TocsinOutboxOld
        expr: max by (component, lane) (tocsin_outbox_age_seconds{lane!="bulk"}) > 120
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.component }} has not published {{ $labels.lane }} events for {{ $value | humanizeDuration }}."
      - alert: TocsinConsumerBehind
        expr: |
          sum by (group) (tocsin_consumer_lag{group!~".*[.]bulk"}) > 10000
          or sum by (group) (tocsin_consumer_lag{group=~".*[.](urgent|control|verdicts|renewals)"}) > 500
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.group }} is {{ $value | humanize }} records behind."
      - alert: TocsinBacklogOld
        expr: |
          max by (lane) (tocsin_backlog_age_seconds{lane="urgent"}) > 30
          or max by (lane) (tocsin_backlog_age_seconds{lane="normal"}) > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A trigger in the {{ $labels.lane }} lane has waited {{ $value | humanizeDuration }} to start."
      - alert: TocsinRenderQueueLong
        expr: max(tocsin_render_queue_size) > 1000
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanize }} messages are waiting for the renderer's worker pool."
      - alert: TocsinTimersLate
        expr: max(tocsin_timer_age_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A timer is overdue by {{ $value | humanizeDuration }}."
      - alert: TocsinDeliveriesLate
        expr: |
          max by (channel, lane) (tocsin_delivery_age_seconds{lane="urgent"}) > 30
          or max by (channel, lane) (tocsin_delivery_age_seconds{lane="normal"}) > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A delivery on {{ $labels.channel }} ({{ $labels.lane }}) has waited {{ $value | humanizeDuration }} for its first attempt."
      - alert: TocsinUrgentSlow
        expr: |
          histogram_quantile(0.95, sum by (channel, le) (rate(tocsin_latency_seconds_bucket{lane="urgent"}[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p95 latency of urgent {{ $labels.channel }} messages is {{ $value | humanizeDuration }}."
      - alert: TocsinProviderFailing
        expr: |
          sum by (channel, provider) (rate(tocsin_provider_calls_total{result=~"retry|unknown|account_fault|sender_rejected"}[5m]))
          / sum by (channel, provider) (rate(tocsin_provider_calls_total[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.channel }} calls to {{ $labels.provider }} fail."
      - alert: TocsinMessagesFailing
        expr: |
          sum by (channel) (rate(tocsin_outcomes_total{status="failed"}[15m]))
          / sum by (channel) (rate(tocsin_outcomes_total{status=~"sent|failed"}[15m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of {{ $labels.channel }} messages are failing."
      - alert: TocsinErrors
        expr: sum by (component) (increase(tocsin_errors_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.component }} dead-lettered a record or had a background task fail."
      - alert: TocsinSendersPaused
        expr: max(tocsin_senders_paused) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "TOCSIN_SENDERS_PAUSED is set, so no provider is called."
