# Emails an invoice and waits three days for its payment. If the email bounces, an SMS replaces it.
# An unpaid invoice gets an SMS reminder and one post in the workspace's Slack, except on an enterprise plan.

kind: workflow
key: dunning
category: billing
events:
  - {type: invoice.issued, to: data.contacts, workspace: data.account_id, cancellation_key: data.invoice_id}
cancel_events:
  - {type: invoice.voided, cancellation_key: data.invoice_id}
steps:
  - ref: invoice
    channel: email
    fallback: {on: [bounced, failed], within: 2d, steps: [{ref: invoice_sms, channel: sms}]}
  - ref: payment
    # Without the default, an invoice.paid event that has no `id` would be rejected.
    wait_for: {event: invoice.paid, key: data.invoice_id, event_key: data.id or "-", timeout: 3d, lookback: 1h}
  - branch:
      - if: steps.payment.status == "received"
        steps: [{ref: thanks, channel: email, template: dunning-thanks}]
      - if: data.plan == "enterprise"
        steps: [{ref: personal_reminder, channel: email, template: dunning-overdue}]
      - steps:
          - {ref: reminder, channel: sms, template: dunning-overdue}
          - {channel: slack, to: workspace, template: dunning-overdue}
---
kind: template
key: dunning
sample: {invoice_id: INV-7}
channels:
  email: {subject: "Invoice {{ invoice_id }}", text: Please pay within three days.}
  sms: {text: "Invoice {{ invoice_id }} is ready. Please pay within three days."}
---
kind: template
key: dunning-thanks
sample: {invoice_id: INV-7}
channels:
  email: {subject: "Invoice {{ invoice_id }} is paid", text: Thank you.}
---
kind: template
key: dunning-overdue
sample: {invoice_id: INV-7, plan: team}
channels:
  email: {subject: "Invoice {{ invoice_id }} is overdue", text: Your account manager will call you.}
  sms: {text: "Invoice {{ invoice_id }} is overdue."}
  slack: {text: "Invoice {{ invoice_id }} is overdue."}
