kind: settings
time_zone: europe/berlin
digest_time: "8:30"
---
kind: workspace
key: Nord & Süd
email: Team@EXAMPLE.test
slack: ${SLACK_URL}
webhook: http://127.0.0.1:9/$${literal}
---
kind: category
key: deals
title: "no"
---
kind: layout
key: signature
text: "  -- Acme \n\n"
---
kind: template
key: Deal
sample: {if: "", "<<": 1.0, zip: "007", none: null}
channels:
  sms: {text: '${X} ${KEEP} $${Y} 🎉 {% include "signature" %}'}
  webhook: {json: {z: 1, a: [true, "1e3", {}]}}
---
kind: branding
footer: "# Acme: 'Inc'"
---
kind: branding
key: Nord & Süd
brand_color: "#0B5FFF"
---
kind: provider
key: mail
channel: email
type: smtp
settings:
  host: 127.0.0.1
  from: $${Acme} $$${Inc} <hi@example.test>
  username: acme
  password: ${PASSWORD}
---
kind: workflow
key: deal
category: deals
data_schema: {type: object, properties: {amount: {maximum: 1.0e+30}}}
steps:
  - {channel: sms, template: Deal, fallback: {on: [failed], within: 48h, steps: [{channel: webhook, template: Deal}]}}
---
kind: preferences
workflows: {deal: {channels: {sms: false}}}
categories: {deals: {}}
---
kind: preferences
key: Nord & Süd
quiet_hours: {start: "22:00", end: 7:00}
---
kind: status_webhook
key: crm
url: http://127.0.0.1:9/statuses?token=${PASSWORD}
events: [bounced]
---
kind: segment
key: pro
filter: recipient.attributes.plan == "pro"
---
kind: campaign
key: spring
workflow: deal
segment: pro
send_at: 2030-01-01T10:00:00+01:00
