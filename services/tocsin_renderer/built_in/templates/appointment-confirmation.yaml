description: 'An appointment is confirmed. Requires starts_at; optional: title, ends_at, location, host, reference, instructions and url.'
sample:
  starts_at: "2026-11-03T09:20:00Z"
  ends_at: "2026-11-03T09:50:00Z"
  location: "Riverside Clinic, room 4"
  host: "Dr Okafor"
  reference: "AP-5520"
  url: "https://example.com/appointments/5520"
  instructions: "Please arrive ten minutes early."
channels:
  email:
    subject: 'Your appointment on {{ data.starts_at|datetime }} is confirmed'
    html: |
      {% extends "default" %}
      {% block content %}
      <h1>Your appointment is confirmed</h1>
      {% if recipient.name %}<p>Hello {{ recipient.name }},</p>{% endif %}
      <p>We have booked this time for you.</p>
      {% include "event-details" %}
      {% if data.instructions %}<p>{{ data.instructions|nl2br }}</p>{% endif %}
      {% if data.url %}<p><a class="button" href="{{ data.url }}">Manage appointment</a></p>{% endif %}
      {% endblock %}
    attachments:
      - filename: appointment.ics
        content_type: text/calendar
        content: '{% include "calendar-event" %}'
  sms:
    text: 'Your appointment is confirmed: {% include "event-details" %}.{% if data.url %} {{ data.url }}{% endif %}'
  in_app: &notice
    title: 'Appointment confirmed'
    text: '{% include "event-details" %}'
    url: '{{ data.url|default("") }}'
  push: *notice
