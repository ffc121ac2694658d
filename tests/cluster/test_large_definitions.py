"""Jobs, commits and snapshots that take several parts of their real size, with rows that are longer than a part."""

QUEUES = 500


def definitions_of(node):
    exported = node.get("definitions")
    return {kind: exported[kind] for kind in ("global_parameters", "queues", "bindings")}


def test_a_large_import_reaches_every_node_and_one_that_starts_afresh(make_cluster):
    cluster = make_cluster()
    cluster.start()
    _, follower, origin = cluster.roles()
    names = [f"queue-{number}" for number in range(QUEUES)]
    binding = {"vhost": "/", "source": "amq.direct", "destination_type": "queue", "arguments": {}}
    file = {
        "global_parameters": [{"name": f"long-{letter}", "value": letter * 300_000} for letter in "xyz"],
        "queues": [{"vhost": "/", "name": name, "durable": True, "auto_delete": False} for name in names],
        "bindings": [binding | {"destination": name, "routing_key": name} for name in names],
    }
    origin.api("POST", "definitions", file)
    expected = definitions_of(origin)
    assert (len(expected["queues"]), len(expected["bindings"])) == (QUEUES, QUEUES)
    assert all(parameter in expected["global_parameters"] for parameter in file["global_parameters"])
    assert all(definitions_of(node) == expected for node in cluster)

    follower.wipe()
    cluster.start(follower)
    assert definitions_of(follower) == expected
    follower.restart()
    assert definitions_of(follower) == expected
