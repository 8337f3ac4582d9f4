"""moto's mock of Amazon SQS, on loopback. Nothing here can reach AWS."""

import os
import sys

import boto3

from .process import Process, find_free_port

REGION = "us-east-1"
# For every client process: dummy credentials, and no lookup of real ones.
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": REGION,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": "127.0.0.1",
}


class SQS(Process):
    def __init__(self, output_directory):
        self.port = find_free_port()
        self.settings = {
            "broker_url": f"sqs://dummy:dummy@127.0.0.1:{self.port}",
            "broker_transport_options": {
                "region": REGION,
                "is_secure": False,
                "wait_time_seconds": 1,
                "polling_interval": 0.1,
            },
        }
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", self.port]
        super().__init__("sqs", command, output_directory, ENVIRONMENT)
        self.client = boto3.Session("dummy", "dummy", region_name=REGION).client(
            "sqs", endpoint_url=f"http://127.0.0.1:{self.port}"
        )

    def ready(self):
        return self.wait_for_output("Running on")

    def create_queue(self, name, visibility_timeout):
        """Create the queue `name` outside Celery, so that Celery's options omit the timeout."""
        attributes = {"VisibilityTimeout": str(visibility_timeout)}
        if name.endswith(".fifo"):
            attributes["FifoQueue"] = "true"
        self.client.create_queue(QueueName=name, Attributes=attributes)

    def count_messages(self, name, kinds=("", "Delayed", "NotVisible")):
        """Count the visible, delayed and in-flight messages of the queue `name`."""
        url = self.client.get_queue_url(QueueName=name)["QueueUrl"]
        counts = [f"ApproximateNumberOfMessages{kind}" for kind in kinds]
        reply = self.client.get_queue_attributes(QueueUrl=url, AttributeNames=counts)
        return sum(int(reply["Attributes"][count]) for count in counts)
