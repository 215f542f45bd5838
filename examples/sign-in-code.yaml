# A sign-in code is sent immediately: it has priority, and ignores quiet hours and channel preferences.
# It expires if it cannot be sent within ten minutes.
#   tocsin trigger sign-in --to ana --data '{"code": "481516"}'

kind: category
key: security
title: Security
required: true
---
kind: workflow
key: sign-in
category: security
urgent: true
expires_after: 10m
data_schema: {type: object, required: [code]}
steps:
  - {ref: mail, channel: email}
  - {channel: sms, if: 'steps.mail.status in ["failed", "skipped", "suppressed"]'}
---
kind: template
key: sign-in
sample: {code: "481516"}
channels:
  email: {subject: Your sign-in code, text: "{{ code }} is your code. It is valid for ten minutes."}
  sms: {text: "{{ code }} is your sign-in code."}
