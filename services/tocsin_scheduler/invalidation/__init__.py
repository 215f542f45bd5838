"""Making stored runs and holds due when a policy change affects them."""
