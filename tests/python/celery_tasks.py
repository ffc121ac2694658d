"""A Celery application that sets nothing but where the broker is."""

import os

from celery import Celery

app = Celery("celery_tasks", broker=os.environ["AMQP_URL"], backend="rpc://")


@app.task
def add(left, right):
    return left + right


@app.task
def fail(reason):
    raise ValueError(reason)


@app.task(bind=True)
def succeed_after(self, retries):
    if self.request.retries < retries:
        raise self.retry(countdown=0.05)
    return self.request.retries
