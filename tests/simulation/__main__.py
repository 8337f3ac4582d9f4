"""Run seeds: `python -m tests.simulation --first 1000 --count 20000`."""

import argparse
import sys
import tempfile
import time
from collections import defaultdict

from .lock_server import open_redis
from .mutations import MUTATIONS, apply_mutation
from .simulation import Simulation
from .trace import format_failure


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this time")
    parser.add_argument("--lines", type=int, default=40, help="of each trace; 0 for all events")
    parser.add_argument("--keep-going", action="store_true", help="continue after a failure")
    parser.add_argument("--strict", action="store_true", help="fail on the known faults too")
    parser.add_argument("--mutation", choices=MUTATIONS, help="undo this fix first")
    arguments = parser.parse_args()
    deadline, seed_count, failure_count = time.monotonic() + arguments.seconds, 0, 0
    known_fault_seeds = defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as directory,
        open_redis(directory) as connection,
        apply_mutation(arguments.mutation),
    ):
        for seed in range(arguments.first, arguments.first + arguments.count):
            simulation, seed_count = Simulation(seed, connection), seed_count + 1
            error = simulation.run()
            for name, violation in simulation.ledger.known_violations.items():
                known_fault_seeds[name].append(seed)
                error = error or (arguments.strict and violation)
            if error:
                failure_count += 1
                print(format_failure(simulation, error, arguments.lines), flush=True)
            if time.monotonic() > deadline or (error and not arguments.keep_going):
                break
    for name, seeds in known_fault_seeds.items():
        print(f"Known fault {name!r}: {len(seeds)} seeds, such as {seeds[:5]}.")
    print(f"{seed_count} seeds run, {failure_count} failed.")
    return bool(failure_count)


sys.exit(main())
