"""The deployment under test, and the proxies and mock providers around it."""
