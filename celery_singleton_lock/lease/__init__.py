"""The holder's side: key acquisition, ownership and interrupts. Independent of Celery tasks."""
