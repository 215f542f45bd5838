"""The policy service: it stores recipients and preferences, and decides if and when a message is sent."""
