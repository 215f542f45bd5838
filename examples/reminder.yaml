# Sends a reminder one day before a visit. If the visit is rescheduled, the new event replaces the reminder.
# Over HTTP, trigger it with the visit's id as `cancellation_key`, and with `replace: true`.

kind: workflow
key: visit-reminder
category: appointments
expires_at: data.starts_at
data_schema: {type: object, required: [visit_id, starts_at]}
events:
  - {type: visit.scheduled, to: data.patient_id, cancellation_key: data.visit_id, replace: true}
cancel_events:
  - {type: visit.cancelled, cancellation_key: data.visit_id}
steps:
  - {delay_until: {at: data.starts_at, offset: -24h}}
  - {channel: sms}
---
kind: template
key: visit-reminder
sample: {visit_id: V-17, starts_at: "2026-11-03T09:20:00Z"}
channels:
  sms: {text: "Your visit is on {{ starts_at | datetime }}."}
