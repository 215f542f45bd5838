"""The API resources that a client exposes as attributes, such as `client.recipients`."""
