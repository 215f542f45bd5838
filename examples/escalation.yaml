# On-call escalation. It stops when any recipient reads the inbox item or the incident is acknowledged.
#   tocsin trigger incident --to ana --to ben --data '{"title": "Disk full", "primary": "ana"}'

kind: workflow
key: incident
category: on-call
urgent: true
stop_on_read: anyone
data_schema: {type: object, required: [title, primary]}
events:
  - {type: incident.opened, to: "[data.primary, data.secondary]", cancellation_key: data.id}
cancel_events:
  - {type: incident.acknowledged, cancellation_key: data.id, reason: read}
steps:
  - {ref: primary_inbox, channel: in_app, if: recipient.id == data.primary}
  - {delay: 5m}
  - {ref: primary_sms, channel: sms, if: recipient.id == data.primary}
  - {delay: 10m}
  - {ref: secondary_inbox, channel: in_app, if: recipient.id != data.primary}
  - {ref: secondary_sms, channel: sms, if: recipient.id != data.primary}
  - {delay: 15m}
  - {ref: everyone, channel: email}
---
kind: template
key: incident
sample: {title: Disk full, primary: ana}
channels:
  in_app: {title: Incident, text: "{{ title }}"}
  sms: {text: "Incident: {{ title }}"}
  email: {subject: "Unanswered for 30 minutes: {{ title }}", text: Nobody has acknowledged this incident.}
