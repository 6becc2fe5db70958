"""KServe v2 messages to and from requests and responses. No I/O."""
