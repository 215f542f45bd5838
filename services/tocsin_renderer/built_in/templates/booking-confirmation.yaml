description: 'A booking is confirmed. Requires title and starts_at; optional: ends_at, location, host, reference and url.'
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
    subject: 'Booking confirmed: {{ data.title }}'
    html: |
      {% extends "default" %}
      {% block preheader %}{{ data.starts_at|datetime }}{% endblock %}
      {% block content %}
      <h1>Your booking is confirmed</h1>
      {% if recipient.name %}<p>Hello {{ recipient.name }},</p>{% endif %}
      <p>We look forward to seeing you. Here are the details.</p>
      {% include "event-details" %}
      {% if data.url %}<p><a class="button" href="{{ data.url }}">Manage booking</a></p>{% endif %}
      {% endblock %}
    attachments:
      - filename: booking.ics
        content_type: text/calendar
        content: '{% include "calendar-event" %}'
  sms:
    text: 'Booking confirmed: {{ data.title }}, {% include "event-details" %}.{% if data.url %} {{ data.url }}{% endif %}'
  in_app: &notice
    title: 'Booking confirmed'
    text: '{{ data.title }}, {% include "event-details" %}'
    url: '{{ data.url|default("") }}'
  push: *notice
