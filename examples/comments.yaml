# Everyone who follows a task, except the author, gets one inbox item, which later comments update and count.
# A recipient mutes a task or a project with PUT /v1/recipients/ana/mutes/task:42 or .../mutes/project:7.

kind: category
key: comments
title: Comments
description: New comments on the tasks that you follow
locales:
  de: {title: Kommentare, description: "Neue Kommentare zu Aufgaben, denen du folgst"}
---
kind: workflow
key: task-comment
category: comments
data_schema: {type: object, required: [task, project, author, text]}
events:
  - type: comment.created
    to: "{'audience': 'followers:' ~ data.task}"
    exclude: data.author
    subjects: "['task:' ~ data.task, 'project:' ~ data.project]"
steps:
  - {channel: in_app}
---
kind: template
key: task-comment
sample: {task: 42, project: 7, author: ben, text: Ready for review.}
channels:
  in_app:
    title: "{{ author }} commented on task {{ task }}"
    text: "{{ text }}"
    url: "/tasks/{{ task }}"
    group_key: "task:{{ task }}"

# This source reads the comments and the followers from a topic whose records are keyed by task.
# It needs Kafka and the admin key. Uncomment it to use it.
# ---
# kind: source
# key: tasks.events
# tenant: default
# recipients:
#   - type: task.followed
#     add_to_audience: {audience: "'followers:' ~ data.task", id: data.user}
#   - type: task.unfollowed
#     remove_from_audience: {audience: "'followers:' ~ data.task", id: data.user}
