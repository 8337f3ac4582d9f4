"""Valid settings are parsed. Invalid ones stop the worker with an error that names the fix."""

from datetime import timedelta

import pytest
from celery import Celery, Task

from celery_singleton_lock import LockConfigError, LockedTask, Locks, enable_locks, testing
from celery_singleton_lock.config.settings import find_address
from celery_singleton_lock.store.messages import Denied, Reason
from celery_singleton_lock.worker.scheduler.backoff import compute_retry_delay


def define_task(app, **options):
    @app.task(name="billing.charge", shared=False, **{"base": LockedTask, **options})
    def charge(account_id):
        return Locks(app).status("billing.charge").holders[0].lease_left

    return charge


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"base": None, "lock_key": "k"}, "Add base=LockedTask"),
        ({"base": None, "lock_kye": "k"}, "Did you mean lock_key"),
        ({"lock_tll": 5}, "Did you mean lock_ttl"),
        ({"Lock_Key": "k"}, "Did you mean lock_key"),
        ({"lock_keys": lambda account_id: "k"}, "Did you mean lock_key"),
        ({"lock_timeout": 5}, "not a lock option. Use lock_key"),
        ({"unique_on": ["account_id"]}, "Replace it with lock_key"),
        ({"once": {"graceful": True}}, "another lock library"),
        ({"lock_expiry": 10}, "lock_max_hold"),
        ({"lock_key": "{account}"}, r"not an argument. Use one of \{account_id\}"),
        ({"lock_key": "{}"}, "not an argument"),
        ({"lock_key": "{account_id"}, "Double a literal brace"),
        ({"lock_key": ["account_id"]}, r'Write "\{account_id\}"'),
        *(
            ({"lock_key": f"account:{placeholder}"}, r'is not filled in.*Write "\{account_id\}"')
            for placeholder in (
                *("%(account_id)s", "%s", "%d", "${account_id}", "$account_id", "$acount"),
                *("{{account_id}}", "{{ account_id }}", "<account_id>", "{task_name}:%s"),
            )
        ),
        ({"lock_key": "by_arguments"}, "with no quotes"),
        ({"lock_key": ""}, "empty"),
        ({"lock_key": []}, "from 1 to 100"),
        ({"lock_key": 5}, "Give a template"),
        ({"lock_key": lambda self, account_id: "k"}, "with no self"),
        *(({"lock_ttl": t}, "from 1 to 300") for t in (0, -1, float("nan"), 301, "soon", True)),
        ({"lock_on_busy": "skip"}, "Use 'retry' or 'drop'"),
        ({"lock_ordered": True, "lock_on_busy": "drop"}, "Remove lock_on_busy"),
        ({"lock_ordered": "yes", "lock_limit": 2}, "Remove lock_limit"),
        ({"lock_on_busy": "Preempt", "lock_unique": True}, "Remove one of them"),
        ({"lock_on_busy": "supersede", "lock_limit": 2}, "Remove lock_limit"),
        *(
            ({"lock_on_busy": policy}, r'"\{task_name\}:\{account_id\}".*lock_key="\{task_name\}"')
            for policy in ("supersede", "preempt")
        ),
        ({"lock_on_duplicate": "raise"}, "no effect without lock_unique"),
        ({"lock_missing_after": 0}, "from 1 to"),
        ({"lock_limit": 1.5}, "whole number"),
        ({"lock_wait": float("inf")}, "Give seconds"),
        ({"lock_unique": "running"}, "True or False or 'queued'"),
        ({"lock_on_busy": "drop", "lock_max_retries": 3}, "Remove one"),
        ({"lock_on_busy": "drop", "lock_max_waiting": 1}, "Nothing waits"),
        ({"lock_on_busy": "drop", "lock_unique": "queued"}, "would lose the run"),
        ({"lock_retry_delay": 10, "lock_retry_delay_max": 5}, "Raise the latter"),
        ({"lock_wait": 30, "time_limit": 30}, "Shorten it"),
    ],
)
def test_a_bad_option_names_the_task_and_the_fix(app, options, fix):
    define_task(app, **options)
    with pytest.raises(LockConfigError, match=f"Task billing.charge: .*{fix}"):
        testing.validate(app)


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"lock_url": None}, "neither the broker nor the result backend is Redis. Set lock_url"),
        ({"lock_url": "http://:hunter2@example"}, "not a Redis URL"),
        ({"lock_url": "redis://user:hunter2/@localhost"}, "percent-encoded"),
        ({"lock_url": "redis://:hunter2@localhost/first"}, "not a Redis URL"),
        ({"lock_url": "redis://:hunter2@localhost?no_such=1"}, "no_such"),
        ({"lock_url": "sentinel://:hunter2@localhost"}, "master_name"),
        ({"lock_url": None, "broker_url": "redis://user:hunter2#@localhost"}, "Percent-encode"),
        ({"lock_client_factory": "os.getpid"}, "Keep one"),
        ({"lock_url": "", "lock_client_factory": "os.getpid"}, "Return a redis.Redis"),
        ({"lock_url": "", "lock_client_factory": "no.such"}, "cannot be imported"),
        ({"lock_namespace": "{x}"}, "Remove its braces"),
        ({"lock_ttl": "0"}, "setting lock_ttl"),
        ({"lock_ulr": "redis://:hunter2@localhost"}, "Did you mean lock_url"),
        ({"LOCK_TTL": 5}, "Did you mean lock_ttl"),
        ({"lock_on_busy": "drop"}, "not an app setting"),
        ({"task_protocol": 1}, "Set task_protocol to 2"),
    ],
)
def test_a_bad_setting_names_the_fix_and_no_password(app, settings, fix):
    app.conf.update(settings)
    define_task(app)
    with pytest.raises(LockConfigError, match=fix) as raised:
        testing.validate(app)
    assert "hunter2" not in str(raised.getrepr(style="native"))


@pytest.mark.parametrize("ttl", [30, "30", " 30.0 ", timedelta(seconds=30)])
@pytest.mark.parametrize("on", ["task", "app"])
def test_durations_are_parsed_from_text(app, ttl, on):
    app.conf.update(lock_ttl=ttl if on == "app" else "", lock_url=" MEMORY:// ")
    task = define_task(
        app, lock_ttl=ttl if on == "task" else None, lock_on_busy=" Drop", lock_limit="2"
    )
    assert 29 < task(1) <= 30


@pytest.mark.parametrize(("inherited", "own"), [("k", {}), (None, {"lock_key": "k"})])
def test_a_key_on_a_base_class_that_does_not_lock_is_rejected(app, inherited, own):
    enable_locks(app)
    define_task(app, base=type("Base", (Task,), {"lock_key": inherited}), **own)
    with pytest.raises(LockConfigError, match="must also inherit from LockedTask"):
        testing.validate(app)


def test_newest_wins_needs_no_lock_key_on_a_task_without_parameters(app):
    @app.task(base=LockedTask, bind=True, lock_on_busy="supersede", shared=False)
    def refresh(self): ...

    charge = define_task(app, lock_on_busy="preempt", lock_key="{task_name}")
    testing.validate(app)
    assert refresh.get_lock_keys() == (refresh.name,)
    assert charge.get_lock_keys(1) == charge.get_lock_keys(2)


def test_a_sender_rejects_newest_wins_without_a_lock_key(app):
    with pytest.raises(LockConfigError, match="needs a lock_key"):
        define_task(app, lock_on_busy="supersede").delay("a")


def test_a_shared_result_cannot_come_by_rpc(app):
    app.conf.result_backend = "rpc://"
    define_task(app, lock_unique=True)
    with pytest.raises(LockConfigError, match="Use another result backend"):
        testing.validate(app)


def test_under_a_namespace_only_its_settings_are_checked():
    app = Celery(set_as_current=False)
    app.config_from_object({"CELERY_LOCK_URL": "memory://", "LOCK_TTL": 0}, namespace="CELERY")
    assert define_task(app)(1) > 59
    testing.validate(app)
    app.conf["CELERY_LOCK_TLL"] = 5
    with pytest.raises(LockConfigError, match="Did you mean CELERY_LOCK_TTL"):
        testing.validate(app)
    testing.reset(app)


REDIS_URL = "redis://:hunter2@127.0.0.1:1/3"


def build_app(settings, namespace=None):
    app = Celery(set_as_current=False, broker="redis://127.0.0.1:1/0")
    app.config_from_object(settings, namespace=namespace)
    return app


@pytest.mark.parametrize("source", ["environment", "settings"])
@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("CELERY_LOCK_URL", REDIS_URL, "lock_url"),
        ("CELERY_LOCK_NAMESPACE", "shop", "lock_namespace"),
        ("CELERY_LOCK_CLIENT_FACTORY", "shop.connect", "lock_client_factory"),
        ("CELERY_LOCK_TTL", "6", "lock_ttl"),
        ("CELERY_LOCK_RETRY_DELAY", "1", "lock_retry_delay"),
        ("CELERY_LOCK_RETRY_DELAY_MAX", "9", "lock_retry_delay_max"),
        ("CELERY_LOCK_MISSING_AFTER", "9", "lock_missing_after"),
        ("CELERY_LOCK_REDIS_URL", REDIS_URL, "lock_url"),
        ("CELERY_REDIS_LOCK_URL", REDIS_URL, "lock_url"),
        ("CELERY_SINGLETON_LOCK_URL", REDIS_URL, "lock_url"),
        ("CELERY_LOCKS_URI", REDIS_URL, "lock_url"),
        ("CELERY_LOCK_BACKEND", REDIS_URL, "lock_url"),
        ("CELERY_LOCK_ULR", REDIS_URL, "lock_url"),
        ("CELERY_LOCK_REDIS_HOST", "locks.example", "lock_url"),
        ("CELERY_LOCK_KEY_PREFIX", "shop", "lock_namespace"),
    ],
)
def test_an_unread_setting_is_rejected_everywhere(monkeypatch, source, name, value, expected):
    if source == "environment":
        monkeypatch.setenv(name, value)
    app = build_app({name: value} if source == "settings" else {})
    task = define_task(app, lock_unique=True)
    for use_locks in (
        lambda: testing.validate(app),
        lambda: task.delay(1),
        lambda: task(1),
        lambda: Locks(app).hold("k"),
    ):
        with pytest.raises(LockConfigError, match=rf"{name} has no effect.*{expected}\b") as raised:
            use_locks()
        assert "hunter2" not in str(raised.getrepr(style="native"))


@pytest.mark.parametrize("source", ["environment", "settings"])
def test_the_fix_is_named_with_the_namespace(monkeypatch, source):
    settings = {"SHOP_LOCK_REDIS_URL": REDIS_URL}
    if source == "environment":
        monkeypatch.setenv(*settings.popitem())
    with pytest.raises(LockConfigError, match=r"SHOP_LOCK_REDIS_URL has no effect.*SHOP_LOCK_URL"):
        Locks(build_app(settings, namespace="SHOP")).hold("k")


def test_an_environment_variable_must_agree_with_the_setting(monkeypatch):
    monkeypatch.setenv("CELERY_LOCK_URL", REDIS_URL)
    monkeypatch.setenv("CELERY_LOCK_REDIS_URL", REDIS_URL.removesuffix("/3"))
    monkeypatch.setenv("CELERY_LOCK_TTL", "30.0")
    settings = {"CELERY_LOCK_URL": REDIS_URL, "CELERY_LOCK_TTL": timedelta(seconds=30)}
    app = build_app(settings, namespace="CELERY")
    assert find_address(app).label == "127.0.0.1:1/3"

    app.conf.lock_url = "memory://"  # as a test suite overrides it
    assert find_address(app).in_memory
    for name, value in [("CELERY_LOCK_URL", REDIS_URL + "0"), ("CELERY_LOCK_TTL", 300)]:
        with pytest.raises(LockConfigError, match=f"variable {name} has no effect"):
            find_address(build_app(settings | {name: value}, namespace="CELERY"))


def test_unrelated_settings_and_environment_variables_are_accepted(monkeypatch):
    unrelated = {
        "CELERY_SINGLETON_LOCK_WORKER": "0123abcd",
        "CELERY_LOCK_REDIS_PORT": "tcp://127.0.0.1:1",  # as Kubernetes announces a service
        "CELERY_LOCK_REDIS_SERVICE_HOST": "127.0.0.1",
        "CELERY_LOCK_EXPIRE": "600",
        "CELERY_LOCK_URL": " ",
        "CELERY_LOCK_REDIS_URL": "redis://127.0.0.1:1/0",  # where the locks are anyway
        "CELERY_BLOCK_URL": "https://example.com",
        "REDIS_LOCK_URL": REDIS_URL,
    }
    for name, value in (unrelated | {"LOCK_URL": REDIS_URL, "CELERY_LOCK_WAIT": "5"}).items():
        monkeypatch.setenv(name, value)
    app = build_app(unrelated | {"redbeat_lock_key": "k", "singleton_backend_url": REDIS_URL})
    assert find_address(app).label == "127.0.0.1:1/0"


def test_a_frameworks_own_lock_settings_are_accepted_without_a_namespace():
    settings = {"LOCK_BACKEND": "shop.FileLock", "LOCK_PREFIX": "shop:", "LOCK_DB": "default"}
    assert find_address(build_app(settings)).label == "127.0.0.1:1/0"
    for name, value in ("LOCK_URL", "memory://"), ("LOCK_BACKEND", REDIS_URL):
        with pytest.raises(LockConfigError, match=f"{name} has no effect"):
            find_address(build_app(settings | {name: value}))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("a%20b:100%:{account_id}", "a%20b:100%:7"),
        ("cache$v1:{account_id:d}$", "cache$v1:7$"),
        ("{{account_id}}:{account_id}", "{account_id}:7"),
        ("{{shop}}:<all>", "{shop}:<all>"),
    ],
)
def test_text_that_only_resembles_a_placeholder_is_accepted(app, template, expected):
    assert define_task(app, lock_key=template).get_lock_keys(7) == (expected,)


def test_celerys_own_reports_hide_the_password(app):
    app.conf.lock_url = app.conf.CELERY_LOCK_REDIS_URL = "redis://:hunter2@localhost"
    assert "lock_url" in app.bugreport()
    assert "hunter2" not in app.bugreport() + str(app.conf.table())


def test_other_libraries_options_are_left_alone(app):
    class OtherLibraryTask(Task):
        unique_on = lock_expiry = None

    def one():
        return 1

    define_task(app)
    app.task(
        one, name="theirs", base=OtherLibraryTask, lock_expiry=5, unique_on=["a"], shared=False
    )
    app.task(one, name="mine", lock_name="n", block_key=1, shared=False)
    testing.validate(app)
    assert app.tasks["theirs"]() == 1


@pytest.mark.parametrize(
    ("settings", "label"),
    [
        ({"broker_url": "redis://:pw@one:1/3"}, "one:1/3"),
        ({"broker_url": "redis://one:1/3;redis://two:2/3"}, "one:1/3"),
        ({"broker_url": ["redis://one:1/3", "redis://two:2/3"]}, "one:1/3"),
        ({"broker_url": "redis+socket:///run/r.sock?virtual_host=2"}, "/run/r.sock/2"),
        ({"broker_url": "amqp://", "result_backend": "redis://one:1/4"}, "one:1/4"),
        ({"lock_url": "REDIS://one:1/5/ "}, "one:1/5"),
        ({"lock_url": "valkey://:p%40ss@one"}, "one:6379/0"),
        ({"lock_url": "redis+socket:///run/r.sock?virtual_host=2"}, "/run/r.sock/2"),
        ({"lock_url": "sentinel://a;sentinel://b:1?master_name=m"}, "m through a:26379, b:1"),
    ],
)
def test_the_lock_url_is_resolved(settings, label):
    app = Celery(set_as_current=False)
    app.conf.update(settings)
    assert find_address(app).label == label


def test_backoff_doubles_with_jitter_and_stretches_in_a_long_wait_queue(app):
    options = define_task(app)._lock_policy.options

    def get_delay_range(denial_count, waiters=1, **queue_state):
        denial = Denied(Reason.BUSY, **queue_state)
        delay = compute_retry_delay(denial, denial_count, options, waiters)
        return delay / 2, delay  # the scheduler's jitter

    assert [get_delay_range(denial_count) for denial_count in (0, 1, 10**6)] == [
        (2.5, 5),
        (5, 10),
        (30, 60),
    ]
    assert get_delay_range(0, ahead=100, mean_grant_interval=1) == (200, 400)
    assert get_delay_range(0, waiters=10_000) == (25, 50)
