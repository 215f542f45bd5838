"""The HTTP layer of a service: routing, authorization, error responses and pagination."""

import warnings

# FastAPI suppresses this warning while it builds its body fields. Tocsin's models defer their schema
# build until first use, when FastAPI's filter is no longer active.
warnings.filterwarnings("ignore", "The 'alias' attribute with value 'body'")
