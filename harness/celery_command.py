"""`python -m celery` without the AMQP shell and Flower, whose imports slow every worker's start."""

import sys
from types import SimpleNamespace

import click
from celery.__main__ import main

if __name__ == "__main__":
    sys.modules["click_repl"] = SimpleNamespace(register_repl=lambda group: None)
    if "flower" not in sys.argv:
        sys.modules["flower.command"] = SimpleNamespace(flower=click.Command("flower"))
    main()
