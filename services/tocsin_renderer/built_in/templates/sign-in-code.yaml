description: 'A one-time code. Requires code; optional: valid_minutes.'
sample:
  code: "048213"
  valid_minutes: 10
channels:
  email:
    subject: 'Your sign-in code'
    html: |
      {% extends "default" %}
      {% block content %}
      <h1>Your sign-in code</h1>
      <p>Enter this code to sign in.{% if data.valid_minutes %} It works for {{ data.valid_minutes|plural("# minute", "# minutes") }}.{% endif %}</p>
      <p class="code">{{ data.code }}</p>
      <p class="muted">Do not share it with anyone. If you did not ask for it, you can ignore this email.</p>
      {% endblock %}
  sms:
    text: '{{ data.code }} is your sign-in code.{% if data.valid_minutes %} It works for {{ data.valid_minutes|plural("# minute", "# minutes") }}.{% endif %} Do not share it.'
