"""Domain events: parsing them, and applying the rules of workflows and sources."""
