"""The API client. Each call is defined once as an `ApiCall` and executed by a sync or async transport."""
