from celery import shared_task
from django.db import transaction

from celery_singleton_lock import current_lock
from celery_singleton_lock.django import DjangoLockedTask

from .models import Wallet


@shared_task(base=DjangoLockedTask, lock_key="wallet:{wallet_id}")
def credit(wallet_id, amount):
    with transaction.atomic():
        wallet = Wallet.objects.get(pk=wallet_id)
        wallet.balance += amount
        wallet.save()


@shared_task(lock_key="wallet:{wallet_id}")
def statement(wallet_id):
    return {"balance": Wallet.objects.get(pk=wallet_id).balance, "keys": current_lock().keys}
