"""Text formatting that several channels share."""
