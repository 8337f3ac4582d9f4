import pytest

from .invariants import Violation
from .lock_server import open_redis
from .mutations import apply_mutation
from .simulation import Simulation
from .trace import format_failure, format_trace

SEED_COUNT, BATCH_SIZE = 250, 25


@pytest.fixture(scope="module")
def connection(tmp_path_factory):
    with open_redis(tmp_path_factory.mktemp("simulation")) as connection:
        yield connection


@pytest.mark.parametrize("first_seed", range(0, SEED_COUNT, BATCH_SIZE))
def test_the_invariants_hold(connection, first_seed):
    for seed in range(first_seed, first_seed + BATCH_SIZE):
        simulation = Simulation(seed, connection)
        if error := simulation.run():
            command = f"python -m tests.simulation --first {seed} --count 1 --lines 0"
            pytest.fail(f"{format_failure(simulation, error)}\nRepeat it: {command}", pytrace=False)


def test_a_seed_repeats_its_run(connection):
    def run_seed(seed):
        simulation = Simulation(seed, connection)
        simulation.run()
        return format_trace(simulation)

    assert [run_seed(seed) for seed in (1, 2, 3)] == [run_seed(seed) for seed in (3, 2, 1)][::-1]


def test_a_race_is_found_once_its_fix_is_undone(connection):
    with apply_mutation("no-enqueue-after-deferral"):
        errors = (Simulation(seed, connection).run() for seed in range(SEED_COUNT))
        assert isinstance(next(filter(None, errors), None), Violation)
