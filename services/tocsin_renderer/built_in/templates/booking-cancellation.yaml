description: 'A booking was cancelled. Requires title and starts_at; optional: reason, location, host, reference and url.'
sample:
  title: "Haircut and styling"
  starts_at: "2026-11-03T14:30:00Z"
  ends_at: "2026-11-03T15:15:00Z"
  location: "12 Harbour Street, Leith"
  host: "Maya"
  reference: "BK-20418"
  reason: "The salon is closed that day for repairs."
  url: "https://example.com/book"
channels:
  email:
    subject: 'Booking cancelled: {{ data.title }}'
    html: |
      {% extends "default" %}
      {% block preheader %}{{ data.starts_at|datetime }}{% endblock %}
      {% block content %}
      <h1>Your booking is cancelled</h1>
      {% if recipient.name %}<p>Hello {{ recipient.name }},</p>{% endif %}
      <p>This booking will not take place. {{ data.reason|default('') }}</p>
      {% include "event-details" %}
      {% if data.url %}<p><a class="button" href="{{ data.url }}">Book again</a></p>{% endif %}
      {% endblock %}
  sms:
    text: 'Booking cancelled: {{ data.title }}, {% include "event-details" %}.{% if data.url %} {{ data.url }}{% endif %}'
  in_app: &notice
    title: 'Booking cancelled'
    text: '{{ data.title }}, {% include "event-details" %}'
    url: '{{ data.url|default("") }}'
  push: *notice
