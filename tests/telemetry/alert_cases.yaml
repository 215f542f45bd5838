rule_files: [../../deploy/helm/files/alerts.yaml]
tests:
  - name: a campaign backlog fires no alert
    interval: 1m
    input_series:
      - {series: 'tocsin_consumer_lag{group="tocsin.policy.bulk"}', values: 900000+0x30}
      - {series: 'tocsin_backlog_age_seconds{lane="bulk"}', values: 9000+0x30}
      - {series: 'tocsin_outbox_age_seconds{component="policy", lane="bulk"}', values: 900+0x30}
      - {series: 'tocsin_delivery_age_seconds{channel="email", lane="bulk"}', values: 9000+0x30}
      - {series: 'tocsin_provider_calls_total{channel="email", provider="smtp", result="accepted"}', values: 0+99x30}
      - {series: 'tocsin_provider_calls_total{channel="email", provider="smtp", result="retry"}', values: 0+1x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}
  - name: every alert condition at once
    interval: 1m
    input_series:
      - {series: 'up{job="tocsin-policy", instance="a"}', values: 0+0x40}
      - {series: 'tocsin_stuck{component="renderer"}', values: 1+0x40}
      - {series: 'tocsin_outages_total{component="ledger"}', values: 0+30x40}
      - {series: 'tocsin_errors_total{component="ledger"}', values: 0+1x40}
      - {series: 'tocsin_outbox_age_seconds{component="policy", lane="normal"}', values: 0+60x40}
      - {series: 'tocsin_consumer_lag{group="tocsin.policy.urgent"}', values: 600+0x40}
      - {series: 'tocsin_backlog_age_seconds{lane="urgent"}', values: 40+0x40}
      - {series: 'tocsin_timer_age_seconds', values: 0+60x40}
      - {series: 'tocsin_delivery_age_seconds{channel="sms", lane="urgent"}', values: 40+0x40}
      - {series: 'tocsin_latency_seconds_bucket{channel="sms", lane="urgent", le="10.0"}', values: 0+1x40}
      - {series: 'tocsin_latency_seconds_bucket{channel="sms", lane="urgent", le="30.0"}', values: 0+9x40}
      - {series: 'tocsin_latency_seconds_bucket{channel="sms", lane="urgent", le="+Inf"}', values: 0+9x40}
      - {series: 'tocsin_provider_calls_total{channel="sms", provider="twilio", result="retry"}', values: 0+9x40}
      - {series: 'tocsin_outcomes_total{channel="sms", status="failed"}', values: 0+9x40}
      - {series: 'tocsin_senders_paused', values: 1+0x40}
      - {series: 'tocsin_task_unhealthy{component="policy", task="consumer normal"}', values: 1+0x40}
      - {series: 'tocsin_deferred_records{component="policy"}', values: 5+0x40}
      - {series: 'tocsin_lost_records_total{group="g", topic="t"}', values: 0+1x40}
      - {series: 'tocsin_render_queue_size', values: 5000+0x40}
      - {series: 'tocsin_sources_failing', values: 1+0x40}
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 40m
        exp_samples: [{labels: "{}", value: 18}]
  - name: a single loss, in a series that did not exist before
    interval: 1m
    input_series:
      - {series: 'tocsin_lost_records_total{group="g", topic="t"}', values: _x10 50+0x120}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertname="TocsinRecordsLost"})', eval_time: 12m, exp_samples: [{labels: "{}", value: 1}]}
      - {expr: ALERTS, eval_time: 100m, exp_samples: []}
