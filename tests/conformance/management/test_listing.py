"""Query parameters on lists: pages, filters, sorting and columns."""

import pytest

from mgmt import eventually, has, numbered

QUEUES = ["audit", "jobs.1", "jobs.2", "jobs.3", "old.jobs"]
TOTALS = {"disable_stats": "true", "enable_queue_totals": "true"}


@pytest.fixture
def queues(admin, vhost):
    for name in reversed(QUEUES):
        vhost.queue(name)
    return lambda **query: admin.get(vhost.path("queues"), **query)


def order(items):
    return [item["name"] for item in items]


def test_pages_cover_the_list_in_name_order(queues):
    assert order(queues()) == QUEUES
    pages = [queues(page=n, page_size=2) for n in (1, 2, 3)]
    assert [name for page in pages for name in order(page["items"])] == QUEUES
    has(pages[2], {"page": 3, "page_size": 2, "page_count": 3, "item_count": 1, "filtered_count": 5, "total_count": 5})


def test_bad_page_is_400(admin, vhost, queues):
    for query in ("page=0", "page=x", "page=4&page_size=2", "page=1&page_size=501", "page=1&name=(&use_regex=true"):
        assert admin.status("GET", f"{vhost.path('queues')}?{query}") == 400, query


def test_name_is_a_literal_substring_in_any_case(queues):
    page = queues(page=1, name="JOBS.")
    assert order(page["items"]) == ["jobs.1", "jobs.2", "jobs.3"]
    has(page, {"filtered_count": 3, "total_count": 5, "page_size": 100})
    has(queues(page=1, name="^jobs", use_regex="false"), {"items": [], "filtered_count": 0, "item_count": 0})


def test_regex_as_keda_sends_it(queues):
    page = queues(page=1, use_regex="true", pagination="false", name=r"^jobs\.[13]$|dit", page_size=100)
    assert (order(page["items"]), page["page_count"]) == (["audit", "jobs.1", "jobs.3"], 1)


def test_sort(vhost, queues):
    assert order(queues(sort="name", sort_reverse="true")) == QUEUES[::-1]
    vhost.send("jobs.2", *numbered(10))
    vhost.send("audit", *numbered(9))
    query = {"page": 1, "page_size": 2, "sort": "messages", "sort_reverse": "true", **TOTALS}
    eventually(
        lambda: [(q["name"], q.get("messages")) for q in queues(**query)["items"]] == [("jobs.2", 10), ("audit", 9)]
    )


def test_columns(queues):
    assert queues(columns="name,durable")[0] == {"name": "audit", "durable": True}
    assert queues(page=1, page_size=1, columns="name")["items"] == [{"name": "audit"}]


def test_totals_without_statistics(vhost, queues):
    vhost.send("audit", *numbered(2))
    eventually(
        lambda: has(
            queues(**TOTALS)[0], {"name": "audit", "messages": 2, "messages_ready": 2, "messages_unacknowledged": 0}
        )
    )


def test_other_lists_have_pages_too(admin, vhost, make_user):
    vhost.exchange(vhost.name)
    for route, name in (("exchanges", vhost.name), ("users", make_user().name)):
        assert order(admin.get(route, page=1, name=name)["items"]) == [name]
    for route in ("connections", "channels"):
        page = has(
            admin.get(route, page=1, page_size=1), {"items": list, "page": 1, "page_count": int, "total_count": int}
        )
        assert len(page["items"]) == min(1, page["total_count"])
