kind: workflow
key: deal-won
category: deals
digest: off
urgent: false
expires_after: 2d
send_window: {days: [mon, tue], start: 09:00, end: 22:00, country: NO, except: [2026-12-24]}
steps:
  - {ref: inbox, channel: in_app}
  - delay: 10m
  - channel: email
    if: recipient.attributes.plan == "pro"
---
kind: template
key: deal-won
channels:
  in_app: {title: Deal won, text: "{{ data.title }}"}
  email:
    subject: "Gewonnen für {{ data.title }}"
    html: |
      <h1>{{ data.title }}</h1>
      <p>Well done.</p>
