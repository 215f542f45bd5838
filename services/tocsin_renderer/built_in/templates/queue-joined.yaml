description: 'Someone has joined a queue. Requires position; optional: queue, wait_minutes and url.'
sample:
  queue: "Passport services"
  position: 7
  wait_minutes: 25
  url: "https://example.com/queue/a41"
channels:
  email:
    subject: 'You are number {{ data.position }} in the queue{% if data.queue %} for {{ data.queue }}{% endif %}'
    html: |
      {% extends "default" %}
      {% block content %}
      <h1>You are in the queue</h1>
      {% if recipient.name %}<p>Hello {{ recipient.name }},</p>{% endif %}
      <p>Your place{% if data.queue %} for {{ data.queue }}{% endif %} is:</p>
      <p class="code">{{ data.position }}</p>
      <p>We will tell you when it is your turn.{% if data.wait_minutes %} The wait is about {{ data.wait_minutes|plural("# minute", "# minutes") }}.{% endif %}</p>
      {% if data.url %}<p><a class="button" href="{{ data.url }}">See your place</a></p>{% endif %}
      {% endblock %}
  sms:
    text: 'You are number {{ data.position }} in the queue{% if data.queue %} for {{ data.queue }}{% endif %}.{% if data.wait_minutes %} The wait is about {{ data.wait_minutes|plural("# minute", "# minutes") }}.{% endif %}{% if data.url %} {{ data.url }}{% endif %}'
  in_app: &notice
    title: 'You are in the queue'
    text: 'You are number {{ data.position }}{% if data.queue %} for {{ data.queue }}{% endif %}.{% if data.wait_minutes %} The wait is about {{ data.wait_minutes|plural("# minute", "# minutes") }}.{% endif %}'
    url: '{{ data.url|default("") }}'
  push: *notice
