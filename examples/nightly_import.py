"""An import that fans out into a chord. The next one starts only after this one has published."""

import time

from celery import chord

from celery_singleton_lock import LockedTask

from .app import app, database

PAGES = 6


@app.task(base=LockedTask, bind=True, lock_key="import:{feed}", lock_scope="workflow")
def import_feed(self, feed, edition):
    database.delete(f"staging:{feed}")  # this would corrupt an import that was still running
    pages = [import_page.si(feed, edition, page) for page in range(PAGES)]
    return self.replace(chord(pages, publish.si(feed)))


@app.task
def import_page(feed, edition, page):
    time.sleep(0.2)  # the download
    database.rpush(f"staging:{feed}", f"{edition}, page {page}")


@app.task
def publish(feed):
    database.rename(f"staging:{feed}", f"catalogue:{feed}")
    return sorted(database.lrange(f"catalogue:{feed}", 0, -1))
