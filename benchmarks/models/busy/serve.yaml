max_queued_requests: 32
