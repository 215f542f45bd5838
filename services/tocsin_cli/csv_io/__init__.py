"""Spreadsheet-compatible CSV reading and writing for `tocsin import` and `tocsin export`."""
