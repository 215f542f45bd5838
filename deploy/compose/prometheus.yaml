global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: tocsin
    # DNS discovery finds every replica of a scaled service.
    dns_sd_configs:
      - names: [ingestion, policy, scheduler, renderer, sender, inbox, ledger, admin]
        type: A
        port: 9464
