"""The types that the rest of the frontend shares: errors, events, tools and the limits on fields."""
