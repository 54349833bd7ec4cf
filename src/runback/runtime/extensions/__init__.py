"""Features that join the step pipeline as gates and observers."""
