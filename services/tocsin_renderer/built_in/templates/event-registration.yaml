description: 'Registration for an event is confirmed. Requires title and starts_at; optional: ends_at, location, host, reference and url.'
sample:
  title: "Autumn product day"
  starts_at: "2026-11-12T09:00:00Z"
  ends_at: "2026-11-12T16:00:00Z"
  location: "The Glasshouse, 4 Quay Road"
  reference: "EV-7731"
  url: "https://example.com/tickets/7731"
channels:
  email:
    subject: 'You are registered: {{ data.title }}'
    html: |
      {% extends "default" %}
      {% block preheader %}{{ data.starts_at|datetime }}{% endblock %}
      {% block content %}
      <h1>You are registered</h1>
      {% if recipient.name %}<p>Hello {{ recipient.name }},</p>{% endif %}
      <p>Your place is saved. We look forward to seeing you there.</p>
      {% include "event-details" %}
      {% if data.url %}<p><a class="button" href="{{ data.url }}">View registration</a></p>{% endif %}
      {% endblock %}
    attachments:
      - filename: event.ics
        content_type: text/calendar
        content: '{% include "calendar-event" %}'
  sms:
    text: 'You are registered: {{ data.title }}, {% include "event-details" %}.{% if data.url %} {{ data.url }}{% endif %}'
  in_app: &notice
    title: 'You are registered'
    text: '{{ data.title }}, {% include "event-details" %}'
    url: '{{ data.url|default("") }}'
  push: *notice
