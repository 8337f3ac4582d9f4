"""The fleet as a pytest-celery set-up, whose nodes are local processes and not containers.

Only the tests import this module, so the demo and the benchmarks need no pytest.
"""

from pytest_celery import (
    CeleryBackendCluster,
    CeleryBrokerCluster,
    CeleryTestBackend,
    CeleryTestBroker,
    CeleryTestSetup,
    CeleryTestWorker,
    CeleryWorkerCluster,
)

from .fleet import Fleet


class WorkerNode(CeleryTestWorker):
    def hostname(self):
        return f"{self.worker_name}@fleet"

    def ready(self):
        """Return True without waiting if the worker has exited."""
        return self.container.status != "running" or super().ready()


class Workers(CeleryWorkerCluster):
    """A live view of the fleet's workers, which a test adds as it runs."""

    def __init__(self, fleet):
        self._fleet = fleet

    @property
    def nodes(self):
        return tuple(WorkerNode(worker, None) for worker in self._fleet.workers)


class FleetSetup(CeleryTestSetup):
    def __init__(self, fleet):
        super().__init__(
            worker_cluster=Workers(fleet),
            broker_cluster=CeleryBrokerCluster(CeleryTestBroker(fleet.redis)),
            backend_cluster=CeleryBackendCluster(CeleryTestBackend(fleet.redis)),
        )
        self._fleet = fleet

    @property
    def app(self):
        """The app is built lazily, because a test first adds its tasks and settings."""
        return self._fleet.app


class NodeFleet(Fleet):
    def __init__(self, output_directory):
        super().__init__(output_directory)
        self.setup = FleetSetup(self)
        self.settings |= FleetSetup.config(
            {
                "celery_broker_cluster_config": self.setup.broker_cluster.config(),
                "celery_backend_cluster_config": self.setup.backend_cluster.config(),
            }
        )

    def _wait_for_workers(self):
        assert self.setup.worker_cluster.ready()
