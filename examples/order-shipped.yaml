kind: workflow
key: order-shipped
category: orders
data_schema: {type: object, required: [order]}
events:
  - {type: order.shipped, to: data.customer_id}
steps:
  - {channel: in_app}
  - {channel: email}
  - {channel: console}
---
kind: template
key: order-shipped
sample: {order: A-1001}
channels:
  in_app: {title: Order shipped, text: "Order {{ order }} is on its way.", url: "/orders/{{ order }}"}
  email:
    subject: "Order {{ order }} is on its way"
    html: "<p>Hi {{ recipient.name | default('there', true) }}, order {{ order }} has shipped.</p>"
  console: {subject: Order shipped, text: "Order {{ order }} is on its way."}
