"""Generation of TypeScript types."""
