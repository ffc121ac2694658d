"""Reading the pages of metrics."""

import re

import requests

from mgmt import API_ROOT

SAMPLE = re.compile(r'[a-z_]+(\{([a-z_]+="([^"\\\n]|\\["\\n])*",?)+\})? [0-9.]+')


def fetch(page, auth=None):
    with requests.Session() as session:
        session.trust_env = False
        return session.get(API_ROOT.removesuffix("api/") + page, auth=auth)


def scrape(page="metrics", auth=None):
    lines = [line for line in fetch(page, auth).text.removesuffix("\n").split("\n") if not line.startswith("#")]
    assert [line for line in lines if not SAMPLE.fullmatch(line)] == []
    samples = {series: float(value) for series, _, value in (line.rpartition(" ") for line in lines)}
    assert len(samples) == len(lines)
    return samples
