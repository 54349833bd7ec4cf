"""What a recording shows, and does not: claims, audit, review and scorecard."""
