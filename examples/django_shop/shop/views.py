from django.db import transaction

from celery_singleton_lock import Locks

from .celery import app
from .models import Wallet
from .tasks import credit


@transaction.atomic
def top_up(wallet_id, amount):
    Wallet.objects.get_or_create(pk=wallet_id)
    credit.delay_on_commit(wallet_id, amount)  # sent only once the wallet exists for the worker


@transaction.atomic
def withdraw(wallet_id, amount):
    # The task's own key. It is held until the transaction has committed.
    with Locks(app).hold(credit.get_lock_keys(wallet_id, amount), wait=30):
        wallet = Wallet.objects.get(pk=wallet_id)
        wallet.balance -= amount
        wallet.save()
