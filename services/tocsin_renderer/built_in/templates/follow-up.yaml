description: 'A thank-you after a visit. Optional: title, message and url.'
sample:
  title: "Autumn product day"
  url: "https://example.com/feedback/7731"
channels:
  email:
    subject: 'How did it go?'
    html: |
      {% extends "default" %}
      {% block content %}
      <h1>How did it go?</h1>
      {% if recipient.name %}<p>Hello {{ recipient.name }},</p>{% endif %}
      <p>Thank you for {% if data.title %}coming to {{ data.title }}{% else %}your visit{% endif %}.</p>
      <p>{{ data.message|default('We would like to hear what went well, and what we could do better.')|nl2br }}</p>
      {% if data.url %}<p><a class="button" href="{{ data.url }}">Give feedback</a></p>{% endif %}
      {% endblock %}
  sms:
    text: 'Thank you for {% if data.title %}coming to {{ data.title }}{% else %}your visit{% endif %}.{% if data.url %} Tell us how it went: {{ data.url }}{% endif %}'
  in_app: &notice
    title: 'How did it go?'
    text: 'Thank you for {% if data.title %}coming to {{ data.title }}{% else %}your visit{% endif %}.'
    url: '{{ data.url|default("") }}'
  push: *notice
