"""The only caller of acknowledge, requeue, republish and extend for locked tasks' messages."""
