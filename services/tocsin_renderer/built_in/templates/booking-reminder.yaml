description: 'A booking is coming up. Requires title and starts_at; optional: ends_at, location, host, reference and url.'
sample:
  title: "Haircut and styling"
  starts_at: "2026-11-03T14:30:00Z"
  ends_at: "2026-11-03T15:15:00Z"
  location: "12 Harbour Street, Leith"
  host: "Maya"
  reference: "BK-20418"
  url: "https://example.com/bookings/20418"
channels:
  email:
    subject: 'Reminder: {{ data.title }}, {{ data.starts_at|datetime }}'
    html: |
      {% extends "default" %}
      {% block content %}
      <h1>Your booking is coming up</h1>
      {% if recipient.name %}<p>Hello {{ recipient.name }},</p>{% endif %}
      <p>This is a reminder of your booking. If your plans have changed, please let us know.</p>
      {% include "event-details" %}
      {% if data.url %}<p><a class="button" href="{{ data.url }}">Manage booking</a></p>{% endif %}
      {% endblock %}
  sms:
    text: 'Reminder: {{ data.title }}, {% include "event-details" %}.{% if data.url %} {{ data.url }}{% endif %}'
  in_app: &notice
    title: 'Your booking is coming up'
    text: '{{ data.title }}, {% include "event-details" %}'
    url: '{{ data.url|default("") }}'
  push: *notice
