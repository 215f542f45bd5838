"""The baseline: a minimal notification service on Flask, Celery, Redis and PostgreSQL.

The API enqueues one task per trigger. The task stores the trigger, reads its recipient, renders a line of
text, posts it and updates the status. This file runs in a separate virtual environment (requirements.txt).
"""

import functools
import os
from typing import Any

import jinja2
import requests
from celery import Celery
from flask import Flask, request
from psycopg.types.json import Jsonb
from psycopg_pool import ConnectionPool

SINK_URL = os.environ["SINK_URL"]
TEMPLATE = jinja2.Template("Hi {{ name }}, order {{ order }} of {{ amount }} has shipped. {{ ref }}")

api = Flask(__name__)
tasks = Celery(broker=os.environ["REDIS_URL"])
tasks.conf.update(
    task_ignore_result=True,
    task_acks_late=True,
    task_reject_on_worker_lost=True,
    worker_enable_remote_control=False,
)


@api.post("/trigger")
def enqueue_triggers() -> tuple[str, int]:
    with tasks.producer_or_acquire() as producer:
        for trigger in request.json:
            notify.apply_async((trigger,), producer=producer)
    return "", 202


@tasks.task(autoretry_for=(requests.RequestException,), retry_backoff=True, max_retries=5)
def notify(trigger: dict[str, Any]) -> None:
    database, http = _get_pools()
    key, to, data = trigger["id"], trigger["to"], trigger["data"]
    with database.connection() as connection:
        insert = "INSERT INTO notification VALUES (%s, %s, %s, 'created') ON CONFLICT DO NOTHING"
        if not connection.execute(insert, (key, to, Jsonb(data))).rowcount:
            [status] = connection.execute("SELECT status FROM notification WHERE id = %s", (key,)).fetchone()
            if status != "created":
                return
        select = "SELECT name, enabled FROM recipient WHERE id = %s"
        name, enabled = connection.execute(select, (to,)).fetchone()
    if enabled:
        body = {"to": to, "content": TEMPLATE.render(name=name, **data)}
        http.post(SINK_URL, json=body, timeout=10).raise_for_status()
    with database.connection() as connection:
        update = "UPDATE notification SET status = %s, updated_at = now() WHERE id = %s"
        connection.execute(update, ("sent" if enabled else "skipped", key))


@functools.cache
def _get_pools() -> tuple[ConnectionPool, requests.Session]:
    """Create the connection pools on first use, which is after the worker has forked."""
    http = requests.Session()
    http.trust_env = False
    http.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=100))
    url = os.environ["DATABASE_URL"]
    return ConnectionPool(url, min_size=1, max_size=16, kwargs={"autocommit": True}, open=True), http
