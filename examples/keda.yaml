# Scales the workers of the queue "celery" with KEDA, from zero and back.
#
# A waiter has left the broker's queue, so the queue's length alone would stop every worker in the
# middle of a backlog. The second trigger counts the waiters. KEDA uses the larger of the two.
#
# Run `celery -A app locks metrics --port 9808 --address 0.0.0.0` in a deployment of its own, which
# is never scaled to zero, and let Prometheus scrape it.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  scaleTargetRef:
    name: worker
  minReplicaCount: 0
  maxReplicaCount: 10
  pollingInterval: 15
  # Keep it above twice the scrape interval: a fetched message is in neither trigger until the next scrape.
  cooldownPeriod: 300
  triggers:
    # The broker's queue. Use KEDA's rabbitmq or aws-sqs-queue trigger for those brokers.
    - type: redis
      metadata:
        address: redis:6379
        listName: celery
        listLength: "8"
    # A waiter that lacks only a slot counts as a queued message. More workers cannot help those
    # whose keys are busy, so together they count as one, which keeps one worker.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus:9090
        query: >-
          max(celery_lock_queue_runnable_waiters{queue="celery"})
          + clamp_max(max(celery_lock_queue_waiters{queue="celery"}), 1)
        threshold: "8"
        # The series are absent while the locks' Redis is down, which must not count as 0.
        ignoreNullValues: "false"
