"""`tocsin simulate`: the services' decision code, run in one process on a virtual clock."""
