"""Request, response and definition models, shared by the API routes, the client and YAML files."""
