"""Erasure of recipients and tenants, and data retention."""
