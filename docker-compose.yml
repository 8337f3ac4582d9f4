# The examples on two workers. Run `docker compose up --build`, and open http://localhost:5555/tasks
name: celery-singleton-lock

x-celery: &celery
  build: .
  init: true
  environment:
    REDIS_URL: redis://redis:6379/0
  depends_on:
    redis:
      condition: service_healthy

x-health: &health
  interval: 10s
  timeout: 10s
  retries: 5
  start_period: 10s

services:
  redis:
    image: redis:8-alpine
    user: redis
    command: redis-server --save ""
    ports: ["127.0.0.1:6379:6379"]
    healthcheck:
      <<: *health
      interval: 2s
      test: [CMD, redis-cli, ping]

  alpha:
    <<: *celery
    command: celery -A examples.app worker -c 2 -l INFO -n alpha@compose
    healthcheck:
      <<: *health
      test: [CMD, celery, -A, examples.app, inspect, ping, -d, alpha@compose]

  beta:
    <<: *celery
    command: celery -A examples.app worker -c 2 -l INFO -n beta@compose
    healthcheck:
      <<: *health
      test: [CMD, celery, -A, examples.app, inspect, ping, -d, beta@compose]

  beat:
    <<: *celery
    command: celery -A examples.app beat -l INFO -s /tmp/beat-schedule --pidfile /tmp/beat.pid
    healthcheck:
      <<: *health
      test: [CMD, sh, -c, "kill -0 $$(cat /tmp/beat.pid)"]

  flower:
    <<: *celery
    command: >-
      celery -A examples.app flower
      --tasks-columns=name,uuid,state,args,result,exception,received,worker
    ports: ["127.0.0.1:5555:5555"]
    healthcheck:
      <<: *health
      test:
        - CMD
        - python
        - -c
        - "import urllib.request as u; u.urlopen('http://127.0.0.1:5555/healthcheck')"
