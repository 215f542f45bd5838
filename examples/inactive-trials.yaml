# Emails the trial users who have not been seen for 7 days. Keep each recipient's attributes `plan` and
# `last_seen_at` up to date. `GET /v1/segments/inactive-trials` shows how many match, and
# `POST /v1/campaigns/trial-nudge/start` sends to those of them who have given marketing consent.

kind: segment
key: inactive-trials
filter: >-
  recipient.attributes.plan == "trial"
  and recipient.attributes.last_seen_at|to_epoch("days") <= now|to_epoch("days") - 7
---
kind: campaign
key: trial-nudge
workflow: trial-nudge
segment: inactive-trials
rate: 100/s
---
kind: category
key: trial-nudge
title: Trial reminders
---
kind: workflow
key: trial-nudge
marketing: true
steps: [{channel: email}]
---
kind: template
key: trial-nudge
channels:
  email:
    subject: Your trial is still open
    text: >-
      {% if recipient.attributes.last_seen_at %}We last saw you on {{ recipient.attributes.last_seen_at | date }}. {% endif %}Your
      work is where you left it.
