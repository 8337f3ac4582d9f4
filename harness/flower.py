"""Unmodified Flower, connected to a fleet."""

import json
from urllib.error import URLError
from urllib.request import ProxyHandler, build_opener

from .process import find_free_port, wait_until

COLUMNS = "--tasks-columns=name,uuid,state,args,result,exception,received,worker"


class Flower:
    def __init__(self, fleet):
        port = find_free_port()
        self.url = f"http://127.0.0.1:{port}"
        arguments = "flower", "--address=127.0.0.1", f"--port={port}", COLUMNS
        fleet.start_celery("flower", *arguments, env={"FLOWER_UNAUTHENTICATED_API": "true"})
        wait_until(lambda: any("celeryev" in name for name in fleet.redis.client.keys("_kombu*")))
        wait_until(lambda: self.get("/healthcheck"))

    def get(self, path):
        try:
            with build_opener(ProxyHandler({})).open(self.url + path, timeout=10) as reply:
                return reply.read().decode()
        except URLError:
            return None

    def task(self, result, state):
        """Wait until Flower lists the task of `result` in `state`, and return its record."""

        def get_record():
            return json.loads(self.get(f"/api/tasks?state={state}")).get(result.id)

        return wait_until(get_record, description=f"{result.id} to be {state} in Flower")
