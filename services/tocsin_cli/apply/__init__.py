"""`tocsin apply`: load definitions, validate them, compare them with the server's, and save the changes."""
