"""Entries of a definitions file."""


def binding(source, destination, key="", to="queue"):
    return {"source": source, "destination": destination, "destination_type": to, "routing_key": key}
