"""The code in the README and the manual runs, and their links and reference are complete."""

import re
import subprocess
import sys
from textwrap import indent

import celery_singleton_lock
from celery_singleton_lock import testing
from celery_singleton_lock.config.options import NAMES
from harness.process import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *DOCS.rglob("*.md")]

# By default, Celery would register each page's tasks on every other page's app.
CONFTEST = """
from functools import partialmethod
from celery import Celery
Celery.task = partialmethod(Celery.task, shared=False)
"""
# Each page is one module, in which `app` is given. Its checks run after its examples.
MODULE = """
from celery import Celery
app = Celery(broker="memory://", backend="cache+memory://")
{examples}
app.conf.update(broker_url="memory://", result_backend="cache+memory://", lock_url="memory://")

def test_page():
    import asyncio, pytest
    from celery_singleton_lock import LockBusy, LockLost, Locks, testing
    app.set_current()
    testing.validate(app)
{checks}
    testing.reset(app)
"""
CHECKS = {
    "quickstart.md": 'assert sync_account.get_lock_keys(7) == ("account:7",)',
    "reference.md": "assert lock_released.has_listeners()",
    "how-to/base-classes.md": 'assert clean_up() == send_digest() == "shop"',
    "how-to/debounce.md": 'on_keystroke(1, "a")',
    "how-to/django.md": 'assert credit.get_lock_keys(1, 5) == ("wallet:1",)',
    "how-to/fencing-tokens.md": """
sell("tea")
with pytest.raises(LockLost):
    sell("tea", pay=lambda: database.execute("UPDATE stock SET fence = fence + 1"))
assert database.execute("SELECT units FROM stock").fetchone() == (9,)
""",
    "how-to/migrating.md": 'assert rebuild.get_lock_keys(1)[0].endswith("rebuild:1")',
    "how-to/ordered-webhooks.md": 'assert receive_webhook(1, "paid") == 202',
    "how-to/per-account-work.md": """
assert charge.get_lock_keys({"account_id": 1}) == sync_account.get_lock_keys(1) == ("account:1",)
assert transfer.lock_status(2, 1, 5).keys == ("account:1", "account:2")
with testing.held_elsewhere(app, report.get_lock_keys(1), limit="shared"):
    report(1)
    with pytest.raises(LockBusy):
        migrate(1)
""",
    "how-to/third-party-apis.md": """
assert render.get_lock_keys("acme", 1) == ("render", "render:acme")
assert crawl.get_lock_keys(1, "gold", "/") == ("crawl:1",)
assert crawl.get_lock_keys(1, "unlimited", "/") == ()
""",
    "how-to/type-checking.md": """
assert audit_account.get_lock_keys(1) == ("account:1",)
assert close_account.get_audit_level() == 2
""",
    "how-to/views.md": """
assert close_account(1) == "closed"
assert asyncio.run(rename_account(1)) == "renamed"
""",
    "how-to/workflows.md": """
assert import_feed.get_lock_keys("books") == ("import:books",)
announce("books")
""",
}


def extract_code(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def list_headings(page):
    return re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)


def list_links(page):
    """Return the target file and the anchor of each link in `page`."""
    links = (link.partition("#") for link in re.findall(r"\]\((.+?)\)", page.read_text()))
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in links]


def test_the_examples_run(tmp_path):
    """They run in another process, because they register tasks."""
    pages = {str(page.relative_to(DOCS)): page for page in DOCS.rglob("*.md") if extract_code(page)}
    assert CHECKS.keys() <= pages.keys()
    (tmp_path / "conftest.py").write_text(CONFTEST)
    test_count = 0
    for name, page in pages.items():
        checks = indent(CHECKS.get(name, ""), "    ")
        module = MODULE.format(examples="\n".join(extract_code(page)), checks=checks)
        (tmp_path / f"test_{re.sub(r'\W', '_', name)}.py").write_text(module)
        test_count += module.count("\ndef test_")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:celery"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0 and f"{test_count} passed" in process.stdout, process.stdout


def test_the_reference_has_a_section_for_each_option_and_public_name():
    headings = "\n".join(list_headings(DOCS / "reference.md"))
    names = {*NAMES, *celery_singleton_lock.__all__, *testing.__all__}
    assert names - set(re.findall(r"`(\w+)", headings)) == set()


def test_each_link_has_a_target():
    for page in PAGES:
        for target, anchor in list_links(page):
            assert target.exists(), f"{page} links to {target}"
            if anchor:
                headings = (re.sub(r"[^\w -]", "", heading) for heading in list_headings(target))
                anchors = [heading.lower().replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page} links to {target}#{anchor}"


def test_the_readme_or_the_contributing_guide_links_to_each_page():
    links = list_links(ROOT / "README.md") + list_links(ROOT / "CONTRIBUTING.md")
    assert {page.resolve() for page in DOCS.rglob("*.md")} <= {target for target, _ in links}
