"""HTML processing for templates whose Jinja tags are replaced by placeholders."""
