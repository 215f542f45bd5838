"""Rendering, routing, forms, templates and static files shared by the console and the recipient pages."""
