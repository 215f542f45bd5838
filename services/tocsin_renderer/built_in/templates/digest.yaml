description: Combines the emails that were held for a digest.
channels:
  email:
    subject: 'Your {{ digest }} digest: {{ count|plural("# update", "# updates") }}'
    html: |
      {% extends "default" %}
      {% block content %}
      <h1>Your {{ digest }} digest</h1>
      <p>{{ count|plural("# update", "# updates") }}, oldest first.</p>
      {% for item in items %}
      <div class="item">
      <p class="muted"><strong>{{ item.subject }}</strong> ({{ item.created_at|datetime }})</p>
      <div>{{ item.html }}</div>
      </div>
      {% endfor %}
      {% if count > items|length %}<div class="item"><p>And {{ (count - items|length)|number }} more.</p></div>{% endif %}
      {% endblock %}
    text: |
      {% extends "default" %}
      {% block content -%}
      Your {{ digest }} digest: {{ count|plural("# update", "# updates") }}, oldest first.
      {% for item in items %}
      * {{ item.subject }} ({{ item.created_at|datetime }})

      {{ item.text }}
      {% endfor %}{% if count > items|length %}
      And {{ (count - items|length)|number }} more.
      {% endif %}
      {%- endblock %}
