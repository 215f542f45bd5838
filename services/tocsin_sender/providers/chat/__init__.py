"""Slack, Microsoft Teams and Telegram providers."""
