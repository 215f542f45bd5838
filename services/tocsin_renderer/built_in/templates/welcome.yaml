description: 'Greets someone new. Optional: product (default: the workspace''s name), message and url.'
sample:
  product: "Riverside Clinic"
  url: "https://example.com/start"
channels:
  email:
    subject: 'Welcome{% if data.product or workspace.name %} to {{ data.product or workspace.name }}{% endif %}'
    html: |
      {% extends "default" %}
      {% block content %}
      <h1>Welcome{% if data.product or workspace.name %} to {{ data.product or workspace.name }}{% endif %}</h1>
      {% if recipient.name %}<p>Hello {{ recipient.name }},</p>{% endif %}
      <p>{{ data.message|default('Your account is ready. We are glad to have you with us.')|nl2br }}</p>
      {% if data.url %}<p><a class="button" href="{{ data.url }}">Get started</a></p>{% endif %}
      {% endblock %}
  sms:
    text: 'Welcome{% if data.product or workspace.name %} to {{ data.product or workspace.name }}{% endif %}. {{ data.message|default(''Your account is ready. We are glad to have you with us.'') }}{% if data.url %} {{ data.url }}{% endif %}'
  in_app: &notice
    title: 'Welcome{% if data.product or workspace.name %} to {{ data.product or workspace.name }}{% endif %}'
    text: '{{ data.message|default(''Your account is ready. We are glad to have you with us.'') }}'
    url: '{{ data.url|default("") }}'
  push: *notice
