description: 'An event is coming up. Requires title and starts_at; optional: ends_at, location, host, reference and url.'
sample:
  title: "Autumn product day"
  starts_at: "2026-11-12T09:00:00Z"
  ends_at: "2026-11-12T16:00:00Z"
  location: "The Glasshouse, 4 Quay Road"
  reference: "EV-7731"
  url: "https://example.com/tickets/7731"
channels:
  email:
    subject: 'Reminder: {{ data.title }}, {{ data.starts_at|datetime }}'
    html: |
      {% extends "default" %}
      {% block content %}
      <h1>{{ data.title }} is coming up</h1>
      {% if recipient.name %}<p>Hello {{ recipient.name }},</p>{% endif %}
      <p>Here is what you need for the day.</p>
      {% include "event-details" %}
      {% if data.url %}<p><a class="button" href="{{ data.url }}">View event</a></p>{% endif %}
      {% endblock %}
  sms:
    text: 'Reminder: {{ data.title }}, {% include "event-details" %}.{% if data.url %} {{ data.url }}{% endif %}'
  in_app: &notice
    title: 'Your event is coming up'
    text: '{{ data.title }}, {% include "event-details" %}'
    url: '{{ data.url|default("") }}'
  push: *notice
