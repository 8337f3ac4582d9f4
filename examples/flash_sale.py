"""Many buyers and little stock. Between reading the stock and writing it, a payment is taken."""

import time

from celery_singleton_lock import LockedTask

from .app import app, database


def sell(product, buyer):
    stock = int(database.get(f"stock:{product}"))
    if stock < 1:
        return f"{buyer}: sold out"
    time.sleep(0.2)  # the payment
    database.set(f"stock:{product}", stock - 1)
    database.rpush(f"orders:{product}", buyer)
    return f"{buyer}: saw {stock} in stock, and bought one"


@app.task
def buy_without_lock(product, buyer):
    return sell(product, buyer)


@app.task(base=LockedTask, lock_key="stock:{product}")
def buy(product, buyer):
    return sell(product, buyer)
