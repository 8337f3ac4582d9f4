"""Print the tables, as Markdown."""

import argparse
from functools import partial

from harness.process import ROOT

from .backlogs import READER, measure_scale_out, measure_shutdown
from .bursts import generate_zipf_keys, start_burst_fleet
from .ceiling import measure_commands, measure_lock_rates, measure_longest_scripts
from .flow_control import FEATURES, measure_bursts, measure_grant_intervals
from .scenarios import (
    MEGABYTE,
    measure_direct_calls,
    measure_drops,
    measure_sending,
    measure_uncontended,
    measure_wait_queue,
)
from .throughput import measure_idle_workers, measure_throughput
from .workflows import measure_chords, measure_non_members

POOLS = ["prefork", "threads", "solo", "gevent"]
PEERS = ["redis-py Lock", "python-redis-lock", "celery-singleton"]
BLOCKING = "python-redis-lock"
POLICIES = [
    "key function",
    "drop",
    "lock_wait",
    "lock_limit=4",
    "2 keys",
    "100 keys",
    "lock_max_waiting",
    "lock_min_hold",
    "lock_max_hold",
    "lock_skip_result",
    "lock_unique",
    "lock_ordered",
    "supersede",
    "preempt",
    "workflow",
]
REGISTERED_POLICIES = ["lock_unique", "lock_ordered", "supersede", "preempt"]


def compare_pool_overhead():
    cases = {pool: partial(measure_uncontended, pool) for pool in POOLS}
    cases["prefork, 1 MB argument"] = partial(
        measure_uncontended, "prefork", payload=MEGABYTE, rounds=80
    )
    for case, measure in cases.items():
        rows = measure(["ours", *PEERS])
        yield (
            case,
            {
                f"{name.replace('ours', 'This library')} (µs)": row["Added in the worker (µs)"]
                for name, row in rows.items()
            },
        )


def compare_throughput():
    names, distinct_keys = ["ours", *PEERS[:2]], [f"k{n}" for n in range(1000)]
    cases = {
        "uncontended": (["no lock", *names], distinct_keys),
        "uncontended, 2 ms round trip": (names, distinct_keys[:400], 0.002),
        "1,000 uneven keys": (["ours", BLOCKING], generate_zipf_keys(1000, 2000)),
    }
    for case, arguments in cases.items():
        for name, figures in measure_throughput(*arguments).items():
            yield f"{case}: {name}", figures


def report_idle_workers():
    yield "500 idle workers", measure_idle_workers(500)


def compare_policy_overhead():
    yield from measure_uncontended(
        "prefork", ["ours", *(f"ours, {p}" for p in POLICIES), *PEERS]
    ).items()


def compare_direct_calls():
    yield from measure_direct_calls(["ours", "ours, drop", *PEERS[:2]]).items()


def compare_sending():
    yield from measure_sending(
        ["ours", *(f"ours, {p}" for p in ["workflow", *REGISTERED_POLICIES])]
    ).items()


def compare_with_blocking(burst, case, *args, ours="ours", **options):
    for name in [ours, BLOCKING]:
        yield f"{case}: {name}", burst(name, *args, **options)


def compare_bursts():
    with start_burst_fleet() as burst:
        for name in ["ours", "redis-py Lock", "redis-py Lock, fast retry", BLOCKING]:
            yield name, burst(name, ["hot"] * 300)


def compare_bursts_by_body():
    with start_burst_fleet() as burst:
        for ms, tasks in {1: 1000, 5: 500, 200: 15}.items():
            yield from compare_with_blocking(burst, f"{ms} ms bodies", ["hot"] * tasks, ms / 1000)
        yield from compare_with_blocking(burst, "1 MB arguments", ["hot"] * 100, payload=MEGABYTE)


def compare_bursts_by_key():
    with start_burst_fleet() as burst:
        yield from compare_with_blocking(
            burst, "1 key", ["hot"] * 500, 0.005, ours="ours, key function"
        )
        yield from compare_with_blocking(
            burst, "100 uneven keys", generate_zipf_keys(100, 1500), 0.005
        )


def compare_bursts_by_pool():
    for pool in POOLS[1:]:
        with start_burst_fleet(pool) as burst:
            yield from compare_with_blocking(burst, pool, ["hot"] * 100)


def compare_bursts_by_policy():
    with start_burst_fleet() as burst:
        for policy in ["lock_wait", "2 keys", "100 keys", "lock_max_waiting", "lock_min_hold"]:
            yield policy, burst(f"ours, {policy}", ["hot"] * 100)
        yield "lock_limit=4", burst("ours, lock_limit=4", ["hot"] * 100, 0.08, limit=4)


def compare_ordered_bursts():
    cases = {
        "20 ms bodies": (["hot"] * 300, 0.02),
        "5 ms bodies": (["hot"] * 500, 0.005),
        "10 keys, 20 ms bodies": ([f"k{n}" for n in range(10)] * 100, 0.02),
    }
    with start_burst_fleet() as burst:
        for case, args in cases.items():
            rows = {name: burst(name, *args) for name in ["ours", "ours, lock_ordered"]}
            for name, row in rows.items():
                yield (
                    f"{case}: {name}",
                    {
                        "Time ÷ unordered time": row["Total time ÷ body time"]
                        / rows["ours"]["Total time ÷ body time"]
                    }
                    | row,
                )


def compare_bursts_with_latency():
    with start_burst_fleet(round_trip=0.004) as burst:
        yield from compare_with_blocking(burst, "4 ms round trip", ["hot"] * 120)


def compare_bursts_with_few_slots():
    with start_burst_fleet() as burst:
        keys = [f"k{n}" for n in range(16)] * 40
        yield from compare_with_blocking(burst, "16 keys, 8 slots", keys, held=True)
    for case, slots in {"one spare slot": 2, "all slots busy": 1}.items():
        with start_burst_fleet(workers=1, slots=slots) as burst:
            yield from compare_with_blocking(burst, case, ["hot"] * 100, held=True)


def compare_drops():
    yield from measure_drops(["ours, drop", "ours, lock_skip_result"]).items()


def compare_wait_queue_sizes(*sizes):
    for waiters, keys in sizes:
        yield (
            f"{waiters:,} waiters, {keys:,} key{'s' * (keys > 1)}",
            measure_wait_queue(waiters, keys),
        )


def compare_features_at_depth(*waiter_counts):
    for waiter_count in waiter_counts:
        for feature in FEATURES:
            yield (
                f"{waiter_count:,} waiters: {feature}",
                measure_grant_intervals(feature, waiter_count),
            )


def compare_scale_out():
    rows = {name: measure_scale_out(name) for name in ["no lock", READER]}
    for name, row in rows.items():
        yield (
            name,
            {"Time ÷ time with no lock": row["Time (s)"] / rows["no lock"]["Time (s)"]} | row,
        )


def compare_shutdowns(*waiter_counts):
    for waiter_count in waiter_counts:
        yield f"{waiter_count:,} waiters", measure_shutdown(waiter_count)


def compare_chord_sizes():
    for members, rounds in {100: 9, 10_000: 1}.items():
        yield f"{members:,} members", measure_chords(members, rounds)


def report_script_times():
    yield (
        "1,500 leases on one worker",
        measure_longest_scripts("holder", [f"k{n}" for n in range(1500)]),
    )
    yield "1,000 holders on one key", measure_longest_scripts("sharer", ["hot"] * 1000)


def report_command_times():
    for keys in (100, 100_000):
        yield f"{keys:,} keys", measure_commands(keys)


DEFAULT_TABLES = {
    "burst": compare_bursts,
    "bodies": compare_bursts_by_body,
    "keys": compare_bursts_by_key,
    "pools": compare_bursts_by_pool,
    "policy-bursts": compare_bursts_by_policy,
    "ordered": compare_ordered_bursts,
    "latency": compare_bursts_with_latency,
    "slots": compare_bursts_with_few_slots,
    "throughput": compare_throughput,
    "uncontended": compare_pool_overhead,
    "policies": compare_policy_overhead,
    "direct": compare_direct_calls,
    "sending": compare_sending,
    "drops": compare_drops,
    "workflows": compare_chord_sizes,
    "bystanders": measure_non_members,
    "growth": partial(compare_wait_queue_sizes, (1000, 1), (10_000, 1), (3000, 1000)),
    "flow-control": measure_bursts,
    "flow-control-depth": partial(compare_features_at_depth, 100, 5000),
    "scale-out": compare_scale_out,
    "shutdown": partial(compare_shutdowns, 0, 15_000),
    "ceiling": measure_lock_rates,
    "idle": report_idle_workers,
    "scripts": report_script_times,
    "commands": report_command_times,
}
TABLES = DEFAULT_TABLES | {
    "growth-100k": partial(compare_wait_queue_sizes, (1000, 1), (100_000, 1)),
    "flow-control-100k": partial(compare_features_at_depth, 100, 100_000),
    "shutdown-100k": partial(compare_shutdowns, 100_000),
}


ROW_HEADINGS = {
    **dict.fromkeys(["burst", "direct", "ceiling"], "Lock"),
    **dict.fromkeys(["policies", "sending", "drops", "bystanders"], "Task"),
    "policy-bursts": "Option",
    "uncontended": "Pool",
    "commands": "Keys held",
}


def format_cell(value):
    if value is None:
        return "-"
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 20 else f"{value:.2f}"


def print_table(title):
    rows, heading = {}, ROW_HEADINGS.get(title, "Case")
    for name, figures in TABLES[title]():
        if not rows:
            print(f"\n`{title}`")
            print(f"\n| {heading} | {' | '.join(figures)} |\n|---|{'--:|' * len(figures)}")
        label = name.replace("ours", "this library")
        print(f"| {label} | {' | '.join(map(format_cell, figures.values()))} |", flush=True)
        rows[name] = figures
    return rows


def draw_chart(rows):
    from matplotlib.figure import Figure

    panels = {
        "Total time ÷ body time": "Time, as a multiple of the bodies' own",
        "Messages per task": "Messages for each task",
        "Unrelated wait (ms)": "Median wait of unrelated tasks, ms",
    }
    figure = Figure(figsize=(11, 2.2), layout="constrained")
    colours = ["#2a7a2a" if name == "ours" else "#9a9a9a" for name in rows]
    for axes, (column, title) in zip(
        figure.subplots(1, 3, sharey=True), panels.items(), strict=True
    ):
        values = [figures[column] for figures in rows.values()]
        axes.bar_label(
            axes.barh(list(rows), values, color=colours), map(format_cell, values), padding=3
        )
        axes.set(title=title, xticks=[], xlim=(0, max(values) * 1.2), ylim=(len(rows) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(ROOT / "docs/burst.png", dpi=110)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "tables", nargs="*", help=f"any of {', '.join(TABLES)}; all but *-100k by default"
)
parser.add_argument("--chart", action="store_true", help="draw docs/burst.png again")
options = parser.parse_args()
if unknown := set(options.tables) - set(TABLES):
    parser.error(f"no such table: {', '.join(unknown)}")
for title in options.tables or DEFAULT_TABLES:
    rows = print_table(title)
    if title == "burst" and options.chart:
        draw_chart(rows)
