description: 'Someone has reached the front of a queue. Optional: queue, location and url.'
sample:
  queue: "Passport services"
  location: "desk 3"
  url: "https://example.com/queue/a41"
channels:
  email:
    subject: 'It is your turn{% if data.queue %} for {{ data.queue }}{% endif %}'
    html: |
      {% extends "default" %}
      {% block content %}
      <h1>It is your turn</h1>
      {% if recipient.name %}<p>Hello {{ recipient.name }},</p>{% endif %}
      <p>You have reached the front of the queue{% if data.queue %} for {{ data.queue }}{% endif %}.</p>
      <p><strong>{% if data.location %}Please go to {{ data.location }}.{% else %}We are ready for you.{% endif %}</strong></p>
      {% if data.url %}<p><a class="button" href="{{ data.url }}">See details</a></p>{% endif %}
      {% endblock %}
  sms:
    text: 'It is your turn{% if data.queue %} for {{ data.queue }}{% endif %}. {% if data.location %}Please go to {{ data.location }}.{% else %}We are ready for you.{% endif %}'
  in_app: &notice
    title: 'It is your turn'
    text: '{% if data.location %}Please go to {{ data.location }}.{% else %}We are ready for you.{% endif %}'
    url: '{{ data.url|default("") }}'
  push: *notice
