description: 'An invitation with an .ics file. Requires title and starts_at; optional: ends_at, location, host, description, organizer_email, uid, sequence and url.'
sample:
  title: "Quarterly planning"
  starts_at: "2026-11-05T13:00:00Z"
  ends_at: "2026-11-05T14:00:00Z"
  location: "Room 2, or online"
  host: "Ben"
  organizer_email: "ben@example.com"
  description: "We will agree on next quarter's goals."
  uid: "planning-2026-q4@example.com"
  url: "https://example.com/meet/planning"
channels:
  email:
    subject: 'Invitation: {{ data.title }}, {{ data.starts_at|datetime }}'
    html: |
      {% extends "default" %}
      {% block content %}
      <h1>You are invited</h1>
      {% if recipient.name %}<p>Hello {{ recipient.name }},</p>{% endif %}
      {% if data.description %}<p>{{ data.description|nl2br }}</p>{% endif %}
      {% include "event-details" %}
      {% if data.url %}<p><a class="button" href="{{ data.url }}">Open invitation</a></p>{% endif %}
      <p class="muted">Open the attached file to add this to your calendar.</p>
      {% endblock %}
    attachments:
      - filename: invitation.ics
        content_type: text/calendar
        content: '{% include "calendar-event" %}'
  sms:
    text: 'Invitation: {{ data.title }}, {% include "event-details" %}.{% if data.url %} {{ data.url }}{% endif %}'
  in_app: &notice
    title: 'You are invited'
    text: '{{ data.title }}, {% include "event-details" %}'
    url: '{{ data.url|default("") }}'
  push: *notice
