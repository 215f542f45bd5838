"""The implementation of `tocsin up`, which runs Tocsin and its dependencies locally."""
