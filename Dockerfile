# The examples, for docker-compose.yml.
FROM python:3.15-slim
WORKDIR /app
COPY pyproject.toml README.md LICENSE ./
COPY celery_singleton_lock celery_singleton_lock
RUN pip install --no-cache-dir ".[demo]" && useradd --uid 1000 --create-home celery
COPY examples examples
USER celery
