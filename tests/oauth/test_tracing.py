"""A trace goes by its token's scopes, on every node, and ends with the token."""

import json
import time

from processes import Cluster
from tokens import EVERYTHING
from trusting import SCOPES, bearer


def test_a_trace_shows_only_the_queues_that_the_scopes_allow(tmp_path, issuer):
    with Cluster(tmp_path, "ab", config=issuer.config()) as cluster:
        a, b = cluster.start()
        channel = a.channel(("", issuer.token(*EVERYTHING)))
        # The stored user of that name may read everything.
        holder = bearer(issuer.token("tag:management", "read:*/mine", sub="guest"))
        with b.call("POST", "trace/%2F", {"seconds": 60}, stream=True, **holder) as response:
            for queue in "theirs", "mine":
                channel.queue_declare(queue)
                channel.basic_publish("", queue, b"m")
            published = json.loads(next(response.iter_lines(chunk_size=None)))
        assert (published["step"], published["routing_key"], published["node"]) == ("published", "mine", "leveret@a")


def test_a_trace_ends_when_its_token_expires(broker, issuer):
    token = issuer.token(*SCOPES, exp=time.time() + 3.5)
    ended = json.loads(broker.http("POST", "trace/%2F", {"match": ["type=none"], "seconds": 60}, token).text)
    assert (ended["step"], ended["error"]) == ("ended", "the token has expired")
